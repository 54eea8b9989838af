"""Who can reach a pool: tried from a second network namespace, and as another user."""

import ctypes
import errno
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import pools
from tests.support.hosts import HERE, SecondHost, call_on_a_new_host
from tests.support.pools import NO_NAMESPACES
from vllm_kvpool.errors import PoolError

ONE_WRITER_FOR_TWO_PARTS = """
    import os
    from vllm_kvpool.pool.server import store
    os.sched_getaffinity, store._MIN_PART_BYTES = lambda _: range(8), 1
    store.Store._in_turn = lambda _, clients: clients[:1]
"""
NO_SECCOMP = """
    from vllm_kvpool.pool.server import fence
    fence._FLAG_NEW_LISTENER = 1 << 30  # The kernel refuses it, as an old one would the real flag.
"""
KNOCK = """if True:
    import json, socket, sys
    print(json.dumps([port for port in json.load(sys.stdin)
                      if socket.socket().connect_ex((sys.argv[1], port)) == 0]))
"""
KNOCK_AS_A_STRANGER = """if True:
    import encodings.idna, json, os, socket, sys
    from concurrent.futures import ThreadPoolExecutor
    if os.geteuid() == 0:
        os.setuid(65534)

    def answers(address):
        try:
            return bool(socket.create_connection(address, timeout=0.5))
        except OSError:
            return False

    addresses = [(host, int(port)) for port in sys.argv[1:] for host in ("127.0.0.1", "::1")]
    results = ThreadPoolExecutor(len(addresses)).map(answers, addresses)
    print(json.dumps([port for (_, port), answered in zip(addresses, results) if answered]))
"""


def ports_that_answer_a_stranger(ports):
    """A process outside the pool, which is another user's if the tests run as root."""
    command = [sys.executable, "-c", KNOCK_AS_A_STRANGER, *map(str, ports)]
    return set(json.loads(subprocess.check_output(command)))


def round_trip():
    """Of more than one part holds, so that the rest goes through Mooncake's ports."""
    keys, size = [os.urandom(8).hex() for _ in range(20)], 1 << 20
    data = os.urandom(len(keys) * size)
    with pools.connect(staging_bytes=len(data) + size) as session:
        ctypes.memmove(session.staging_address, data, len(data))
        assert all(session.put(keys, size))
        assert {offset >> 24 for offset in session.locate(keys, size)} == {0, 1}
        ctypes.memset(session.staging_address, 0, len(data))
        assert session.get([*keys, "missing"], size) == [True] * len(keys) + [False]
        assert ctypes.string_at(session.staging_address, len(data)) == data


def has_both_parts():
    """Each part is mounted again in its own time."""
    keys, size = [os.urandom(8).hex() for _ in range(2)], 10 << 20
    with suppress(PoolError), pools.connect(staging_bytes=2 * size) as session:
        session.put(keys, size)
        offsets = session.locate(keys, size)
        session.get(["missing"], size)  # A connection to the last master may fail once.
        session.remove(keys)
        return {offset >> 24 for offset in offsets} == {0, 1}
    return False


def knock_on_every_port(arguments, patch):
    """Starts a pool, and returns its ports and those that answer a second host."""
    there = SecondHost().prefix
    pools.serve(*arguments, f"--ssd={os.environ['KVPOOL_DIR']}-ssd", patch=patch)
    with pools.connect(arguments[0].split("=")[1] if arguments else None, 1 << 20) as session:
        assert all(session.put(["a"], 4096)) and all(session.get(["a"], 4096))
        tables = [Path(f"/proc/{session.greeting.pid}/net/{name}") for name in ("tcp", "tcp6")]
        rows = [row.split() for each in tables if each.exists() for row in each.open()]
        ports = [int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"]
        command = [*there, sys.executable, "-c", KNOCK, HERE]
        answered = subprocess.check_output(command, input=json.dumps(ports), text=True)
    return ports, json.loads(answered)


@pytest.mark.parametrize(
    ("arguments", "patch", "is_open"),
    [([], "", False), ([], NO_NAMESPACES, False), ([f"--listen={HERE}:50051"], "", True)],
    ids=["default", "default-where-namespaces-are-forbidden", "control-cluster"],
)
def test_only_a_cluster_answers_another_host(arguments, patch, is_open):
    ports, answered = call_on_a_new_host(knock_on_every_port, arguments, patch)
    assert len(ports) >= 7 and bool(answered) == is_open


def test_the_ssds_port_answers_no_stranger(pool_dir, tmp_path):
    pools.serve(f"--ssd={tmp_path}", patch=NO_NAMESPACES)
    ports = pools.listening_ports(*pools.servers(pool_dir))
    assert len(ports) >= 7 and not ports_that_answer_a_stranger(ports)


def test_without_a_namespace_no_port_answers_a_stranger(pool_dir):
    pools.serve(patch=NO_NAMESPACES + ONE_WRITER_FOR_TWO_PARTS, pool_size="32MiB")
    (server,) = pools.servers(pool_dir)
    for _ in ("the first master", "its successor"):
        pools.wait_until(has_both_parts)
        round_trip()
        ports = pools.listening_ports(server)
        assert len(ports) >= 6 and not ports_that_answer_a_stranger(ports)
        (master := pools.master_of(server)).kill()
        pools.wait_until(lambda master=master: pools.is_gone(master))


def test_control_every_port_of_a_loopback_cluster_answers_a_stranger(pool_dir):
    pools.serve_cluster(pool_dir)
    ports = pools.listening_ports(*pools.servers(pool_dir))
    assert len(ports) >= 6 and ports_that_answer_a_stranger(ports) == ports


@pytest.mark.parametrize("is_fenced", [True, False], ids=["fenced", "control"])
def test_a_fenced_process_does_not_talk_to_a_stranger_who_poses_as_its_master(is_fenced):
    script = f"""if True:
        import socket, sys
        from vllm_kvpool.pool.server.fence import Fence
        {is_fenced} and Fence()
        socket.setdefaulttimeout(0.5)
        print(socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1]))))
    """
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        command = [sys.executable, "-c", script, str(impostor.getsockname()[1])]
        assert int(subprocess.check_output(command)) == (errno.EAGAIN if is_fenced else 0)


@pytest.mark.parametrize("victim", ["server", "helper"])
def test_a_server_and_its_socket_helper_end_together(pool_dir, victim):
    pools.serve(patch=NO_NAMESPACES)
    (server,) = pools.servers(pool_dir)
    master = pools.master_of(server)
    (helper,) = set(server.children()) - {master}
    (server if victim == "server" else helper).kill()
    pools.wait_until(lambda: all(map(pools.is_gone, (server, helper, master))), seconds=5)


def test_a_pool_that_cannot_be_private_does_not_start(pool_dir):
    call = pools.serve_call(patch=NO_NAMESPACES + NO_SECCOMP)
    result = subprocess.run(**call, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2 and "kvpool serve --listen 127.0.0.1:" in result.stderr
    assert not pools.servers(pool_dir)


def test_another_user_can_neither_read_the_segment_nor_plant_a_pool(monkeypatch, request):
    # Not under pytest's own folder, which others cannot enter anyway.
    parent = Path(tempfile.mkdtemp())
    parent.chmod(0o1777)
    request.addfinalizer(lambda: (pools.stop_all(parent), shutil.rmtree(parent)))
    monkeypatch.setenv("KVPOOL_DIR", str(directory := parent / "pool"))
    pools.serve()
    (server,) = pools.servers(directory)
    for path in (directory, *directory.iterdir()):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path
    if os.geteuid() == 0:  # Only root can be another user.
        files = Path(f"/proc/{server.pid}/fd").iterdir()
        segment = next(file for file in files if "kvpool-segment" in os.readlink(file))
        attempts = {
            ("touch", parent / "control"): True,
            ("head", "-c1", segment): False,
            ("stat", directory / "local.sock"): False,
            ("touch", directory / "planted"): False,
            ("mv", directory, parent / "moved"): False,
        }
        for command, succeeds in attempts.items():
            assert (subprocess.call(command, user=65534, group=65534) == 0) == succeeds, command
