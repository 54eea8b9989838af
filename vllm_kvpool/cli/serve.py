"""Hold this host's pool memory, for engines to come and go.

With no address, the pool is private to this user and host.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any, NoReturn

from vllm_kvpool.cli.finding import add_cluster_options
from vllm_kvpool.config import ServerSettings


def add_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--pool-size",
        metavar="SIZE",
        help="such as 8GiB (default: a quarter of the available memory, at most 16GiB)",
    )
    command.add_argument(
        "--ssd",
        metavar="DIR",
        help="also keep chunks here, where they outlast eviction and restarts",
    )
    command.add_argument(
        "--ssd-size",
        metavar="SIZE",
        help="such as 500GiB (default: half of the free space, at most 256GiB)",
    )
    command.add_argument(
        "--idle-timeout", metavar="SECONDS", help="exit after this long without an engine"
    )
    command.add_argument(
        "--detach", action="store_true", help="go to the background once the pool is ready"
    )
    master = add_cluster_options(command)
    master.add_argument(
        "--listen",
        metavar="HOST:PORT",
        help="run a master that others can join (Mooncake has no authentication)",
    )


def _detach() -> Callable[[], object]:
    """Go on in a child. The parent exits when the returned function is called, or as the child."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        ready = os.read(reader, 1)
        os._exit(0 if ready else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.setsid()
    return lambda: os.write(writer, b"1")


def run(options: dict[str, Any]) -> NoReturn:
    from vllm_kvpool.pool.server.main import serve

    on_ready = _detach() if options.pop("detach", False) else lambda: None
    serve(ServerSettings.parse(options), on_ready)
