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

# The test's two hosts, joined by a cable in namespaces that nothing else is in.
HOST, VISITOR = "192.0.2.1", "192.0.2.2"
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
    """Runs as the host: starts a pool, and prints its ports and those that answer the visitor."""
    visitor = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
    namespace = f"/proc/{visitor.pid}/ns/net"
    pools.wait_until(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"))
    there = ["nsenter", f"--net={namespace}"]
    for prefix, command in [
        ([], "link set lo up"),
        ([], f"link add here type veth peer name there netns {visitor.pid}"),
        ([], f"address add {HOST}/24 dev here"),
        ([], "link set here up"),
        (there, f"address add {VISITOR}/24 dev there"),
        (there, "link set there up"),
    ]:
        subprocess.run([*prefix, "ip", *command.split()], check=True)
    pools.serve(*arguments, patch=patch)
    with pools.connect(arguments[0].split("=")[1] if arguments else None, 1 << 20) as session:
        assert all(session.put(["a"], 4096)) and all(session.get(["a"], 4096))
        tables = [Path(f"/proc/{session.greeting.pid}/net/{name}") for name in ("tcp", "tcp6")]
        rows = [row.split() for each in tables if each.exists() for row in each.open()]
        ports = [int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"]
        command = [*there, sys.executable, "-c", KNOCK, HOST]
        answered = subprocess.check_output(command, input=json.dumps(ports), text=True)
    print(json.dumps([ports, json.loads(answered)]))


@pytest.mark.parametrize(
    ("arguments", "patch", "is_open"),
    [([], "", False), ([], NO_NAMESPACES, False), ([f"--listen={HOST}:50051"], "", True)],
    ids=["default", "default-where-namespaces-are-forbidden", "control-cluster"],
)
def test_only_a_cluster_answers_another_host(arguments, patch, is_open):
    script = f"from {__name__} import *; knock_on_every_port({arguments!r}, {patch!r})"
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    output = subprocess.check_output(
        ["unshare", "--net", *as_root, sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"},
    )
    ports, answered = json.loads(output.splitlines()[-1])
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
