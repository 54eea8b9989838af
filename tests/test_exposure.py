"""Who can reach a pool: tried from a second network namespace, and as another user."""

import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import pools
from tests.support.hosts import HERE, SecondHost, call_on_a_new_host

NO_NAMESPACES = """
    from vllm_kvpool.pool import network
    network.enter_private_network = lambda: False
"""
KNOCK = """if True:
    import json, socket, sys
    print(json.dumps([port for port in json.load(sys.stdin)
                      if socket.socket().connect_ex((sys.argv[1], port)) == 0]))
"""


def knock_on_every_port(arguments, patch):
    """Starts a pool, and returns its ports and those that answer a second host."""
    there = SecondHost().prefix
    pools.serve(*arguments, patch=patch)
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
    assert len(ports) >= 6 and bool(answered) == is_open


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
