"""How a command reaches a pool."""

import argparse
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from vllm_kvpool.config import ConnectorSettings, PoolSettings, Size
from vllm_kvpool.errors import ServerGoneError
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.launch import start_server

_CALL_SECONDS = 120
_ORPHAN_SECONDS = 10


def add_cluster_options(command: argparse.ArgumentParser) -> argparse._MutuallyExclusiveGroup:
    """Returns the group of options that name the master."""
    cluster = command.add_argument_group("cluster")
    master = cluster.add_mutually_exclusive_group()
    master.add_argument(
        "--master-server-address", metavar="HOST:PORT", help="use the cluster of this master"
    )
    cluster.add_argument("--protocol", help="tcp (default) or rdma")
    cluster.add_argument("--device-name", help="RDMA devices, such as mlx5_0,mlx5_1")
    cluster.add_argument("--metadata-server", help="the cluster's, if not P2PHANDSHAKE")
    return master


def read_settings(flags: dict[str, Any]) -> PoolSettings:
    """Without a master's address, the pool is the one that an engine started here would use."""
    if "master_server_address" in flags:
        return PoolSettings.parse(flags)
    engines, _ = ConnectorSettings.read({})
    cluster = {"master_server_address", "protocol", "device_name", "metadata_server"}
    return PoolSettings.parse(engines.model_dump(include=cluster) | flags)


@contextmanager
def connect(files: ServerFiles, staging_bytes: int = 0) -> Iterator[Session]:
    with closing(Session(files, staging_bytes)) as session:
        session.deadline = time.monotonic() + _CALL_SECONDS
        yield session


@contextmanager
def temporary_server(settings: PoolSettings, size: int) -> Iterator[ServerFiles]:
    """In a directory of its own, so that no engine joins it."""
    with tempfile.TemporaryDirectory(prefix="kvpool-") as directory:
        files = ServerFiles(settings.master_server_address, Path(directory))
        start_server(settings.model_copy(update={"pool_size": Size(size)}), files, _ORPHAN_SECONDS)
        with closing(Session(files)) as keeping_it_alive:
            try:
                yield files
            finally:
                with suppress(ProcessLookupError):
                    os.kill(keeping_it_alive.greeting.pid, signal.SIGKILL)


@contextmanager
def find_pool(settings: PoolSettings) -> Iterator[ServerFiles]:
    """This host's server. A host without one joins a cluster for the moment, giving no memory."""
    files = ServerFiles(settings.master_server_address)
    with ExitStack() as stack:
        try:
            with connect(files) as session:
                session.status()
        except ServerGoneError:
            if not settings.in_cluster():
                raise ServerGoneError(_explain_absence(files)) from None
            files = stack.enter_context(temporary_server(settings, 0))
        yield files


def _explain_absence(files: ServerFiles) -> str:
    advice = "start one with `kvpool serve`, or set KVPOOL_DIR or --master-server-address"
    if clusters := sorted(files.directory.glob("cluster-*.sock")):
        _, host, port = clusters[0].stem.split("-")
        advice = (
            f"for the cluster that this host has joined, add --master-server-address {host}:{port}"
        )
    return f"no local pool runs in {files.directory}; {advice}"
