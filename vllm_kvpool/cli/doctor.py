"""Check this host's installation, and time a put and a get.

It uses the pool that runs, or else a throw-away one, and prints the fix beside each failure.
"""

import argparse
import ctypes
import os
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from vllm_kvpool.cli import checks
from vllm_kvpool.cli.checks import Failure
from vllm_kvpool.cli.finding import (
    add_cluster_options,
    connect,
    find_pool,
    read_settings,
    temporary_server,
)
from vllm_kvpool.config import PoolSettings
from vllm_kvpool.errors import PoolError, ServerGoneError, SetupError
from vllm_kvpool.pool.client import Session

_CHUNK_BYTES = 2 << 20
_CHUNKS = 4
_THROW_AWAY_BYTES = 32 << 20


def add_options(command: argparse.ArgumentParser) -> None:
    add_cluster_options(command)


def _round_trip(settings: PoolSettings) -> str:
    with ExitStack() as stack:
        try:
            files, which = stack.enter_context(find_pool(settings)), "the running pool"
        except ServerGoneError:
            files = stack.enter_context(temporary_server(settings, _THROW_AWAY_BYTES))
            which = "a throw-away pool"
        session = stack.enter_context(connect(files, _CHUNKS * _CHUNK_BYTES))
        _time_transfers(session)  # The first touches pages and opens connections.
        put, get = _time_transfers(session)
        for host in session.status()["hosts"]:
            if (ssd := host["ssd"]) and ssd["problem"]:
                problem = f"SSD {ssd['directory']} on {host['name']}: {ssd['problem']}"
                raise Failure(problem, "mend that, or give `kvpool serve` another --ssd")
    megabytes = _CHUNKS * _CHUNK_BYTES >> 20
    return f"{megabytes} MiB through {which}: put {put * 1e3:.1f} ms, get {get * 1e3:.1f} ms"


def _time_transfers(session: Session) -> tuple[float, float]:
    keys = [f"kvpool-probe/{uuid.uuid4().hex}" for _ in range(_CHUNKS)]
    data = os.urandom(_CHUNKS * _CHUNK_BYTES)
    ctypes.memmove(session.staging_address, data, len(data))
    began = time.perf_counter()
    stored = session.put(keys, _CHUNK_BYTES)
    put_seconds = time.perf_counter() - began
    ctypes.memset(session.staging_address, 0, len(data))
    began = time.perf_counter()
    session.get(keys, _CHUNK_BYTES)
    get_seconds = time.perf_counter() - began
    session.remove(keys)
    if not all(stored):
        raise Failure("the pool has no room", "give it more memory with `kvpool serve --pool-size`")
    if ctypes.string_at(session.staging_address, len(data)) != data:
        raise Failure("the bytes did not come back", "try again; if it recurs, restart the pool")
    return put_seconds, get_seconds


# Each with the fix for an error that brings none.
_CHECKS: list[tuple[str, Callable[[PoolSettings], str], str]] = [
    ("Python", checks.python, ""),
    ("vLLM", checks.vllm, ""),
    ("Mooncake", checks.mooncake_wheel, ""),
    ("Libraries", checks.mooncake_libraries, ""),
    ("KVPOOL_DIR", checks.directory, "set KVPOOL_DIR to a directory that only you can write to"),
    ("Shared memory", checks.shared_memory, ""),
    ("Lock limit", checks.lock_limit, ""),
    ("RDMA", checks.rdma, ""),
    ("Master", checks.master, "run `kvpool serve --listen` at that address, and open its port"),
    (
        "Put and get",
        _round_trip,
        "mend any failure above. A pool that runs has a .log in KVPOOL_DIR; a cluster's hosts "
        "must reach each other on all TCP ports",
    ),
]


def run(options: dict[str, Any]) -> None:
    settings = read_settings(options)
    failures = 0
    for name, check, general_fix in _CHECKS:
        try:
            verdict, text = "ok", check(settings)
        except (Failure, PoolError, SetupError, OSError) as error:
            failure = error if isinstance(error, Failure) else Failure(error, general_fix)
            verdict = "FAIL" if failure.is_fatal else "warn"
            text = f"{failure}\n{'':21}fix: {failure.fix}" if failure.fix else str(failure)
            failures += failure.is_fatal
        print(f"{verdict:6}{name:15}{text}", flush=True)
    if failures:
        raise PoolError(f"{failures} of {len(_CHECKS)} checks failed")
