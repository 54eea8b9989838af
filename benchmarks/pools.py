"""The pools that the contenders read, each held by a process that is not an engine."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from vllm_kvpool.config import PoolSettings
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.launch import join_or_start
from vllm_kvpool.pool.network import free_ports

PEER_TUNING = {
    "VLLM_KV_CACHE_LAYOUT": "BLNHC",
    "VLLM_MOONCAKE_LOAD_RECV_THREADS": "4",
    "MC_TCP_SLICE_SIZE": "4194304",
    "MC_NUM_TCP_IO_THREADS": "7",
}
# Mooncake reads from several owners in parallel, and from one at about a quarter of that rate.
OWNERS = min(4, max(1, len(os.sched_getaffinity(0)) // 4))
_OWNER = """
import sys, time
from vllm_kvpool.pool.server.mooncake_wheel import import_store
store = import_store().MooncakeDistributedStore()
assert store.setup("127.0.0.1", "P2PHANDSHAKE", int(sys.argv[2]), 0, "tcp", "", sys.argv[1]) == 0
print("mounted", flush=True)
time.sleep(86400)
"""


@contextmanager
def running(
    command: list[str], log: Path, environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=os.environ | environment, process_group=0
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # A server has children.
        process.wait()


@contextmanager
def our_pool(folder: Path, size: int | None = None, **options: Any) -> Iterator[None]:
    """A pool, of the default size unless one is given, started as an engine would start it."""
    os.environ["KVPOOL_DIR"] = str(folder)
    os.environ.pop("MOONCAKE_CONFIG_PATH", None)  # Or our engines would join that cluster.
    settings = PoolSettings(pool_size=size, **options)
    files, session = ServerFiles(settings.master_server_address), join_or_start(settings)
    try:
        yield
    finally:
        session.close()
        os.kill(session.greeting.pid, 15)
        while files.socket.exists():
            time.sleep(0.05)


@contextmanager
def peer_pool(folder: Path, size: int, environment: dict[str, str]) -> Iterator[dict[str, str]]:
    """A master and memory for MooncakeStoreConnector. Yields the engine's environment."""
    folder.mkdir()
    port, admin_port = free_ports(2)
    address = f"127.0.0.1:{port}"
    master = [sys.executable, "-m", "mooncake.cli", "--rpc_address=127.0.0.1"]
    master += [f"--rpc_port={port}", "--metrics_host=127.0.0.1", f"--metrics_port={admin_port}"]
    settings = {
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": address,
        "protocol": "tcp",
        "mode": "standalone-store",
        "global_segment_size": 0,
    }
    (folder / "mooncake.json").write_text(json.dumps(settings))
    owner = [sys.executable, "-c", _OWNER, address, str(size // OWNERS)]
    with ExitStack() as stack:
        stack.enter_context(running(master, folder / "master.log", {}))
        for log in (folder / f"owner-{index}.log" for index in range(OWNERS)):
            process = stack.enter_context(running(owner, log, environment))
            while "mounted\n" not in log.read_text(errors="replace"):
                assert process.poll() is None, log.read_text(errors="replace")
                time.sleep(0.05)
        yield environment | {"MOONCAKE_CONFIG_PATH": str(folder / "mooncake.json")}


def master_of(peer_environment: dict[str, str]) -> str:
    settings = json.loads(Path(peer_environment["MOONCAKE_CONFIG_PATH"]).read_text())
    return str(settings["master_server_address"])


def peer_tuning(has_gpu: bool) -> dict[str, str]:
    """The CPU's attention has one layout."""
    return {k: v for k, v in PEER_TUNING.items() if has_gpu or k != "VLLM_KV_CACHE_LAYOUT"}
