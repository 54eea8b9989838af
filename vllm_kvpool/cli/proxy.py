"""Serve the OpenAI API from prefill and decode servers.

Each prompt goes to a prefill server, and its answer comes from a decode server.
"""

import argparse
from typing import Any


def add_options(command: argparse.ArgumentParser) -> None:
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


def run(options: dict[str, Any]) -> None:
    from vllm_kvpool.proxy import app
    from vllm_kvpool.proxy.settings import ProxySettings

    app.run(ProxySettings.parse(options))
