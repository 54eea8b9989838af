"""Remove chunks from a pool's memory and SSDs.

With --model and --cache-prefix, a chunk must match both. With neither, all chunks go, after
confirmation. Engines keep running, and save again what they compute.
"""

import argparse
import os
import sys
from typing import Any

from vllm_kvpool.cli.finding import add_cluster_options, connect, find_pool, read_settings
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.errors import PoolError, SetupError
from vllm_kvpool.keys.token_database import KEY_ROOT, key_prefix


def add_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--model", metavar="NAME", help="a model's path, name or served name")
    command.add_argument("--cache-prefix", metavar="TEXT", help="the engines' whole cache_prefix")
    command.add_argument("-y", "--yes", action="store_true", help="do not ask for confirmation")
    add_cluster_options(command)


def run(options: dict[str, Any]) -> None:
    model, cache_prefix = options.pop("model", None), options.pop("cache_prefix", None)
    is_confirmed = options.pop("yes", False)
    if cache_prefix is not None:  # With the file's tenant, as an engine has it.
        cache_prefix = ConnectorSettings.read({"cache_prefix": cache_prefix})[0].cache_prefix
    with find_pool(settings := read_settings(options)) as files:
        if model is None and cache_prefix is None and not is_confirmed:
            _confirm(settings.master_server_address or str(files.directory))
        prefixes = [KEY_ROOT if cache_prefix is None else key_prefix(cache_prefix)]
        with connect(files) as session:
            if model is not None:
                namespaces = _namespaces_of(model, session.status()["models"])
                prefixes = [each for each in namespaces if each.startswith(prefixes[0])]
            count = session.clear(prefixes)
    print(f"Removed {count:,} {'chunk' if count == 1 else 'chunks'}.")


def _confirm(pool: str) -> None:
    if not sys.stdin.isatty():
        raise SetupError("add --yes to clear everything, or give --model or --cache-prefix")
    print(f"Remove all chunks of all models from the pool at {pool}? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise PoolError("nothing was removed")


def _namespaces_of(model: str, models: dict[str, list[str]]) -> list[str]:
    def is_meant(name: str) -> bool:
        return name == model or (bool(model) and os.path.realpath(name) == os.path.realpath(model))

    if found := [namespace for namespace, names in models.items() if any(map(is_meant, names))]:
        return found
    known = sorted({repr(name) for names in models.values() for name in names})
    raise PoolError(f"the pool knows no model {model!r}; it knows {', '.join(known) or 'none'}")
