"""`kvpool serve`: holds this host's segment, and makes Mooncake's calls for the engines.

Mooncake's client installs signal handlers, is not fork-safe, and can block for a minute or write
late. In a process of its own, none of that reaches an engine.
"""

import ipaddress
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from filelock import FileLock, Timeout

from vllm_kvpool.config import ServerSettings, Size
from vllm_kvpool.errors import PoolError
from vllm_kvpool.log import logger
from vllm_kvpool.pool import network
from vllm_kvpool.pool.directory import ServerFiles, resolve_address
from vllm_kvpool.pool.memory import available_bytes, choose_pool_bytes
from vllm_kvpool.pool.server.engines import Engines
from vllm_kvpool.pool.server.fence import Fence
from vllm_kvpool.pool.server.master import Master
from vllm_kvpool.pool.server.mooncake_client import expect_hosts_to_restart, import_mooncake
from vllm_kvpool.pool.server.peers import Peers
from vllm_kvpool.pool.server.prefetch import choose_ring_bytes
from vllm_kvpool.pool.server.ssd import Ssd
from vllm_kvpool.pool.server.store import FencedStore, Store

_TICK_SECONDS = 0.2
_HANDOVER_SECONDS = 3
_STOP_SECONDS = 12
_MAX_LOG_BYTES = 8 << 20


def serve(settings: ServerSettings, on_ready: Callable[[], object]) -> NoReturn:
    """Run until a signal or the idle time-out, and end the process."""
    os.umask(0o077)
    files = ServerFiles(cluster := settings.listen or settings.master_server_address)
    ssd = None
    if settings.ssd is not None:
        ssd = Ssd(settings.ssd, settings.ssd_size, cluster)
    os.chdir("/")
    with ExitStack() as stack:
        stack.callback(_take_over(files).release)
        _send_native_output_to(files.log)
        fence = None if settings.in_cluster() or network.enter_private_network() else Fence()
        store, master = _join_mooncake(settings, fence is not None, ssd, stack)
        if ssd is not None and ssd.folders:
            logger.info("Keeping up to %s in %s.", Size(ssd.size).human_readable(), ssd.root)
        peers = Peers(str(files.socket), store, master, ssd, settings.in_cluster())
        stack.callback(peers.close)
        on_demand = settings.idle_timeout is not None
        engines = Engines(store, peers, on_demand, str(settings.ssd) if ssd else None)
        stack.callback(engines.close)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        files.socket.unlink(missing_ok=True)
        with files.socket_address() as address:
            listener.bind(address)
        stack.callback(files.socket.unlink, missing_ok=True)
        listener.listen()
        listener.settimeout(_TICK_SECONDS)

        signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: signals.append(received))
        gibibytes = store.segment.size / 2**30 if store.segment else 0
        logger.info("Serving %.2f GiB at %s (pid %d).", gibibytes, files.socket, os.getpid())
        # A client's closing waits for its call to any silent host.
        stack.callback(signal.alarm, _STOP_SECONDS)
        on_ready()
        while not signals and engines.idle_seconds() < (settings.idle_timeout or float("inf")):
            try:
                engines.admit(listener.accept()[0])
            except TimeoutError:
                pass
            except OSError as error:  # Out of descriptors, say. The pool is worth keeping.
                logger.warning("Cannot take an engine's connection: %s", error)
                time.sleep(_TICK_SECONDS)
            if fence is not None:
                fence.check()
            if master is not None:
                master.restart_if_dead()
            _trim(files.log)
        logger.info("Stopping.")
    # Mooncake's destructors would spend seconds calling a master that is gone.
    os._exit(0)


def _take_over(files: ServerFiles) -> FileLock:
    """Wait for a server that is on its way out, which first of all removes its socket."""
    lock = FileLock(files.running_lock)
    for _ in range(_STOP_SECONDS // _HANDOVER_SECONDS + 1):
        with suppress(Timeout):
            lock.acquire(_HANDOVER_SECONDS)
            return lock
        if files.socket.exists():
            break
    raise PoolError(
        f"a pool server is already running at {files.socket}. To replace it, stop its engines, and "
        "then the process that `kvpool status` lists under Hosts"
    )


def _send_native_output_to(log: Path) -> None:
    """Mooncake logs a line for each missing key, refused put and host that has left."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    for handler in logging.root.handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr)
    with log.open("a") as file:
        os.dup2(file.fileno(), 2)


def _trim(log: Path) -> None:
    with suppress(OSError):
        if log.stat().st_size > _MAX_LOG_BYTES:
            os.truncate(log, 0)


def _join_mooncake(
    settings: ServerSettings, is_fenced: bool, ssd: Ssd | None, stack: ExitStack
) -> tuple[Store, Master | None]:
    size = choose_pool_bytes(settings.pool_size, available := available_bytes())
    ring_size = choose_ring_bytes(size, available) if settings.in_cluster() or ssd else 0
    if settings.in_cluster() and settings.protocol == "tcp":
        expect_hosts_to_restart()
    import_mooncake()
    master = None
    if settings.master_server_address is None:
        master = Master(resolve_address(settings.listen) if settings.listen else None, is_fenced)
        stack.callback(master.close)
        address = master.address
    else:
        address = resolve_address(settings.master_server_address)
    store_type = FencedStore if is_fenced else Store
    store = store_type(settings, network.own_address_toward(address), address, size, ring_size, ssd)
    if master is None:
        stack.callback(store.close)
    if settings.in_cluster() and ipaddress.ip_address(address[0]).is_loopback:
        network.confine_listeners_to_loopback()
        logger.info("Mooncake listens on loopback, where other users of this host can reach it.")
    return store, master
