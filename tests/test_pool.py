"""`kvpool serve` and the pools that engines start, as real processes."""

import ctypes
import itertools
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import pools
from tests.support.hosts import HERE, SecondHost, call_on_a_new_host
from tests.support.pools import run_kvpool
from vllm_kvpool.config import PoolSettings
from vllm_kvpool.errors import PoolError, SetupError
from vllm_kvpool.pool import launch, network, wire
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.memory import available_bytes, choose_pool_bytes, create_memory_file

SETTINGS = PoolSettings.parse({"pool_size": pools.POOL_SIZE})
SIZE = 1 << 20
GIB = 1 << 30


def put(session, *keys, size=SIZE):
    data = os.urandom(size * len(keys))
    ctypes.memmove(session.staging_address, data, len(data))
    assert all(session.put(keys, size))
    return data


def test_objects_outlive_their_writer_and_read_the_same_both_ways():
    pools.serve()
    with pools.connect(staging_bytes=2 * SIZE) as writer:
        data = put(writer, "a", "b")
    with pools.connect(staging_bytes=3 * SIZE) as reader:
        assert reader.exists(["a", "c", "b"]) == [True, False, True]
        *offsets, missing = reader.locate(["a", "b", "c"], SIZE)
        assert missing == wire.MISSING
        assert (
            b"".join(ctypes.string_at(reader.segment.address + at, SIZE) for at in offsets) == data
        )
        assert reader.get(["a", "b", "c"], SIZE) == [True, True, False]
        assert ctypes.string_at(reader.staging_address, 2 * SIZE) == data
        with pytest.raises(PoolError, match="fit in staging"):
            reader.get(["a", "b", "c", "d"], SIZE)


def test_a_full_pool_makes_room():
    pools.serve(pool_size="32MiB")
    with pools.connect(staging_bytes=4 * SIZE) as session:
        for batch in range(24):
            put(session, *(f"{batch}/{index}" for index in range(4)))
        assert session.exists(["0/0", "23/3"]) == [False, True]


def test_engines_that_start_together_start_one_pool():
    script = """if True:
        import sys, time
        from vllm_kvpool.config import PoolSettings
        from vllm_kvpool.pool.client import ServerFiles, Session
        from vllm_kvpool.pool.launch import join_or_start
        input()
        pid = join_or_start(PoolSettings(pool_size="32MiB")).greeting.pid
        session = Session(ServerFiles(None), 1 << 20)
        session.put([sys.argv[1]], 4096)
        while not all(session.get(list("abcd"), 4096)):
            time.sleep(0.05)
        print(pid)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    engines = [subprocess.Popen([sys.executable, "-c", script, name], **pipes) for name in "abcd"]
    for engine in engines:
        engine.stdin.write(b"\n")
    (pid,) = {int(engine.communicate(timeout=60)[0]) for engine in engines}
    assert psutil.Process(pid) not in psutil.Process().children(recursive=True)
    assert "--idle-timeout=600" in psutil.Process(pid).cmdline()
    assert "non_temporal" in psutil.Process(pid).environ()["GLIBC_TUNABLES"]


def test_a_pool_goes_away_after_its_last_engine_even_a_killed_one(pool_dir):
    script = """if True:
        from vllm_kvpool.config import PoolSettings
        from vllm_kvpool.pool import launch
        launch.IDLE_SECONDS = 1.5
        session = launch.join_or_start(PoolSettings(pool_size="32MiB"))
        print(session.greeting.pid, flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as engine:
        server = psutil.Process(int(engine.stdout.readline()))
        master = pools.master_of(server)
        time.sleep(2.5)
        assert not pools.is_gone(server)
        engine.kill()
    pools.wait_until(lambda: pools.is_gone(server) and pools.is_gone(master))
    assert not list(pool_dir.glob("*.sock"))


def test_a_killed_server_leaves_nothing_and_can_be_replaced(pool_dir):
    pools.serve()
    (server,) = pools.servers(pool_dir)
    master = pools.master_of(server)
    assert not any(each.path.startswith("/dev/shm") for each in server.memory_maps())
    server.kill()
    pools.wait_until(lambda: pools.is_gone(master))
    pools.serve()
    second = run_kvpool("serve")
    assert second.returncode == 1 and "already running" in second.stderr


def test_a_server_takes_all_the_descriptors_that_it_may(pool_dir):
    pools.serve(prefix=["prlimit", "--nofile=256:4096"])
    (server,) = pools.servers(pool_dir)
    assert server.rlimit(psutil.RLIMIT_NOFILE) == (4096, 4096)


def test_a_server_outlasts_a_lack_of_descriptors(pool_dir):
    pools.serve()
    (server,) = pools.servers(pool_dir)
    limits = server.rlimit(psutil.RLIMIT_NOFILE)
    server.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    with pytest.raises(PoolError):
        for _ in range(2):  # An `accept` may have been waiting with a descriptor in hand.
            Session(ServerFiles(None)).probe()
    server.rlimit(psutil.RLIMIT_NOFILE, limits)
    with pools.connect() as session:
        assert session.greeting.pid == server.pid


def test_a_killed_master_is_restarted(pool_dir):
    pools.serve()
    (server,) = pools.servers(pool_dir)
    pools.master_of(server).kill()

    def stores_in_place():
        try:
            with pools.connect(staging_bytes=SIZE) as session:
                return all(session.put(["a"], SIZE)) and session.locate(["a"], SIZE)[0] >= 0
        except PoolError:
            return False

    pools.wait_until(stores_in_place)


def test_a_large_pool_answers_before_its_memory_is_touched(pool_dir):
    pools.serve(pool_size=min(available_bytes() // 2, 16 * GIB))
    with pools.connect() as session:
        assert psutil.Process(session.greeting.pid).memory_info().rss < session.segment.size / 2


def test_hosts_of_a_cluster_read_their_own_chunks_in_place_and_others_by_get(tmp_path):
    master = pools.serve_cluster(tmp_path / "head")
    pools.serve(f"--master-server-address={master}")
    with pools.connect(master, SIZE) as session:
        data = put(session, "here")
        assert session.locate(["here"], SIZE)[0] >= 0
    with pytest.raises(PoolError), pools.connect():
        pass  # The private pool is another one.
    with pytest.MonkeyPatch.context() as head:
        head.setenv("KVPOOL_DIR", str(tmp_path / "head"))
        with pools.connect(master.replace("127.0.0.1", "localhost"), SIZE) as session:
            assert session.locate(["here"], SIZE) == [wire.ELSEWHERE]
            assert session.get(["here"], SIZE) == [True]
            assert ctypes.string_at(session.staging_address, SIZE) == data
            (member,) = pools.servers(tmp_path / "pool")
            member.terminate()
            pools.wait_until(lambda: pools.is_gone(member))
            assert session.exists(["here"]) == [False]


def restart_a_host_under_its_old_name():
    """With four ports for its two clients, a host soon repeats a name with another data port."""
    there, master = SecondHost().prefix, f"{HERE}:50051"
    directory = Path(f"{os.environ['KVPOOL_DIR']}-there")
    few_ports = """
        import os
        os.sched_getaffinity = lambda _: [0]
        open("/proc/sys/net/ipv4/tcp_max_tw_buckets", "w").write("0")  # Frees them at once.
        os.environ.update(MC_MIN_RPC_PORT="15000", MC_MAX_RPC_PORT="15003")
    """
    pools.serve(f"--listen={master}", pool_size=0)
    keys = (str(number) for number in itertools.count())

    def is_reached():
        """Each connection that Mooncake has kept to the old host fails once."""
        with suppress(PoolError), closing(Session(ServerFiles(master), SIZE)) as session:
            return session.put([key := next(keys)], SIZE) + session.get([key], SIZE) == [True] * 2

    for _ in range(6):
        joining = f"--master-server-address={master}"
        pools.serve(joining, directory=directory, prefix=there, patch=few_ports)
        pools.wait_until(is_reached, seconds=10, pause=0.2)
        (member,) = pools.servers(directory)
        member.terminate()
        pools.wait_until(lambda member=member: pools.is_gone(member))
    return True


def test_a_host_that_restarts_under_an_old_name_is_reached():
    assert call_on_a_new_host(restart_a_host_under_its_old_name)


def test_a_directory_that_others_control_is_refused(pool_dir, monkeypatch):
    pool_dir.mkdir()
    pool_dir.chmod(0o777)
    with pytest.raises(SetupError, match="other users can write"):
        launch.join_or_start(SETTINGS)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(SetupError, match="belongs to another user"):
        launch.join_or_start(SETTINGS)


def test_a_memory_file_keeps_its_size_and_is_not_inherited():
    with open(create_memory_file("test", SIZE), "r+b") as file:
        assert not os.get_inheritable(file.fileno())
        for size in (0, 2 * SIZE):
            with pytest.raises(PermissionError):
                file.truncate(size)


def test_a_deep_directory_with_odd_characters(pool_dir, monkeypatch):
    monkeypatch.setenv("KVPOOL_DIR", str(pool_dir / ("é $(x) " * 25)))
    assert launch.join_or_start(SETTINGS).exists(["a"]) == [False]


@pytest.mark.parametrize(
    ("library", "remedy"),
    [
        ("libibverbs.so.1", "libibverbs1"),
        ("libcudart.so.12", "the latest mooncake-transfer-engine-non-cuda"),
    ],
)
def test_a_missing_library_is_named_with_its_package(tmp_path, monkeypatch, library, remedy):
    (tmp_path / "mooncake").mkdir()
    failure = f"raise ImportError('{library}: cannot open shared object file')"
    (tmp_path / "mooncake/__init__.py").write_text(failure)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(SetupError, match=rf"{library}.*install .*{remedy}"):
        launch.join_or_start(SETTINGS)


def test_the_server_loads_the_cuda_runtime_that_came_with_torch(pool_dir):
    """Mooncake's CUDA wheels need it, and most hosts have no toolkit."""
    with closing(launch.join_or_start(SETTINGS)):
        (server,) = pools.servers(pool_dir)
        runtimes = [each.path for each in server.memory_maps() if "libcudart" in each.path]
    assert runtimes and all("/nvidia/" in path for path in runtimes)


def test_the_command_names_what_is_wrong():
    with socket.create_server((network.LOOPBACK, 0)) as taken:
        cases = {
            "--pool-size=lots": (2, "expected a size"),
            f"--listen=127.0.0.1:{taken.getsockname()[1]}": (2, "cannot listen"),
            "--listen=0.0.0.0:50051": (2, "the address that other hosts use"),
            f"--master-server-address=127.0.0.1:{network.free_ports(1)[0]}": (
                1,
                "no Mooncake master",
            ),
        }
        for argument, (status, message) in cases.items():
            result = run_kvpool("serve", argument)
            assert result.returncode == status and message in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("module", "heavy"),
    [("cli", "vllm torch numpy mooncake aiohttp"), ("pool.server.main", "vllm torch")],
)
def test_the_command_imports_nothing_heavy(module, heavy):
    script = f"import sys, vllm_kvpool.{module}; exit(any(map(sys.modules.get, {heavy.split()})))"
    assert subprocess.call([sys.executable, "-c", script]) == 0


@pytest.mark.parametrize(
    ("available", "size"), [(1000 * GIB, 16 * GIB), (8 * GIB, 2 * GIB), (40 << 20, 16 << 20)]
)
def test_the_default_size_fits_the_host(available, size):
    assert choose_pool_bytes(None, available) == size


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/engine",
            "sys/fs/cgroup/pod/engine/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.stat": "anon 300\nfile 600\nshmem 100",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.stat": "total_rss 300\ntotal_cache 600\ntotal_shmem 100",
        },
    ],
    ids=["cgroup2", "cgroup1"],
)
def test_a_containers_memory_limit_counts(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == 600


def test_an_engine_says_which_of_its_settings_a_running_server_lacks(tmp_path, log):
    pools.serve()
    launch.meet_pool(PoolSettings(pool_size=pools.POOL_SIZE))
    assert "not used" not in log.text
    launch.meet_pool(PoolSettings(pool_size="1GiB", ssd=tmp_path))
    assert "pool size is not used" in log.text and "ssd is not used" in log.text


def test_polling_for_keys_locates_each_of_them_once(pool_dir, tmp_path):
    patch = f"""
        from vllm_kvpool.pool.server import mooncake_client as m, places
        places._FRESH_SECONDS, replicas = 600, m.MooncakeClient.replicas
        def noted_replicas(client, keys):
            with open({str(tmp_path / "asked")!r}, "a") as file:
                print(*keys, file=file)
            return replicas(client, keys)
        m.MooncakeClient.replicas = noted_replicas
    """
    pools.serve(patch=patch)
    with pools.connect(staging_bytes=1 << 20) as session:
        session.introduce({"models": [], "cache_prefix": "", "namespace": "k", "facts": {}})
        for key in (keys := ["k1", "k2", "k3"]):
            assert session.put([key], 4096) == [True]
            for _ in range(3):
                session.exists(keys)
    pools.wait_until(lambda: "k3" in (tmp_path / "asked").read_text())
    assert (tmp_path / "asked").read_text().split()[1:] == keys  # After the probe at its start.


def test_transfers_overlap_and_are_answered_in_order(pool_dir):
    """The first get goes on only once the second has ended."""
    patch = """
        import os, threading
        from vllm_kvpool.pool.server import mooncake_client as m
        os.sched_getaffinity = lambda _: range(8)
        from vllm_kvpool.pool.server.crew import Crew
        Crew.is_quick = True
        get, overtaken = m.MooncakeClient.get, threading.Event()
        def get_in_reverse(client, keys, *arguments):
            if keys == ["a"]:
                overtaken.wait()
            results = get(client, keys, *arguments)
            overtaken.set()
            return results
        m.MooncakeClient.get = get_in_reverse
    """
    pools.serve(patch=patch)
    with pools.connect(staging_bytes=1 << 20) as session:
        assert session.put(["a"], 4096) == [True]
        session.start("get", ["a"], 4096, [0])
        session.start("get", ["missing"], 4096, [1])
        assert session.exists(["a", "b"]) == [True, False]
        assert (session.finish(), session.finish()) == ([True], [False])
