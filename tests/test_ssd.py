"""`kvpool serve --ssd`: chunks outlast eviction and restarts."""

import signal
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.support import pools
from tests.support.chunks import await_disk, buckets, intact, save
from tests.support.rig import CHUNK
from vllm_kvpool.config import PoolSettings
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.launch import join_or_start

PROMPT = list(range(4 * CHUNK + 1))
SIXTEEN_CORES = """
    import os
    from vllm_kvpool.pool.server import store
    os.sched_getaffinity, store._MIN_PART_BYTES = lambda _: range(16), 1
"""
ONE_CORE = """
    import os
    os.sched_getaffinity = lambda _: [0]
"""
OVERLAPPING_READS_FAIL = """
    import threading, time
    from vllm_kvpool.pool.server.mooncake_client import MooncakeClient
    get, turn = MooncakeClient.get, threading.Lock()
    def get_alone(client, keys, *rest):
        if not turn.acquire(blocking=False):
            return [-1] * len(keys)
        time.sleep(0.1)
        results = get(client, keys, *rest)
        turn.release()
        return results
    MooncakeClient.get = get_alone
"""


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "my disk"


def serve(disk, *arguments, **options):
    pools.serve(f"--ssd={disk}", *arguments, **{"pool_size": "32MiB"} | options)


def restart(pool_dir, disk, *arguments, how=signal.SIGKILL, **options):
    (server,) = pools.servers(pool_dir)
    server.send_signal(how)
    serve(disk, *arguments, **options)


def computed_afresh(rig):
    rig.forget_local_cache()
    return rig.run(PROMPT).computed


@pytest.mark.parametrize("patch", ["", pools.NO_NAMESPACES], ids=["namespace", "fence"])
def test_a_prompt_pushed_out_of_memory_still_hits(make_rig, disk, patch):
    serve(disk, patch=patch)
    rig = make_rig()
    rig.run(PROMPT)
    with pools.connect() as session:
        for filler in range(20):
            time.sleep(1.1)  # Locating takes a lease, which bars eviction.
            save(f"filler {filler}/", 32)
            if set(session.locate(rig.keys(PROMPT), rig.object_bytes)) == {wire.ON_DISK}:
                break
        else:
            pytest.fail("the prompt never left memory")
    assert computed_afresh(rig) == 1 and rig.totals["chunks_fetched"] == 4


def test_restarts_lose_nothing_whatever_the_number_of_cores(pool_dir, disk):
    disk.mkdir()
    strangers = [disk / name for name in ("1.bucket", "2.meta", "notes")]
    for path in strangers:
        path.write_text("mine")
    serve(disk, patch=SIXTEEN_CORES)
    keys = save("first", 12)
    await_disk(disk, keys)
    assert len({bucket.meta_path.parent for bucket in buckets(disk).values()}) == 4
    restart(pool_dir, disk, patch=ONE_CORE)
    assert all(intact(keys))
    with ThreadPoolExecutor() as engines:
        assert all(map(all, engines.map(intact, [keys] * 6)))
    keys += save("just before the stop", 12)
    restart(pool_dir, disk, how=signal.SIGTERM, patch=SIXTEEN_CORES + pools.NO_NAMESPACES)
    assert all(intact(keys))
    assert [path.read_text() for path in strangers] == ["mine"] * 3
    for path in set(disk.rglob("*")) - set(strangers):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path


def test_reads_from_disk_take_turns_from_the_very_first(pool_dir, disk):
    serve(disk)
    await_disk(disk, keys := save("a", 2))
    restart(pool_dir, disk, patch=ONE_CORE + OVERLAPPING_READS_FAIL)
    with ThreadPoolExecutor() as engines:
        assert all(map(all, engines.map(intact, [keys] * 6)))


def test_the_disk_is_found_again_by_a_new_master(pool_dir, disk):
    serve(disk)
    await_disk(disk, keys := save("a", 3))
    (master := pools.master_of(*pools.servers(pool_dir))).kill()
    pools.wait_until(lambda: pools.is_gone(master))

    def is_back():
        with suppress(PoolError):
            return all(intact(keys))

    pools.wait_until(is_back, pause=0.2)


def test_a_member_that_restarts_at_once_keeps_its_chunks(pool_dir, disk, tmp_path, monkeypatch):
    master = pools.serve_cluster(tmp_path / "head")
    serve(disk, joining := f"--master-server-address={master}")
    await_disk(disk, keys := save("a", 8, master))
    for how in (signal.SIGTERM, signal.SIGKILL):
        restart(pool_dir, disk, joining, how=how)
        assert all(intact(keys, master))
    time.sleep(6)  # Until the master has dropped the killed server.
    monkeypatch.setenv("KVPOOL_DIR", str(tmp_path / "head"))
    assert all(intact(keys, master))


def test_a_corrupt_chunk_is_replaced_for_good(make_rig, pool_dir, disk):
    serve(disk)
    rig = make_rig()
    rig.run(PROMPT)
    await_disk(disk, keys := rig.keys(PROMPT))
    path = buckets(disk)[keys[2]].data_path
    damaged = bytearray(good := path.read_bytes())
    damaged[1000] ^= 1
    path.write_bytes(damaged)
    restart(pool_dir, disk)
    rig = make_rig()
    assert computed_afresh(rig) == 2 * CHUNK + 1 and rig.totals["corrupt_chunks"] == 1
    pools.wait_until(lambda: all(rig.stored(PROMPT)))
    assert computed_afresh(rig) == 1
    restart(pool_dir, disk, how=signal.SIGTERM)
    assert buckets(disk)[keys[2]].data_path.read_bytes() == good
    assert computed_afresh(make_rig()) == 1


def test_a_lost_or_cut_file_costs_only_its_chunk(pool_dir, disk):
    serve(disk)
    await_disk(disk, keys := save("a", 4))
    restart(pool_dir, disk)
    buckets(disk)[keys[1]].data_path.unlink()
    buckets(disk)[keys[2]].data_path.write_bytes(b"short")
    assert intact(keys) == [True, False, False, True]
    save("a", 4)
    assert all(intact(keys))


def test_the_size_is_a_limit_also_in_a_pool_that_an_engine_starts(disk):
    options = {"pool_size": "128MiB", "ssd": str(disk), "ssd_size": "64MiB"}
    join_or_start(PoolSettings.parse(options)).close()
    await_disk(disk, first := save("first", 40))
    await_disk(disk, save("second", 40))
    assert 50 <= len(buckets(disk)) < 64 and not buckets(disk).keys() >= set(first)


def test_a_directory_serves_one_server_and_one_pool(pool_dir, disk, tmp_path):
    serve(disk)
    await_disk(disk, keys := save("private", 1))
    call = pools.serve_call(f"--ssd={disk}", directory=tmp_path / "other")
    second = subprocess.run(**call, capture_output=True, text=True, timeout=60)
    assert second.returncode == 2 and "another pool server keeps its chunks" in second.stderr
    pools.stop_all(pool_dir)
    for _ in ("a cluster", "another"):
        master = pools.serve_cluster(pool_dir, f"--ssd={disk}")
        assert not any(intact(keys, master))
        await_disk(disk, keys := save(master, 1, master))
        pools.stop_all(pool_dir)


@pytest.mark.parametrize(
    ("mount", "message"), [("ro", "cannot be written (Read-only"), ("size=2m", "disk is full")]
)
def test_serving_goes_on_without_a_usable_disk(disk, capfd, mount, message):
    disk.mkdir()
    script = f'mount -t tmpfs -o {mount} none "$0" && exec "$@"'
    serve(disk, prefix=["unshare", "--mount", "--map-root-user", "sh", "-c", script, disk])
    save("more than memory holds", 48)
    pools.wait_until(lambda: all(intact(save("afterwards", 2))))
    pools.wait_until(lambda: message in capfd.readouterr().err)


def test_a_disk_that_fails_later_is_reported_and_used_again(pool_dir, disk):
    with subprocess.Popen(**pools.serve_call(f"--ssd={disk}"), stderr=subprocess.PIPE) as starter:
        assert starter.wait(60) == 0
        (server,) = pools.servers(pool_dir)
        limits = server.rlimit(psutil.RLIMIT_FSIZE)
        server.rlimit(psutil.RLIMIT_FSIZE, (100, limits[1]))
        assert all(intact(save("meanwhile", 4)))
        assert any(b"cannot be written" in line for line in starter.stderr)
        server.rlimit(psutil.RLIMIT_FSIZE, limits)
        assert any(b"in order again" in line for line in starter.stderr)
        await_disk(disk, save("afterwards", 4))
