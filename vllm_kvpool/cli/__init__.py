"""The `kvpool` command. Each subcommand is a module, whose docstring is its help.

They import what is heavy late: the command must start at once, and `serve` must enter its
namespace before any thread runs.
"""

import argparse
import logging
import os
import resource
import signal
import sys
from typing import NoReturn

from vllm_kvpool.cli import clear, doctor, proxy, serve, status
from vllm_kvpool.cli.checks import installed_version
from vllm_kvpool.errors import PoolError, SetupError
from vllm_kvpool.pool.launch import EXIT_BAD_SETUP

_COMMANDS = {"serve": serve, "status": status, "clear": clear, "doctor": doctor, "proxy": proxy}
_EPILOG = """\
environment:
  KVPOOL_DIR  which local pool to use (default: /tmp/kvpool-<uid>)

exit codes:
  0    done
  1    the pool does not answer, a check failed, or `clear` was called off
  2    a bad option or installation
  130  interrupted
"""


def _parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="kvpool",
        description="Run and look after a KV cache pool for vLLM.",
        epilog=_EPILOG,
        formatter_class=layout,
    )
    version = installed_version("vllm-kvpool") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"kvpool {version}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=(module.__doc__ or "").partition("\n")[0],
            description=module.__doc__,
            epilog=None if module is proxy else _EPILOG,
            formatter_class=layout,
            argument_default=argparse.SUPPRESS,
        )
        command.set_defaults(run=module.run)
        module.add_options(command)
    return parser


def _exit(code: int, message: object = None) -> NoReturn:
    """Without Mooncake's destructors, which would spend seconds on a master that is gone."""
    if message is not None:
        print(f"kvpool: {message}", file=sys.stderr, flush=True)
    os._exit(code)


def main() -> None:
    options = vars(_parser().parse_args())
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # A proxied stream takes two, and Mooncake keeps some for each host that has left.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        options.pop("run")(options)
    except SetupError as error:
        _exit(EXIT_BAD_SETUP, error)
    except PoolError as error:
        _exit(1, error)
    except KeyboardInterrupt:
        _exit(128 + signal.SIGINT)
    except BrokenPipeError:
        _exit(128 + signal.SIGPIPE)
