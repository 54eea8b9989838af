"""`use_layerwise`: the forward pass runs while its later layers are still on their way."""

import threading
import time

import pytest
import torch
from vllm.config import CUDAGraphMode

from tests.support import pools
from tests.support.caches import Shape
from tests.support.checkpoints import prompt
from tests.support.rig import CHUNK

LAYERS = [f"model.layers.{index}.attn" for index in range(3)]


@pytest.fixture
def make_loader(make_rig, monkeypatch):
    """An engine that has watched one prefill, and so knows which of its layers wait."""
    monkeypatch.setattr("vllm_kvpool.worker.stages._MIN_STAGE_BYTES", 0)
    monkeypatch.setattr("vllm_kvpool.scheduler.lookup._WAIT_SECONDS_PER_STEP", 5)

    def make(unhooked=(), **options):
        rig = make_rig(**{"use_layerwise": True} | options)
        rig.unhooked_layers.update(unhooked)
        rig.run(prompt(10, seed=99))
        rig.stages, stream = [], rig.runner._loader._stream
        rig.before_stage = lambda index: None

        def watched(stage, index):
            def on_queued(marker):
                stage.on_queued(marker)
                rig.before_stage(index + 1)

            return stage._replace(on_queued=on_queued)

        def start(copy, model_is_idle, stages, start=stream.start):
            rig.stages.append([stage.runs.stop - stage.runs.start for stage in stages])
            return start(copy, model_is_idle, list(map(watched, stages, range(len(stages)))))

        stream.start = start
        return rig

    return make


@pytest.mark.parametrize("heads", [2, 64], ids=["small-pages", "large-pages"])
def test_a_layer_runs_before_the_next_is_copied(make_rig, make_loader, heads):
    make_rig(shape=Shape(heads=heads)).run(prompt(300))
    rig, ran = make_loader(shape=Shape(heads=heads)), threading.Semaphore(0)
    reach, were_ahead = rig.runner.hooks.reach, []
    rig.runner.hooks.reach = lambda layer="": (reach(layer), layer and ran.release())
    rig.before_stage = lambda index: were_ahead.append(ran.acquire(timeout=10))
    assert rig.run(prompt(300)).computed == 300 - 256
    assert rig.stages == [[4, 4, 4]] and were_ahead == [True] * 3


@pytest.fixture
def deep_loader(make_rig, make_loader):
    """With 32 layers, and the chunk of `prompt(CHUNK + 1)` in the pool."""
    shape = Shape(("full",) * 32, heads=1)
    make_rig(shape=shape).run(prompt(CHUNK + 1))
    return make_loader(shape=shape)


@pytest.mark.parametrize(("least_layers", "stages"), [(4, [4, 4, 6, 6, 6, 4, 2]), (6, [32])])
def test_small_layers_share_a_stage(deep_loader, monkeypatch, least_layers, stages):
    rig = deep_loader
    least = rig.format.payload_bytes * least_layers // 32
    monkeypatch.setattr("vllm_kvpool.worker.stages._MIN_STAGE_BYTES", least)
    assert rig.run(prompt(CHUNK + 1)).computed == 1 and rig.stages == [stages]


def test_the_forward_pass_waits_for_a_load_of_one_stage(deep_loader, monkeypatch):
    rig, stream = deep_loader, deep_loader.runner._loader._stream
    monkeypatch.setattr("vllm_kvpool.worker.stages._MIN_STAGE_BYTES", 1 << 30)
    stream.start = lambda *arguments, start=stream.start: (time.sleep(0.3), start(*arguments))[1]
    assert rig.run(prompt(CHUNK + 1)).computed == 1 and rig.stages == [[32]]


def test_only_the_first_and_last_stages_are_small(deep_loader):
    rig = deep_loader
    assert rig.run(prompt(CHUNK + 1)).computed == 1
    assert rig.stages == [[1, 1, 2, 4, 6, 6, 6, 3, 2, 1]]


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_the_head_of_a_long_load_goes_ahead_whole(make_rig, make_loader, monkeypatch, is_corrupt):
    monkeypatch.setattr("vllm_kvpool.worker.intake._LONG_LOAD_CHUNKS", 12)
    make_rig().run(prompt(800))
    rig = make_loader()
    if is_corrupt:
        pools.overwrite(rig.keys(prompt(800))[1], rig.object_bytes, b"\xff" * 64)
    rig.run(prompt(800))
    assert rig.stages == [[], [10, 10, 10]]
    assert rig.totals["loaded_tokens"] == (1 if is_corrupt else 12) * CHUNK


def test_several_requests_and_shards_go_through_the_layers_together(make_rig, make_loader):
    producer, prompts = make_rig(store_tp_size=2), [prompt(200, seed) for seed in range(2)]
    for tokens in prompts:
        producer.run(tokens)
    rig = make_loader(store_tp_size=2)
    outcomes = [rig.add(tokens) for tokens in prompts]
    rig.finish()
    assert [outcome.computed for outcome in outcomes] == [8, 8] and rig.stages == [[12] * 3]


def test_a_layer_without_a_hook_is_loaded_before_the_forward_pass(make_rig, make_loader):
    make_rig().run(prompt(300))
    rig, events = make_loader(unhooked=LAYERS[1:]), []
    rig.runner._device.hold_model_until = lambda marker, hold=rig.runner._device.hold_model_until: (
        events.append("wait"),
        hold(marker),
    )
    rig.before_forward = lambda: events.append("forward")
    assert rig.run(prompt(300)).computed == 300 - 256
    assert rig.stages == [[8, 4]] and events[:3] == ["wait", "forward", "wait"]


def test_the_model_waits_once_for_each_stage(deep_loader):
    rig, waits = deep_loader, []
    hold = rig.runner._device.hold_model_until
    rig.runner._device.hold_model_until = lambda marker: (waits.append(marker), hold(marker))
    assert rig.run(prompt(CHUNK + 1)).computed == 1
    assert len(waits) == len(set(waits)) == len(rig.stages[0]) < 32


@pytest.mark.parametrize("obstacle", ["a full graph", "no prefill yet", "another host"])
def test_all_layers_are_loaded_first_after(make_rig, make_loader, obstacle):
    make_rig().run(prompt(300))
    rig = make_loader(read_in_place=obstacle != "another host")
    if obstacle == "a full graph":
        rig.forward_context["cudagraph_runtime_mode"] = CUDAGraphMode.FULL
    if obstacle == "no prefill yet":
        rig.runner.hooks._hooked = None
    assert rig.run(prompt(300)).computed == 300 - 256 and rig.stages == [[]]


def test_a_partial_block_arrives_before_the_step_writes_to_it(make_rig, make_loader):
    make_rig(discard_partial_chunks=False).run(prompt(300))
    rig = make_loader(discard_partial_chunks=False)
    assert rig.run(prompt(300), max_tokens=3).computed == 3 and rig.stages == [[], [4, 4, 4]]


def test_a_layer_that_stops_waiting_costs_one_recompute(make_rig, make_loader, log):
    producer = make_rig()
    for seed in range(2):
        producer.run(prompt(300, seed))
    rig = make_loader()
    rig.unhooked_layers.add(LAYERS[2])
    assert rig.run(prompt(300, 0)).computed > 300 and "did not wait" in log.text
    assert rig.run(prompt(300, 1)).computed == 300 - 256 and rig.stages[-1] == [4, 4, 4]


def test_a_layer_that_stops_waiting_spoils_no_load_of_one_stage(make_rig, make_loader, monkeypatch):
    make_rig().run(prompt(300))
    rig = make_loader()
    monkeypatch.setattr("vllm_kvpool.worker.stages._MIN_STAGE_BYTES", 1 << 30)
    rig.unhooked_layers.add(LAYERS[2])
    assert rig.run(prompt(300)).computed == 300 - 256


def test_the_forward_pass_reads_no_corrupt_byte_and_its_step_is_redone(make_rig, make_loader):
    make_rig().run(prompt(200))
    rig, has_nan = make_loader(), []
    rig.before_next_load(pools.fill_with_nans)
    reach = rig.runner.hooks.reach

    def reach_and_read(layer=""):
        reach(layer)
        if layer and rig.runner.hooks._gates:
            has_nan.append(bool((rig.kv[layer].view(torch.int16) == -1).any()))

    rig.runner.hooks.reach = reach_and_read
    assert rig.run(prompt(300), max_tokens=3).computed > 300 and has_nan == [False] * 3
    assert rig.totals["failed_load_tokens/corrupt"] == 3 * CHUNK
    assert make_rig().run(prompt(300)).computed == 300 - 256


def test_a_bug_in_the_load_opens_every_gate(make_rig, make_loader):
    make_rig().run(prompt(300))
    rig = make_loader()
    rig.before_stage = lambda index: 1 / 0
    assert rig.run(prompt(300)).computed > 300


def test_the_default_goes_by_layer_only_while_no_other_request_would_wait(make_rig, make_loader):
    producer = make_rig()
    for seed in range(3):
        producer.run(prompt(300, seed))
    rig = make_loader(use_layerwise=None)
    assert rig.run(prompt(300, 0)).computed == 44 and rig.stages == [[4, 4, 4]]
    other = rig.add(prompt(10), max_tokens=1000)
    rig.step_until(rig.add(prompt(300, 1)).request.is_finished)
    rig.abort(other.request)
    assert rig.run(prompt(300, 2)).computed == 44 and rig.stages[1:] == [[], [4, 4, 4]]
    assert rig.totals["loaded_tokens"] == 3 * 256


@pytest.mark.parametrize("option", [{"load_async": True}, {"read_in_place": False}], ids=str)
def test_the_default_is_asynchronous_with(make_rig, make_loader, option):
    make_rig().run(prompt(300))
    rig = make_loader(use_layerwise=None, **option)
    outcome = rig.add(prompt(300))
    rig.step_until(lambda: rig.plans[-1][0])
    assert outcome.computed == 0
    rig.finish()
    assert outcome.computed == 44


def test_auto_holds_no_step_up_for_another_host(make_rig, make_loader, tmp_path):
    cluster = {"master_server_address": pools.serve_cluster(tmp_path / "other"), "pool_size": 0}
    make_rig(**cluster).run(prompt(300))
    rig = make_loader(use_layerwise="auto", **cluster)
    outcome = rig.add(prompt(300))
    rig.step_until(lambda: rig.plans[-1][0])
    assert outcome.computed == 0
    rig.finish()
    assert outcome.computed == 44


def test_a_hybrid_loads_asynchronously_and_says_so(make_rig, log):
    rig = make_rig(use_layerwise=True, shape=Shape(("full", "window")))
    rig.run(prompt(300))
    rig.forget_local_cache()
    assert rig.run(prompt(300)).computed < 300 and "loading asynchronously" in log.text


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [2, 64], ids=["small-pages", "large-pages"])
@pytest.mark.parametrize("waits", [True, False], ids=["with-event", "control-without"])
def test_a_layer_waits_on_the_device_for_a_copy_that_is_late(make_rig, make_loader, heads, waits):
    make_rig(shape=Shape(heads=heads)).run(prompt(300))
    rig = make_loader(shape=Shape(heads=heads))
    stream = rig.runner._loader._stream

    def delay_the_copy():
        for each in (stream._stage_link, *(slot.stream for slot in stream._slots)):
            with torch.cuda.stream(each):
                torch.cuda._sleep(1_000_000_000)  # About half a second.

    rig.before_next_load(delay_the_copy)
    if waits:
        assert rig.run(prompt(300)).computed == 300 - 256
    else:
        rig.runner._device.hold_model_until = lambda marker: None
        with pytest.raises(AssertionError, match="wrong KV"):
            rig.run(prompt(300))


@pytest.mark.gpu
def test_a_layer_waits_on_the_device_for_a_head_that_is_late(make_rig, make_loader, monkeypatch):
    monkeypatch.setattr("vllm_kvpool.worker.intake._LONG_LOAD_CHUNKS", 12)
    make_rig().run(prompt(800))
    rig = make_loader()
    stream = rig.runner._loader._stream
    start = stream.start

    def start_the_head_late(copy, model_is_idle, stages):
        if not stages:
            with torch.cuda.stream(stream._slots[1].stream):  # The slot of the first copy.
                torch.cuda._sleep(1_000_000_000)
        return start(copy, model_is_idle, stages)

    stream.start = start_the_head_late
    assert rig.run(prompt(800)).computed == 800 - 768
