"""Real signals to real pool processes, under load, and pools that are sick in other ways."""

import itertools
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.support import pools
from tests.support.checkpoints import prompt
from tests.support.modes import both_modes
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.network import free_ports
from vllm_kvpool.pool.server import places

pytestmark = pytest.mark.real_deadlines

WORST_WAIT_SECONDS = 2
RECOVERY_SECONDS = 15
OUTAGE_SECONDS = 3
NO_LOCAL_CACHE = {"enable_prefix_caching": False}


class Traffic:
    """Four requests at a time, in a small cache. Every other one repeats an earlier prompt."""

    def __init__(self, rig):
        self.rig = rig
        self.worst_wait = 0
        self.hits = 0
        self._numbers = itertools.count()
        self._open = []

    def run_until(self, condition, seconds=RECOVERY_SECONDS):
        def tend_and_check():
            for began, outcome in self._open:
                self.worst_wait = max(self.worst_wait, time.monotonic() - began)
                self.hits += outcome.request.is_finished() and outcome.computed < 300
            self._open = [each for each in self._open if not each[1].request.is_finished()]
            while len(self._open) < 4:
                number = next(self._numbers)
                tokens = prompt(300, seed=number // 2 - 8 * (number % 2))
                self._open.append((time.monotonic(), self.rig.add(tokens, max_tokens=4)))
            return condition()

        self.rig.step_until(tend_and_check, seconds)

    def run_for(self, seconds):
        end = time.monotonic() + seconds
        self.run_until(lambda: time.monotonic() > end, seconds + 10)

    def run_until_it_hits(self):
        self.hits = 0
        self.run_until(lambda: self.hits >= 20)


def start(*arguments, directory=None):
    """As a supervisor would, while the traffic goes on."""
    return subprocess.Popen(**pools.serve_call(*arguments, directory=directory))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
@pytest.mark.parametrize(
    ("victim", "load_async"),
    [("server", True), ("server", False), ("master", True), ("owner", False), ("head", True)],
)
def test_a_fault_under_load_costs_a_short_wait_and_heals(
    make_rig, pool_dir, tmp_path, victim, load_async, fault
):
    options, arguments, directory = {}, [], pool_dir
    if victim in ("owner", "head"):
        # All memory is on the victim's host, so that every transfer depends on it.
        address, directory = f"127.0.0.1:{free_ports(1)[0]}", tmp_path / "victim"
        options = {"master_server_address": address, "pool_size": 0}
        arguments = [f"--listen={address}"]
        if victim == "owner":
            pools.serve(*arguments, pool_size=0)
            arguments = [f"--master-server-address={address}"]
    pools.serve(*arguments, directory=directory)
    (server,) = pools.servers(directory)
    targets = [] if victim == "master" else [server]
    if victim in ("master", "head"):
        targets.append(pools.master_of(server))
    rig = make_rig(blocks=48, load_async=load_async, engine=NO_LOCAL_CACHE, **options)
    traffic = Traffic(rig)
    traffic.run_until_it_hits()

    # The worst moment: a hit has been promised, and saves hold blocks.
    def strike():
        time.sleep(places._FRESH_SECONDS)  # Until then this load would need no master.
        for each in reversed(targets):
            each.send_signal(fault)

    rig.before_next_load(strike)
    try:
        traffic.run_for(OUTAGE_SECONDS)
    finally:
        if fault == signal.SIGSTOP:
            for each in targets:
                each.resume()
    assert rig.totals["failed_load_tokens"]
    restart = start(*arguments, directory=directory) if pools.is_gone(server) else None
    returned = time.monotonic()
    traffic.run_until_it_hits()
    print(f"worst wait {traffic.worst_wait:.2f} s, hits after {time.monotonic() - returned:.1f} s")
    rig.finish()
    assert traffic.worst_wait < WORST_WAIT_SECONDS
    assert restart is None or restart.wait() == 0


def test_an_engine_replaces_a_local_pool_that_was_killed(make_rig, pool_dir):
    traffic = Traffic(make_rig(engine=NO_LOCAL_CACHE))
    traffic.run_until_it_hits()
    traffic.rig.before_next_load(lambda: pools.stop_all(pool_dir))
    traffic.run_until(lambda: traffic.rig.totals["failed_load_tokens"])
    traffic.run_until_it_hits()
    assert traffic.worst_wait < WORST_WAIT_SECONDS


@pytest.mark.parametrize("outage", ["no cluster", "paused server"])
def test_an_engine_whose_pool_is_down_says_so_and_joins_later(make_rig, tmp_path, log, outage):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    if outage == "paused server":
        pools.serve(f"--listen={address}")
        (server,) = pools.servers(tmp_path)
        server.suspend()
    traffic = Traffic(make_rig(master_server_address=address, pool_size=0, engine=NO_LOCAL_CACHE))
    traffic.run_for(1)
    assert "serving without the pool" in log.text
    assert traffic.hits == 0 and traffic.worst_wait < 0.5
    if outage == "paused server":
        server.resume()
    else:
        pools.serve(f"--listen={address}", directory=tmp_path / "storage")
    traffic.run_until_it_hits()


def pool_memory():
    """Of this process, which stands for the engine."""
    me = psutil.Process()
    files = [path.resolve().name for path in Path("/proc/self/fd").iterdir()]
    return [name for name in files + [each.path for each in me.memory_maps()] if ":kvpool" in name]


def test_nothing_is_left_in_shared_memory_once_the_pool_is_gone(make_rig, pool_dir):
    before, files_before = len(pool_memory()), set(Path("/dev/shm").glob("*kvpool*"))
    pools.serve()
    rig = make_rig()
    rig.run(prompt(200))
    assert len(pool_memory()) > before
    pools.stop_all(pool_dir)
    pools.wait_until(lambda: len(pool_memory()) <= before, seconds=5)
    assert set(Path("/dev/shm").glob("*kvpool*")) == files_before
    assert not pools.servers(pool_dir), "only the operator restarts the operator's pool"


def test_the_segment_stays_pinned_through_a_failed_call(make_rig):
    traffic = Traffic(make_rig(engine=NO_LOCAL_CACHE))
    loader = traffic.rig.runner._loader
    segment = loader._segment
    loader.lane.submit(loader._link.close)
    traffic.run_until_it_hits()
    assert loader._segment is segment


def test_an_engine_killed_in_mid_save_leaves_only_whole_chunks(make_rig, model):
    script = f"""if True:
        import os, signal
        from tests.support.checkpoints import prompt
        from tests.support.rig import Rig
        from vllm_kvpool.pool.wire import Wire
        from vllm_kvpool.worker import chunk_format
        chunk_format.STAGING_BYTES = 256 << 10
        rig, send, puts = Rig({str(model)!r}), Wire.send, []
        def die_in_the_second_put(wire, message):
            send(wire, message)
            puts.append(message[0] == "put")
            if sum(puts) == 2:
                os.kill(os.getpid(), signal.SIGKILL)
        Wire.send = die_in_the_second_put
        rig.run(prompt(1000))
    """
    rig = make_rig()
    root = Path(__file__).parents[1]
    assert subprocess.call([sys.executable, "-c", script], cwd=root) == -signal.SIGKILL
    assert 1000 - 960 < rig.run(prompt(1000)).computed < 1000
    assert rig.totals["failed_load_tokens"] == 0
    rig.forget_local_cache()
    assert rig.run(prompt(1000)).computed == 1000 - 960


@both_modes
def test_reads_that_always_time_out_are_tried_ever_more_rarely(make_rig, monkeypatch, load_async):
    def time_out(*_):
        reads.append(time.monotonic())
        time.sleep(0.2)
        raise PoolError("timed out")

    reads, traffic = [], Traffic(make_rig(load_async=load_async, engine=NO_LOCAL_CACHE))
    traffic.run_until_it_hits()
    with monkeypatch.context() as sick:
        sick.setattr(Session, "locate", time_out)
        traffic.run_for(5)
    assert 2 <= len(reads) <= 4 and len(traffic.rig.outcomes) > 20 * len(reads)
    traffic.run_until_it_hits()


def slow_down(monkeypatch, operation, seconds):
    call = getattr(Session, operation)
    monkeypatch.setattr(Session, operation, lambda *args: (time.sleep(seconds), call(*args))[1])


@pytest.mark.parametrize(("operation", "purpose"), [("exists", "lookups"), ("locate", "loads")])
def test_a_pool_that_answers_but_crawls_trips_the_breaker(
    make_rig, monkeypatch, log, operation, purpose
):
    rig = make_rig(engine=NO_LOCAL_CACHE)
    for seed in range(8):
        rig.run(prompt(300, seed))
    slow_down(monkeypatch, operation, 0.65)
    # One load is quick enough, and so would a batch of all eight be. It is their queue that loses.
    monkeypatch.setattr(rig.runner._loader, "in_batches", lambda loads: [[x] for x in loads])
    began = time.monotonic()
    outcomes = [rig.add(prompt(300, seed)) for seed in range(8)]
    rig.step_until(lambda: all(outcome.tokens for outcome in outcomes))
    assert time.monotonic() - began < WORST_WAIT_SECONDS
    pools.wait_until(lambda: f"{purpose} pause until it answers" in log.text)


def test_a_slow_lookup_holds_up_no_step(make_rig, monkeypatch):
    make_rig().run(prompt(300))
    rig = make_rig(role="kv_consumer")
    decoding = rig.add(prompt(10, seed=1), max_tokens=900)
    may_answer, exists = threading.Event(), Session.exists
    monkeypatch.setattr(Session, "exists", lambda *args: (may_answer.wait(60), exists(*args))[1])
    waits, wait = [], sys.modules["vllm_kvpool.scheduler.lookup"].wait
    monkeypatch.setattr(
        "vllm_kvpool.scheduler.lookup.wait", lambda f, seconds: (waits.append(seconds), wait(f, 0))
    )
    looking = rig.add(prompt(300))
    rig.step_until(lambda: len(decoding.tokens) > 20)
    assert looking.computed == 0
    may_answer.set()
    rig.step_until(looking.request.is_finished)
    assert sum(waits) <= 0.003
    assert looking.computed == 300 - 256


@both_modes
def test_a_pool_slower_than_prefill_is_declined_until_it_is_quick(
    make_rig, monkeypatch, load_async
):
    rig = make_rig(load_policy="auto", load_async=load_async, engine=NO_LOCAL_CACHE)
    rig.before_forward = lambda: time.sleep(0.02 * bool(rig.plans[-1][1] or rig.scheduler.running))
    rig.run(prompt(300))
    assert [rig.run(prompt(300)).computed for _ in range(5)] == [44] * 5
    with monkeypatch.context() as slow:
        slow_down(slow, "locate", 0.3)
        assert [rig.run(prompt(300)).computed for _ in range(6)] == [44] * 3 + [300] * 3
        assert rig.totals["declined_load_tokens"] == 3 * 256
        always = make_rig(load_policy="always", engine=NO_LOCAL_CACHE)
        always.run(prompt(300, seed=1))
        assert [always.run(prompt(300)).computed for _ in range(4)] == [44] * 4
    pools.wait_until(lambda: rig.run(prompt(300)).computed == 44, RECOVERY_SECONDS)
    assert rig.run(prompt(300)).computed == 44


def test_a_slow_transfer_that_makes_progress_is_not_cut_off(pool_dir):
    patch = """
        import time
        from vllm_kvpool.pool.server import mooncake_client as m, crew, store
        store._MAX_CLIENTS, crew.PIECE_BYTES, get = 1, 4096, m.MooncakeClient.get
        m.MooncakeClient.get = lambda *arguments: (time.sleep(0.3), get(*arguments))[1]
    """
    pools.serve(patch=patch)
    with pools.connect(staging_bytes=1 << 20) as session:
        assert all(session.put(list("abcdef"), 4096)) and all(session.get(list("abcdef"), 4096))


def test_a_link_that_turns_slow_stalls_overlapping_gets_only_once(pool_dir):
    """A key's name says if it is far, and far ones share a link that carries four a second."""
    patch = """
        import os, time
        from vllm_kvpool.pool.server import mooncake_client as m, crew
        os.sched_getaffinity, get, far = lambda _: range(16), m.MooncakeClient.get, []
        crew._LEAST_TIMED_BYTES, crew._QUICK_BYTES_PER_SECOND = 1, 1
        def get_on_a_shared_link(client, keys, *arguments):
            if keys != ["near"]:
                far.append(keys)
                time.sleep(0.1)
                time.sleep(0.25 * len(far) - 0.1)
                far.remove(keys)
            return get(client, keys, *arguments)
        m.MooncakeClient.get = get_on_a_shared_link
    """
    pools.serve(patch=patch)

    def get_near_then_far():
        with pools.connect(staging_bytes=1 << 20) as session:
            assert all(session.put(["near", *"abcd"], 4096)) and all(session.get(["near"], 4096))
            for slot, key in enumerate("abcd"):
                session.start("get", [key], 4096, [slot])
            return [session.finish() for _ in "abcd"]

    with pytest.raises(PoolError, match="stalled"):
        get_near_then_far()
    time.sleep(0.5)
    assert get_near_then_far() == [[True]] * 4


def test_puts_that_wait_their_turn_end_with_their_engine(pool_dir):
    patch = """
        import time
        from vllm_kvpool.pool.server import mooncake_client as m
        put = m.MooncakeClient.put
        m.MooncakeClient.put = lambda *arguments: (time.sleep(0.25), put(*arguments))[1]
    """
    pools.serve(patch=patch)
    with pools.connect(staging_bytes=1 << 20) as staying:
        assert staying.put(["d"], 4096) == [True]
        with pools.connect(staging_bytes=1 << 20) as leaving:
            for slot, key in enumerate("abcd"):
                leaving.start("put", [key], 4096, [slot])
        time.sleep(1.5)
        assert staying.exists(list("bcd")) == [False, False, True]


def test_staging_that_mooncake_refuses_is_an_error_and_is_let_go(pool_dir):
    patch = """
        from vllm_kvpool.errors import PoolError
        from vllm_kvpool.pool.server.mooncake_client import MooncakeClient
        def register(client, address, size):
            if size == 3 << 20:
                raise PoolError("not registered")
        MooncakeClient.register = register
    """
    pools.serve(patch=patch)
    with pytest.raises(PoolError, match="not registered"), pools.connect(staging_bytes=3 << 20):
        pass
    with pools.connect() as session:
        server = psutil.Process(session.greeting.pid)
    pools.wait_until(lambda: not any("kvpool-staging" in x.path for x in server.memory_maps()))


def test_a_put_that_goes_on_after_its_deadline_leaves_no_hit(pool_dir, tmp_path):
    patch = f"""
        import pathlib, time
        from vllm_kvpool.pool.server import mooncake_client as m
        put = m.MooncakeClient.put
        def put_late(client, keys, *arguments):
            time.sleep(1.2 * (keys == ["late"]))
            results = put(client, keys, *arguments)
            pathlib.Path({str(tmp_path)!r}, keys[0][:4]).touch()
            return results
        m.MooncakeClient.put = put_late
    """
    pools.serve(patch=patch)
    with pools.connect(staging_bytes=1 << 20) as session, pytest.raises(PoolError):
        session.put(["late"], 4096)
    pools.wait_until((tmp_path / "late").exists)
    with pools.connect() as session:
        pools.wait_until(lambda: session.exists(["late"]) == [False], seconds=1)
        server = psutil.Process(session.greeting.pid)
    assert not any("kvpool-staging" in each.path for each in server.memory_maps())


def test_gets_that_arrive_after_their_deadline_leave_no_memory_behind(tmp_path):
    address, size = pools.serve_cluster(tmp_path / "owner"), 16 << 20
    (owner,) = pools.servers(tmp_path / "owner")
    pools.serve(f"--master-server-address={address}", pool_size=0)

    def connect():
        return closing(Session(ServerFiles(address), size))

    def private_bytes():
        memory = server.memory_info()
        return memory.rss - memory.shared

    with connect() as session:
        assert session.put(["a"], size) == session.get(["a"], size) == [True]
        server = psutil.Process(session.greeting.pid)
    before = private_bytes()
    for _ in range(3):
        owner.suspend()
        with connect() as session, pytest.raises(PoolError, match="stalled"):
            session.get(["a"], size)
        owner.resume()
        with connect() as session:
            assert session.get(["a"], size) == [True]
    pools.wait_until(lambda: private_bytes() < before + size, seconds=5)
