"""Starting, damaging and stopping real pool servers."""

import ctypes
import os
import socket
import struct
import subprocess
import sys
import textwrap
import time
from contextlib import closing, contextmanager, suppress

import psutil

from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.memory import Mapping
from vllm_kvpool.pool.network import free_ports

KVPOOL = [sys.executable, "-m", "vllm_kvpool"]
POOL_SIZE = "128MiB"
NO_NAMESPACES = """
    from vllm_kvpool.pool import network
    network.enter_private_network = lambda: False
"""


def run_kvpool(*arguments, stdin=subprocess.DEVNULL, **environment):
    options = {"env": os.environ | environment, "capture_output": True, "text": True}
    return subprocess.run([*KVPOOL, *arguments], stdin=stdin, timeout=120, **options)


def serve_call(*arguments, directory=None, pool_size=POOL_SIZE, patch="", prefix=()):
    """`patch` is code that injects a fault into the server."""
    script = f"{textwrap.dedent(patch)}\nfrom vllm_kvpool.cli import main; main()"
    command = [sys.executable, "-c", script] if patch else KVPOOL
    return {
        "args": [*prefix, *command, "serve", "--detach", f"--pool-size={pool_size}", *arguments],
        "env": os.environ | ({"KVPOOL_DIR": str(directory)} if directory else {}),
    }


def serve(*arguments, **options):
    """Run `kvpool serve` until it is ready."""
    subprocess.run(**serve_call(*arguments, **options), stdout=2, check=True, timeout=60)


def serve_cluster(directory, *arguments, **options):
    """Run a master and its memory as if on another host, and return its address."""
    address = f"127.0.0.1:{free_ports(1)[0]}"
    serve(f"--listen={address}", *arguments, directory=directory, **options)
    return address


@contextmanager
def connect(master=None, staging_bytes=0):
    with closing(Session(ServerFiles(master), staging_bytes)) as session:
        session.segment = Mapping(session.segment_file)
        with closing(session.segment):
            yield session


def servers(directory):
    """The processes behind the sockets under a test's own directory."""
    found = []
    for path in directory.rglob("*.sock"):
        folder = os.open(path.parent, os.O_PATH)
        with socket.socket(socket.AF_UNIX) as connection, suppress(OSError, psutil.Error):
            connection.connect(f"/proc/self/fd/{folder}/{path.name}")
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            found.append(psutil.Process(struct.unpack("3i", credentials)[0]))
        os.close(folder)
    return found


def master_of(server):
    return next(each for each in server.children() if "--rpc_port" in " ".join(each.cmdline()))


def listening_ports(server):
    """Its own and its master's."""
    sockets = [each for owner in (server, *server.children()) for each in owner.net_connections()]
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stop_all(directory):
    for server in servers(directory):
        server.kill()
        wait_until(lambda server=server: is_gone(server))


def wait_until(condition, seconds=30, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def overwrite(key, object_bytes, data, at=0):
    """Change a stored object behind Mooncake's back."""
    with connect() as session:
        (offset,) = session.locate([key], object_bytes)
        assert offset >= 0
        ctypes.memmove(session.segment.address + offset + at, data, len(data))


def flip(session, key, object_bytes, at):
    (offset,) = session.locate([key], object_bytes)
    if offset >= 0:
        ctypes.c_uint8.from_address(session.segment.address + offset + at).value ^= 1


def fill_with_nans():
    with connect() as session:
        ctypes.memset(session.segment.address, 0xFF, session.segment.size)


def refuse_puts(monkeypatch):
    """As a full pool would, for sessions that do not get."""
    sizes = []
    monkeypatch.setattr(Session, "start", lambda _, __, keys, *rest: sizes.append(len(keys)))
    monkeypatch.setattr(Session, "finish", lambda _: [False] * sizes.pop(0))
