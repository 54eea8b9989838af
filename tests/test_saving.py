"""What is saved and when, and the blocks that a save holds."""

import threading
import time
from types import SimpleNamespace

import pytest
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash
from vllm.v1.request import RequestStatus

from tests.support import pools
from tests.support.caches import BLOCK
from tests.support.checkpoints import prompt
from tests.support.rig import CHUNK, Outcome
from vllm_kvpool.pool.client import Session


def saved_ranges(rig):
    return [(span.start, span.end) for _, jobs in rig.plans for job in jobs for span in job.spans]


def test_chunked_prefill_saves_each_chunk_in_the_step_that_completes_it(make_rig):
    rig = make_rig(engine={"max_num_batched_tokens": 100})
    rig.run(prompt(330), max_tokens=80)
    assert saved_ranges(rig) == [(0, 64), (64, 192), (192, 256), (256, 320)]
    assert make_rig().run(prompt(330)).computed == 10


@pytest.mark.parametrize("saves_answers", [False, True])
def test_each_part_of_a_streamed_prompt_is_saved(make_rig, saves_answers):
    rig, tokens = make_rig(save_decode_cache=saves_answers), prompt(330)
    # The first part's answer ends a chunk, and is then replaced by the second part.
    first, second = rig.request(tokens[: 2 * CHUNK - 1]), rig.request(tokens[2 * CHUNK - 1 :])
    second.request_id = first.request_id
    rig.outcomes[first.request_id] = Outcome(first)
    for part in (first, second):
        part.resumable = True
        rig.scheduler.add_request(part)
        rig.step_until(lambda: first.status == RequestStatus.WAITING_FOR_STREAMING_REQ)
    rig.abort(first)
    rig.finish()
    assert saved_ranges(rig) == [(0, 64), (64, 320)]
    assert make_rig().run(tokens).computed == 10


def test_what_the_pool_has_is_not_put_again(make_rig):
    make_rig().run(prompt(2 * CHUNK))
    producer, both = make_rig(role="kv_producer"), make_rig()
    producer.run(prompt(3 * CHUNK))
    both.run(prompt(4 * CHUNK))
    assert producer.totals["saved_tokens"] == both.totals["saved_tokens"] == CHUNK
    assert saved_ranges(both) == [(3 * CHUNK, 4 * CHUNK)]


def test_a_local_hit_restores_what_the_pool_lost(make_rig):
    rig = make_rig()
    rig.run(prompt(200))
    with pools.connect() as session:
        session.remove(rig.keys(prompt(200))[:1])
    rig.run(prompt(300))
    assert all(rig.stored(prompt(300)))


def test_a_stalled_save_holds_up_no_step_and_keeps_its_bytes(make_rig, hold):
    rig = make_rig(blocks=40)
    with hold(rig.runner._saver):
        for seed in range(6):  # Enough to overwrite every block that is not pinned.
            outcome = rig.add(prompt(256, seed), max_tokens=2)
            rig.step_until(outcome.request.is_finished)
        rig.step()
        assert rig.held_blocks == 3 * 256 // BLOCK
        assert rig.connector.has_pending_push_work() and rig.connector.has_pending_block_frees()
    rig.finish()
    assert not rig.connector.has_pending_push_work()
    assert rig.totals["saved_tokens"] == rig.totals["dropped_save_tokens"] == 3 * 256
    assert make_rig().run(prompt(256, 0)).computed == BLOCK


@pytest.mark.parametrize(("prefill_seconds", "saved_prompts"), [(1.0, 4), (1e-9, 3)])
def test_a_pool_that_has_outrun_prefill_may_hold_more_of_the_cache(
    make_rig, hold, prefill_seconds, saved_prompts
):
    rig = make_rig(blocks=36)
    rig.runner._pace.compute_seconds = lambda tokens: tokens * prefill_seconds
    rig.run(prompt(256, seed=9))
    with hold(rig.runner._saver):
        for seed in range(4):
            rig.step_until(rig.add(prompt(256, seed)).request.is_finished)
    rig.finish()
    assert rig.totals["saved_tokens"] == (1 + saved_prompts) * 256


@pytest.mark.parametrize(
    ("prompts", "max_tokens", "params", "pauses"),
    [(1, 99, None, 1), (3, 99, None, 1), (1, 1, None, 0), (1, 99, {"do_remote_decode": True}, 0)],
    ids=["beside decoding", "only the last of a queue", "not if idle", "not a hand-off"],
)
def test_a_save_gives_way_to_decoding(
    make_rig, hold, monkeypatch, prompts, max_tokens, params, pauses
):
    rig, slept = make_rig(), []
    clock = SimpleNamespace(**vars(time) | {"sleep": slept.append})
    monkeypatch.setattr("vllm_kvpool.worker.saver.time", clock)
    with hold(rig.runner._saver):
        for seed in range(prompts):
            rig.add(prompt(100, seed), max_tokens=max_tokens, params=params)
            rig.step_until(lambda jobs=seed + 1: len(saved_ranges(rig)) == jobs)
        rig.step()
        rig.step()
    rig.runner.drain()
    assert len(slept) == pauses and rig.totals["saved_tokens"] >= prompts * CHUNK


def test_a_slow_pool_does_not_look_quick_for_a_pause(make_rig, hold, monkeypatch):
    monkeypatch.setattr("vllm_kvpool.worker.saver._PAUSE_SECONDS", 0.5)
    rig = make_rig()
    with hold(rig.runner._saver):
        rig.add(prompt(CHUNK), max_tokens=99)
        rig.step_until(lambda: rig.runner._saver.model_is_decoding)
    rig.runner.drain()
    assert 0 < rig.runner._saver.tokens_per_second < CHUNK / 0.5


def test_a_bug_amid_puts_leaves_no_reply_for_the_next_save(make_rig, monkeypatch):
    rig = make_rig()
    with monkeypatch.context() as buggy:
        buggy.setattr(Session, "finish", lambda _: 1 / 0)
        rig.run(prompt(300))
    pools.wait_until(lambda: rig.runner._saver.is_up)
    rig.run(prompt(130, seed=1))
    assert rig.totals["saved_tokens"] == 2 * CHUNK


def test_shutdown_flushes_saves_without_another_step(make_rig, hold):
    rig = make_rig()
    with hold(rig.runner._saver):
        rig.step_until(rig.add(prompt(300)).request.is_finished)
    rig.close()
    assert all(rig.stored(prompt(300)))


def test_a_save_that_outlasts_shutdown_stores_nothing(make_rig, hold, monkeypatch):
    monkeypatch.setattr("vllm_kvpool.background._FLUSH_SECONDS", 0.1)
    rig = make_rig()
    with hold(rig.runner._saver):
        rig.step_until(rig.add(prompt(300)).request.is_finished)
        rig.close()
    pools.wait_until(lambda: rig.totals["dropped_save_tokens"])
    assert not any(rig.stored(prompt(300)))


def test_the_local_cache_can_be_reset_during_a_save(make_rig, hold):
    rig = make_rig()
    with hold(rig.runner._saver):
        rig.step_until(rig.add(prompt(300)).request.is_finished)
        assert rig.scheduler.reset_prefix_cache()
        assert rig.held_blocks == 256 // BLOCK
        again = rig.add(prompt(300))
        rig.step_until(again.request.is_finished)
        assert again.computed == 300
    rig.finish()
    assert make_rig().run(prompt(300)).computed == 300 - 256


def test_a_bug_in_the_save_gives_its_blocks_back(make_rig):
    rig = make_rig()
    rig.runner._saver._copy_out = lambda *_: 1 / 0
    rig.run(prompt(300))
    assert (rig.held_blocks, rig.totals["dropped_save_tokens"]) == (0, 256)


def test_a_paused_save_keeps_the_bytes_of_a_preempted_request(make_rig, hold):
    rig = make_rig(blocks=14, engine={"max_model_len": 384})
    with hold(rig.runner._saver):
        victim = rig.add(prompt(200), max_tokens=50).request
        rig.step_until(lambda: victim.num_output_tokens)
        rig.deliver_all()
        assert rig.scheduler.reset_prefix_cache(reset_running_requests=True)
        assert victim.status == RequestStatus.PREEMPTED
        rig.abort(victim)
        for seed in range(1, 15):
            rig.step_until(rig.add(prompt(60, seed)).request.is_finished)
    rig.finish()
    assert make_rig().run(prompt(200)).computed == 8


def test_one_prompt_sent_many_times_is_stored_once_and_holds_nothing(make_rig):
    rig = make_rig()
    for _ in range(5):
        for _ in range(20):
            rig.add(prompt(300))
        rig.finish()
    assert (rig.held_blocks, rig.totals["saved_tokens"]) == (0, 256)


def test_prompts_that_never_repeat_take_no_more_steps_than_without_saving(make_rig, hold):
    def steps(rig):
        outcomes = [rig.add(prompt(300, seed), max_tokens=3) for seed in range(8)]
        before = len(rig.plans)
        rig.step_until(lambda: all(outcome.request.is_finished() for outcome in outcomes))
        return len(rig.plans) - before

    saving, plain = make_rig(role="kv_producer"), make_rig(role="kv_producer")
    plain.planner._saves._saves_prompts = False
    with hold(saving.runner._saver):  # So no step can have done any of the saving.
        assert steps(saving) == steps(plain)
    saving.finish()
    assert saving.totals["saved_tokens"] == 8 * 256


def test_blocks_are_free_once_they_are_copied_out(make_rig, monkeypatch):
    rig, may_put, start = make_rig(), threading.Event(), Session.start
    monkeypatch.setattr(Session, "start", lambda *call: (may_put.wait(), start(*call))[1])
    rig.step_until(rig.add(prompt(300)).request.is_finished)
    rig.step_until(lambda: rig.held_blocks == 0)
    rig.forget_local_cache()
    assert rig.scheduler.has_requests() and not any(rig.stored(prompt(300)))
    may_put.set()
    rig.finish()
    assert rig.run(prompt(300)).computed == 300 - 256


def test_only_what_was_stored_is_announced(make_rig, monkeypatch):
    rig, announced = make_rig(engine={"max_num_batched_tokens": 160}), []
    manager, take_events = rig.scheduler.kv_cache_manager, rig.connector.take_events
    manager.block_pool.enable_kv_cache_events = True
    monkeypatch.setattr(manager, "take_events", list)
    monkeypatch.setattr(rig.connector, "take_events", lambda: announced.extend(take_events()) or ())
    hashes = rig.run(prompt(300)).request.block_hashes
    first, second = announced
    assert first.token_ids + second.token_ids == prompt(300)[:256]
    assert first.block_hashes + second.block_hashes == [*map(maybe_convert_block_hash, hashes[:8])]
    assert (first.parent_block_hash, second.parent_block_hash) == (None, first.block_hashes[-1])
    pools.refuse_puts(monkeypatch)
    rig.run(prompt(300, seed=1))
    assert len(announced) == 2
