"""Joining this host's pool server, and starting one when there is none."""

import os
import subprocess
import sys
from contextlib import suppress

from filelock import FileLock

from vllm_kvpool.config import MIN_POOL_BYTES, PoolSettings
from vllm_kvpool.errors import PoolError, ServerGoneError, SetupError
from vllm_kvpool.log import logger
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.directory import ServerFiles, resolve_address
from vllm_kvpool.pool.network import own_address_toward

EXIT_BAD_SETUP = 2
IDLE_SECONDS = 600
_START_SECONDS = 60
# A put is one memcpy, which is up to a third quicker past the CPU's cache. Only read at a start.
_STREAMING_COPIES = {"GLIBC_TUNABLES": "glibc.cpu.x86_non_temporal_threshold=0x100000"}


def join_or_start(settings: PoolSettings) -> Session:
    files = ServerFiles(settings.master_server_address)
    with suppress(ServerGoneError):
        return Session(files)
    if settings.master_server_address is not None:
        # Much cheaper than a server that starts only to find the master gone.
        own_address_toward(resolve_address(settings.master_server_address))
    try:
        # Of engines that start together, one starts the server and the rest find it.
        with FileLock(files.starting_lock, timeout=_START_SECONDS):
            with suppress(ServerGoneError):
                return Session(files)
            start_server(settings, files, IDLE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PoolError(f"cannot start a pool server: {error}") from error
    session = Session(files)
    logger.info("KV pool: started a server (pid %d, log %s).", session.greeting.pid, files.log)
    return session


def meet_pool(settings: PoolSettings) -> None:
    """For start-up: a broken installation stops it, but a pool that is down does not."""
    try:
        session = join_or_start(settings)
    except PoolError as error:
        logger.warning("KV pool: serving without the pool until it answers (%s).", error)
        return
    session.close()
    size = session.greeting.pool_bytes
    logger.info("KV pool: this host holds %.2f GiB (pid %d).", size / 2**30, session.greeting.pid)
    unused = {
        "pool size": settings.pool_size and abs(settings.pool_size - size) > MIN_POOL_BYTES,
        "ssd": settings.ssd and str(settings.ssd) != session.greeting.ssd,
    }
    for name in filter(unused.get, unused):
        logger.warning(
            "KV pool: this engine's %s is not used, since the server was already running. To "
            "change that, stop its engines, and then pid %d.",
            *(name, session.greeting.pid),
        )


def start_server(settings: PoolSettings, files: ServerFiles, idle_seconds: float) -> None:
    options = settings.model_dump(include=set(PoolSettings.model_fields), exclude_defaults=True)
    command = [sys.executable, "-P", "-m", "vllm_kvpool", "serve", "--detach"]
    command += [f"--idle-timeout={idle_seconds}"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    # Detached, because vLLM kills its whole process tree on the way out.
    with files.log.open("a") as log:
        log.truncate(0)
        status = subprocess.call(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=_STREAMING_COPIES | os.environ | {"KVPOOL_DIR": str(files.directory)},
            timeout=_START_SECONDS,
        )
    if status != 0:
        output = files.log.read_text(errors="replace")
        reason = output.rpartition("kvpool: ")[2].strip()[-500:]
        kind = SetupError if status == EXIT_BAD_SETUP else PoolError
        raise kind(f"cannot start a pool server: {reason}")
