"""Resets, sleep and new weights, through the calls of vLLM's own worker class."""

import threading
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.request import RequestStatus
from vllm.v1.worker.gpu_worker import Worker

from tests.support.checkpoints import prompt, save_llama
from tests.support.rig import checkpoint_name
from vllm_kvpool.compat import weight_calls


class Extension:
    def write_parameters(self):
        pass


def start_worker(rig, secondary_weights=()):
    """With the bodies of its calls left out, since the rig has no weights."""

    def reload_weights(weights_iterator=None, weights_path=None, is_checkpoint_format=True):
        worker.get_model().load_weights([])
        if weights_path:
            rig.config.model_config.model = weights_path
        rig.forward.weights = checkpoint_name(rig.config.model_config.model)

    model = torch.nn.Module()
    model.secondary_weights = secondary_weights
    model.load_weights = lambda weights: set()
    worker = Worker.__new__(type("ExtendedWorker", (Worker, Extension), {}))
    worker.model_runner = SimpleNamespace(get_model=lambda: model)
    worker.parallel_config = SimpleNamespace(worker_extension_cls=f"{__name__}.Extension")
    for name in weight_calls._EFFECTS:
        assert callable(getattr(Worker, name))
        setattr(worker, name, lambda *_, **__: None)
    worker.reload_weights = reload_weights
    for _ in range(2):  # At start-up, and at each wake-up.
        worker.get_kv_connector_handshake_metadata()
    return worker


@pytest.fixture
def make_engine(make_rig, monkeypatch):
    """A rig and its worker, whose calls reach no other rig of this process."""

    def make(**options):
        rig = make_rig(**options)
        worker, watchers = start_worker(rig), weight_calls._watchers[-1:]

        def call(action):
            monkeypatch.setattr(weight_calls, "_watchers", list(watchers))
            action(worker)
            rig.planner.expect_news()

        return rig, call

    return make


def reset(rig):
    assert rig.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)


def test_a_model_with_a_second_checkpoint_shares_with_no_other(make_rig):
    rig = make_rig()
    rig.run(prompt(200))
    start_worker(rig, secondary_weights=["an audio tower"])
    rig.planner.expect_news()
    reset(rig)
    assert rig.run(prompt(200)).computed == 200


CHANGES = {
    "load_weights": lambda worker: worker.get_model().load_weights([]),
    "reload from memory": lambda worker: worker.reload_weights(iter([])),
    "start_weight_update": lambda worker: worker.start_weight_update(),
    "update_weights": lambda worker: worker.update_weights({}),
    "finish_weight_update": lambda worker: worker.finish_weight_update(),
    "reset_weights": lambda worker: worker.reset_weights(),
    "discard": lambda worker: worker.discard(("weights",)),
    "apply_model": lambda worker: worker.apply_model(id),
    "worker extension": lambda worker: worker.write_parameters(),
    "deep sleep": lambda worker: worker.sleep(level=2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES.keys())
def test_new_weights_share_nothing_with_old_ones(make_rig, make_engine, change):
    old, (new, call) = make_rig(), make_engine()
    old.run(prompt(200))
    new.run([5])
    call(change)
    new.forward.weights = "new"
    assert new.run(prompt(200)).computed == 200
    new.run(prompt(200, seed=1))
    assert new.totals["saved_tokens"] == 0, "its cache may still hold old KV"
    for computed in (200, 8):
        reset(new)
        assert new.run(prompt(200, seed=1)).computed == computed
    assert old.run(prompt(200, seed=1)).computed == 200
    old.forget_local_cache()
    assert old.run(prompt(200)).computed == 8


def test_beside_another_connector_new_weights_end_sharing(make_engine):
    rig, call = make_engine(neighbour={"cache_prefix": "theirs"}, is_first=False)
    call(lambda worker: worker.reload_weights())
    reset(rig)
    rig.run(prompt(200))
    assert rig.totals["saved_tokens"] == 0


def test_a_plain_sleep_or_a_reset_keeps_every_hit(make_rig, make_engine):
    other, (rig, call) = make_rig(cache_prefix="other"), make_engine()
    for each in (other, rig):
        each.run(prompt(200))
    call(lambda worker: worker.sleep(1))
    for each in (rig, other):
        reset(each)
        assert each.run(prompt(200)).computed == 8


def test_sleep_waits_until_no_copy_touches_the_cache(make_engine):
    rig, call = make_engine()
    threading.Timer(0.3, (released := threading.Event()).set).start()
    rig.runner._saver.lane.submit(released.wait)
    rig.step_until(rig.add(prompt(200)).request.is_finished)
    call(lambda worker: worker.sleep(1))
    assert all(rig.stored(prompt(200)))


def test_a_reloaded_checkpoint_is_shared_by_those_that_have_it(make_engine, model, tmp_path):
    other = str(save_llama(tmp_path / "other", seed=1))
    (first, call_first), (second, call_second) = make_engine(), make_engine()
    first.run(prompt(200))
    for rig, call, computed in [(first, call_first, 200), (second, call_second, 8)]:
        call(lambda worker: worker.reload_weights(weights_path=other))
        reset(rig)
        assert rig.run(prompt(200)).computed == computed
    call_second(lambda worker: worker.sleep(2))
    call_second(lambda worker: worker.reload_weights(weights_path=str(model)))
    reset(second)
    assert second.run(prompt(200)).computed == 8


@pytest.mark.parametrize("resets_first", [True, False])
def test_transfers_in_flight_bring_no_old_kv_to_new_weights(make_rig, make_engine, resets_first):
    old, (rig, call) = make_rig(), make_engine()
    old.run(prompt(200))
    released = threading.Event()
    for mover in rig.runner._movers:
        mover.lane.submit(released.wait)
    loading, saving = rig.add(prompt(200)), rig.add(prompt(200, seed=1), max_tokens=20)
    rig.step_until(
        lambda: saving.tokens and loading.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    )
    rig.deliver_all()
    if resets_first:
        assert rig.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    released.set()
    call(CHANGES["load_weights"])
    rig.forward.weights = "new"
    if not resets_first:
        assert rig.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    rig.finish()
    assert loading.computed == 200
    assert old.run(prompt(200, seed=1)).computed == 8
