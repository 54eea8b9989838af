"""The `kvpool` command."""

import argparse
import logging
import os
import resource
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from vllm_kvpool.config import ServerSettings
from vllm_kvpool.errors import PoolError, SetupError
from vllm_kvpool.pool.launch import EXIT_BAD_SETUP
from vllm_kvpool.pool.server import serve


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvpool", description="Run a KV cache pool for vLLM.")
    commands = parser.add_subparsers(required=True)
    serve_command = commands.add_parser(
        "serve",
        help="hold this host's pool memory, for engines to come and go",
        description="Hold this host's pool memory, for engines to come and go. With no address, "
        "the pool is private to this user and host. KVPOOL_DIR selects among local pools.",
        argument_default=argparse.SUPPRESS,
    )
    _add_serve_options(serve_command)
    proxy_command = commands.add_parser(
        "proxy",
        help="serve the OpenAI API from prefill and decode servers",
        description="Serve the OpenAI API. Each prompt goes to a prefill server, and its answer "
        "comes from a decode server.",
        argument_default=argparse.SUPPRESS,
    )
    _add_proxy_options(proxy_command)
    return parser


def _add_serve_options(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=_serve)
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
    cluster = command.add_argument_group("cluster (Mooncake has no authentication)")
    master = cluster.add_mutually_exclusive_group()
    master.add_argument("--listen", metavar="HOST:PORT", help="run a master that others can join")
    master.add_argument("--master-server-address", metavar="HOST:PORT", help="join this master")
    cluster.add_argument("--protocol", help="tcp (default) or rdma")
    cluster.add_argument("--device-name", help="RDMA devices, such as mlx5_0,mlx5_1")
    cluster.add_argument("--metadata-server", help="the cluster's, if not P2PHANDSHAKE")


def _add_proxy_options(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=_proxy)
    urls: dict[str, Any] = {"metavar": "URL", "nargs": "+", "action": "extend"}
    command.add_argument("--prefill", **urls, help="servers that compute prompts")
    command.add_argument("--decode", **urls, required=True, help="servers that generate answers")
    command.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    command.add_argument("--port", help="the port to listen on (default: 8000)")
    command.add_argument(
        "--min-prompt-chars",
        metavar="N",
        help="shorter prompts go to decode alone; a token id counts as 4 (default: 2048)",
    )
    command.add_argument(
        "--max-body-size", metavar="SIZE", help="refuse larger requests (default: 64MiB)"
    )
    command.add_argument(
        "--health-timeout",
        metavar="SECONDS",
        help="give up on a server that answers nothing for this long (default: 10)",
    )
    command.add_argument(
        "--drain-timeout",
        metavar="SECONDS",
        help="how long open requests may go on after SIGTERM (default: 25)",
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


def _serve(options: dict[str, Any]) -> NoReturn:
    on_ready = _detach() if options.pop("detach", False) else lambda: None
    serve(ServerSettings.parse(options), on_ready)


def _proxy(options: dict[str, Any]) -> None:
    # Imported late: `serve` needs none of it, and must enter its namespace before any thread runs.
    from vllm_kvpool.proxy.app import run
    from vllm_kvpool.proxy.settings import ProxySettings

    run(ProxySettings.parse(options))


def main() -> None:
    options = vars(_parser().parse_args())
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # A proxied stream takes two, and Mooncake keeps some for each host that has left.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        options.pop("run")(options)
    except (SetupError, PoolError) as error:
        print(f"kvpool: {error}", file=sys.stderr)
        os._exit(EXIT_BAD_SETUP if isinstance(error, SetupError) else 1)  # As `serve` does.
