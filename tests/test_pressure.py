"""A pool that is full."""

import ctypes
import itertools
import time

import pytest

from tests.support import pools
from tests.support.caches import Shape
from tests.support.checkpoints import prompt
from tests.support.rig import CHUNK

SIZE = 256 << 10
EVICTION_WATERMARK = 0.9
NO_LOCAL_CACHE = {"enable_prefix_caching": False}


def chunks_kept_under_pressure(rig, tokens):
    time.sleep(3.3)  # Until the refreshes are over and their leases have run out.
    with pools.connect(staging_bytes=SIZE) as session:
        # A lookup would change the order, so count the trailers that fillers have overwritten.
        def trailers():
            return ctypes.string_at(session.segment.address, session.segment.size).count(b"KVPOOL")

        enough, names = trailers() - 3, map(str, itertools.count())
        objects = session.status()["usage"]["objects"]
        while trailers() > enough:
            objects += sum(session.put([next(names)], rig.object_bytes))

        # A lookup during a round of eviction spares some victims, and any others go instead.
        def eviction_is_over():
            left = objects - session.status()["usage"]["evicted_objects"]  # As of a round's end.
            return left * rig.object_bytes <= EVICTION_WATERMARK * session.segment.size

        pools.wait_until(eviction_is_over)
    return rig.stored(tokens)


@pytest.mark.parametrize("last_use", ["saved", "loaded", "extended", "control: not refreshed"])
def test_a_prefix_loses_its_tail_first(make_rig, monkeypatch, last_use):
    if is_control := last_use.startswith("control"):
        monkeypatch.setattr("vllm_kvpool.worker.mover.Mover.refresh", lambda *_: None)
    rig = make_rig(pool_size="16MiB", shape=Shape(heads=8), engine={"max_num_batched_tokens": 200})
    tokens = prompt(15 * CHUNK + 1)
    if last_use == "extended":
        rig.run(tokens[:500])  # The head will be a local hit, which asks nothing of the pool.
    rig.run(tokens)
    if last_use == "loaded":
        time.sleep(1.2)
        make_rig(role="kv_consumer", shape=Shape(heads=8)).run(tokens)
    kept = chunks_kept_under_pressure(rig, tokens)
    assert 0 < sum(kept) < len(kept)
    # Two chunks are refreshed at a time, and go in either order.
    assert (kept.index(False) >= sum(kept) - 1) != is_control, kept


def test_a_refused_put_waits_in_staging_and_holds_no_block(make_rig):
    rig = make_rig(pool_size="16MiB", shape=Shape(heads=8))
    with pools.connect(staging_bytes=SIZE) as session:
        leased = []
        # Leased objects cannot be evicted.
        while session.put([key := f"filler/{len(leased)}"], rig.object_bytes) == [True]:
            session.exists(leased := [*leased, key])
        session.exists(leased)
        rig.run(prompt(300))
        assert rig.held_blocks == 0 == rig.totals["saved_tokens"]
    pools.wait_until(lambda: rig.totals["saved_tokens"] == 256, seconds=10)
    assert make_rig(shape=Shape(heads=8)).run(prompt(300)).computed == 300 - 256
    assert rig.totals["dropped_save_tokens"] == 0


@pytest.mark.parametrize("end", ["its time is up", "staging is replaced"])
def test_a_refused_put_is_dropped_and_counted_when(make_rig, monkeypatch, end):
    monkeypatch.setattr("vllm_kvpool.worker.saver._RETRY_SECONDS", 0.5 if "time" in end else 60)
    rig = make_rig()
    with monkeypatch.context() as full:
        pools.refuse_puts(full)
        rig.run(prompt(300))
        if "staging" in end:
            rig.runner._saver.lane.submit(rig.runner._saver._link.close)
        pools.wait_until(lambda: rig.totals["dropped_save_tokens"] == 256, seconds=5)
    rig.runner._saver.await_pinning()
    assert not any(rig.stored(prompt(300)))


def test_hand_offs_get_through_a_pool_that_turns_over_in_three_seconds(make_rig):
    """The proportions of an 8B model that prefills at full rate into a default pool."""
    prefill, decode = make_rig(role="kv_producer", pool_size="16MiB"), make_rig(role="kv_consumer")
    began = time.monotonic()
    for seed in range(45):
        tokens = prompt(1000, seed)
        params = prefill.run(tokens, params={"do_remote_decode": True}).kv_transfer_params
        time.sleep(max(0, began + 0.2 * seed - time.monotonic()))
        assert decode.run(tokens, params=params).computed == 1, seed


def test_three_times_the_capacity_is_written_while_lookups_go_on(make_rig):
    rig = make_rig(pool_size="16MiB", shape=Shape(heads=8), engine=NO_LOCAL_CACHE)
    popular, seeds = prompt(300), itertools.count(1)
    rig.run(popular)
    while rig.totals["saved_tokens"] // CHUNK * rig.object_bytes < 3 * (16 << 20):
        rig.run(newest := prompt(600, seed=next(seeds)))
        assert rig.run(popular).computed == 300 - 256
        time.sleep(0.15)
    pools.wait_until(lambda: all(rig.stored(newest)), seconds=10)
    assert rig.run(newest).computed == 600 - 576
