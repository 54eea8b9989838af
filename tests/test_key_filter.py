"""Misses that need no call to the pool, and hits that must not be taken for them."""

import itertools
from types import SimpleNamespace

import pytest

from tests.support import chunks, pools
from tests.support.caches import Shape
from tests.support.checkpoints import prompt
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.key_filter import KeptKeyFilter

POOL_BYTES = 16 << 20
SMALL = 128 << 10
SHAPES = {
    "plain": Shape(),
    "hybrid": Shape(("window", "full")),
    "two ranks": Shape(tensor_ranks=2),
}


@pytest.fixture
def asked(monkeypatch):
    """The keys of each lookup that reaches the pool."""
    calls, exists = [], Session.exists
    monkeypatch.setattr(Session, "exists", lambda *args: (calls.append(args[1]), exists(*args))[1])
    return calls


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES.keys())
def test_a_new_prompt_runs_at_once_and_a_saved_one_hits(make_rig, asked, shape):
    writer, reader = make_rig(shape=shape), make_rig(shape=shape, role="kv_consumer")
    asked.clear()
    outcome = reader.add(prompt(300))
    assert reader.step() and outcome.computed == 300 and not asked
    reader.finish()
    reader.forget_local_cache()
    writer.run(prompt(300))
    pools.wait_until(lambda: all(writer.stored(prompt(300), writer.catalog.dense[0].index)))
    assert reader.run(prompt(300)).computed <= 300 - 256


def test_new_text_after_a_local_hit_waits_for_no_lookup(make_rig, hold):
    rig = make_rig()
    rig.run(prompt(200))
    with hold(SimpleNamespace(lane=rig.planner._hits.lookups._lane)):
        outcome = rig.add(prompt(200) + prompt(200, seed=1))
        assert rig.step() and outcome.computed == 400 - 192


def test_status_counts_the_keys_that_were_not_asked_for(make_rig):
    make_rig(role="kv_consumer").run(prompt(300))
    with pools.connect() as session:

        def counts():
            return [
                (each["keys_found"], each["keys_asked"]) for each in session.status()["engines"]
            ]

        pools.wait_until(lambda: counts() == [(0, 4)], seconds=5)


def test_a_pool_with_other_ways_in_keeps_no_filter(tmp_path):
    master = pools.serve_cluster(tmp_path / "head")
    pools.serve(f"--master-server-address={master}")
    pools.serve(f"--ssd={tmp_path / 'disk'}", "--ssd-size=256MiB")
    for address in (master, None):
        with pools.connect(address) as session:
            assert session.key_filter is None


def test_evicted_keys_lapse_and_those_in_the_pool_never_do():
    pools.serve(pool_size=POOL_BYTES)
    (used,) = chunks.save("used/", 1)
    with pools.connect(staging_bytes=SMALL) as session:
        keys = [f"filler/{index}" for index in range(12 * POOL_BYTES // SMALL)]
        for key in keys:
            assert session.key_filter.may_have(used) and session.exists([used]) == [True]
            pools.wait_until(lambda key=key: all(session.put([key], SMALL)))
        passes = [session.key_filter.may_have(key) for key in keys]
        stored = session.exists(keys)
        assert any(stored) and all(itertools.compress(passes, stored))
        assert sum(passes[:100]) < 30  # In so small a filter, a fifth pass by chance.


def test_writes_that_push_nothing_out_age_nothing():
    pools.serve(pool_size=POOL_BYTES)
    (idle,) = chunks.save("idle/", 1)
    with pools.connect(staging_bytes=chunks.SIZE) as session:
        for round_ in range(20):
            keys = chunks.save(f"kvpool/cleared/{round_}/", 8)
            session.clear(["kvpool/cleared/"])
        for key in keys * 20:
            assert all(session.put([key], chunks.SIZE))
        assert session.key_filter.may_have(idle) and session.exists([idle]) == [True]


def test_a_mark_lasts_into_the_next_generation_also_where_they_wrap():
    key_filter, generation_bytes = KeptKeyFilter(1 << 32), 4 << 32
    for index in range(600):
        key_filter.note_put([f"key {index}"], generation_bytes)
        assert key_filter.may_have(f"key {index}") and not key_filter.may_have(f"key {index - 1}")
