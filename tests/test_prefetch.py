"""While a request is queued, its chunks come to this host. A slow pool only shortens its hit."""

import ctypes
import time

import pytest

from tests.support import chunks, pools
from tests.support.checkpoints import prompt
from tests.support.rig import CHUNK
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.client import Session

ONE_AT_A_TIME = {"max_num_seqs": 1, "enable_prefix_caching": False}


@pytest.fixture
def master(tmp_path):
    return pools.serve_cluster(tmp_path / "elsewhere")


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Calls a function as if on the host that runs the master."""

    def call(function):
        with monkeypatch.context() as there:
            there.setenv("KVPOOL_DIR", str(tmp_path / "elsewhere"))
            return function()

    return call


@pytest.fixture
def make_engine(make_rig, master, elsewhere):
    """The prompts of the first `seeds` are on the other host."""

    def make(seeds, **options):
        writer = elsewhere(lambda: make_rig(master_server_address=master))
        for seed in range(seeds):
            writer.run(prompt(300, seed))
        return make_rig(master_server_address=master, engine=ONE_AT_A_TIME, **options)

    return make


def queue_until_near(rig, tokens, master, count=4):
    """Behind a request that runs until then."""
    blocker = rig.add(prompt(10, seed=99), max_tokens=1000)
    rig.step_until(lambda: blocker.tokens)
    outcome = rig.add(tokens)
    rig.step_until(lambda: rig.planner._requests[outcome.request.request_id].lookup.found.done())
    rig.step()
    with pools.connect(master) as session:
        pools.wait_until(lambda: all(session.is_near(rig.keys(tokens)[:count])))
    rig.abort(blocker.request)
    return outcome


def test_a_queued_request_reads_another_hosts_chunks_in_place(make_engine, master):
    rig = make_engine(seeds=2)
    assert rig.run(prompt(300, 0)).computed == 44 and rig.totals["loaded_tokens/remote"] == 256
    outcome = queue_until_near(rig, prompt(300, 1), master)
    rig.finish()
    assert outcome.computed == 44 and rig.totals["loaded_tokens/host"] == 256
    assert rig.totals["chunks_read_in_place"] == 4


def test_a_queued_request_reads_chunks_from_the_ssd_in_place(make_rig, tmp_path):
    pools.serve(f"--ssd={tmp_path / 'disk'}")
    writer = make_rig()
    for seed in range(2):
        writer.run(prompt(300, seed))
    (server,) = pools.servers(tmp_path)
    server.terminate()
    pools.serve(f"--ssd={tmp_path / 'disk'}")
    rig = make_rig(engine=ONE_AT_A_TIME)
    assert rig.run(prompt(300, 0)).computed == 44 and rig.totals["loaded_tokens/ssd"] == 256
    outcome = queue_until_near(rig, prompt(300, 1), None)
    rig.finish()
    assert outcome.computed == 44 and rig.totals["chunks_read_in_place"] == 4


def test_a_corrupt_prefetched_chunk_is_not_served_twice(make_engine, master, elsewhere, make_rig):
    rig = make_engine(seeds=1, role="kv_consumer")
    outcome = queue_until_near(rig, prompt(300), master)
    with pools.connect(master) as session:
        pools.flip(session, rig.keys(prompt(300))[2], rig.object_bytes, at=0)
    rig.finish()
    assert outcome.computed == 300 - 2 * CHUNK
    elsewhere(lambda: make_rig(master_server_address=master)).run(prompt(300))
    assert rig.run(prompt(300)).computed == 44


def test_a_slow_network_shortens_the_hit_to_what_is_on_this_host(make_engine, monkeypatch):
    monkeypatch.setattr("vllm_kvpool.scheduler.policy._TRIAL_EVERY_SECONDS", 1e9)
    rig = make_engine(seeds=4, load_policy="auto")
    rig.runner._pace.compute_seconds = lambda tokens: 0.3
    with pools.connect(rig.planner._settings.master_server_address) as session:
        session.prefetch(keys := rig.keys(prompt(300, 3))[:2])
        pools.wait_until(lambda: all(session.is_near(keys)))
    finish = Session.finish
    monkeypatch.setattr(Session, "finish", lambda session: (time.sleep(0.4), finish(session))[1])
    assert [rig.run(prompt(300, seed)).computed for seed in range(3)] == [44] * 3
    assert rig.run(prompt(300, 3)).computed == 300 - 2 * CHUNK
    assert rig.totals["declined_load_tokens"] == 2 * CHUNK and rig.totals["chunks_fetched"] == 12


def test_the_ring_keeps_what_has_yet_to_be_read_and_then_goes_round(master, elsewhere):
    keys = elsewhere(lambda: chunks.save("kvpool/far/", 10, master))
    pools.serve(f"--master-server-address={master}", pool_size=8 * 4 * chunks.SIZE)
    with pools.connect(master) as session:
        session.prefetch(keys)
        for first in range(0, 10, 4):
            near = [first <= index < first + 4 for index in range(10)]
            pools.wait_until(lambda near=near, at=first: session.is_near(keys)[at:] == near[at:])
            for key in keys[first : first + 4]:
                (offset,) = session.locate([key], chunks.SIZE)
                landed = ctypes.string_at(session.segment.address + offset, chunks.SIZE)
                assert offset >= session.greeting.pool_bytes and landed == chunks.contents(key)
        session.clear(["kvpool/far/"])
        assert session.locate(keys[-1:], chunks.SIZE) == [wire.MISSING]


def test_a_lookup_begins_on_arrival_and_an_old_answer_is_not_trusted(make_rig):
    rig, writer = make_rig(engine=ONE_AT_A_TIME), make_rig()
    blocker = rig.add(prompt(10, seed=99), max_tokens=1000)
    rig.step_until(lambda: blocker.tokens)
    outcome = rig.add(prompt(300))
    assert rig.planner._requests[outcome.request.request_id].lookup.found.result(30).hit == 0
    writer.run(prompt(300))
    time.sleep(0.15)
    rig.abort(blocker.request)
    rig.finish()
    assert outcome.computed == 44


def test_a_chunk_that_every_request_wants_does_not_stop_the_ring(master, elsewhere):
    shared, *keys = elsewhere(lambda: chunks.save("kvpool/far/", 4, master))
    pools.serve(f"--master-server-address={master}", pool_size=8 * 2 * chunks.SIZE)
    with pools.connect(master, chunks.SIZE) as session:
        for key in keys:

            def is_near(key=key):
                session.prefetch([shared, key])
                return all(session.is_near([shared, key]))

            pools.wait_until(is_near, pause=0.1)
            session.locate([key], chunks.SIZE)
        (offset,) = session.locate([key], chunks.SIZE)
        ctypes.memset(session.segment.address + offset, 7, chunks.SIZE)
        assert session.get([key], chunks.SIZE) == [True]
        assert ctypes.string_at(session.staging_address, 2) == b"\7\7", "not from the ring"


def test_a_request_that_waits_for_blocks_hears_of_a_new_hit(make_rig):
    rig, writer = make_rig(blocks=34), make_rig()
    blocker = rig.add(prompt(800, seed=99), max_tokens=150)
    rig.step_until(lambda: blocker.tokens)
    outcome = rig.add(prompt(300))
    progress = rig.planner._requests[outcome.request.request_id]
    rig.step_until(lambda: progress.offer.looked_up)
    writer.run(prompt(300))
    time.sleep(1)
    rig.step()
    progress.lookup.found.result(30)
    rig.abort(blocker.request)
    rig.finish()
    assert outcome.computed == 44
