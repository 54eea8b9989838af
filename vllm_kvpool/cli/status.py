"""Show a pool's capacity, use, hosts and engines.

For an engine that does not share with a neighbour, it shows the fields in which they differ.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator
from typing import Any

from vllm_kvpool.cli.finding import add_cluster_options, connect, find_pool, read_settings
from vllm_kvpool.config import Size
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.directory import ServerFiles

_MAX_FIELDS_SHOWN = 6
_CLEAR_SCREEN = "\x1b[H\x1b[J"

type Record = dict[str, Any]


def interval(text: str) -> float:
    if not 0.1 <= (seconds := float(text)) <= 86400:
        raise argparse.ArgumentTypeError("expected 0.1 to 86400 seconds")
    return seconds


def add_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one line of JSON")
    command.add_argument(
        "--watch",
        metavar="SECONDS",
        nargs="?",
        const=2.0,
        type=interval,
        help="repeat until interrupted (default: every 2 s)",
    )
    add_cluster_options(command)


def run(options: dict[str, Any]) -> None:
    as_json, pause = options.pop("json", False), options.pop("watch", None)
    with find_pool(read_settings(options)) as files:
        while True:
            try:
                status = _read(files)
                text = json.dumps(status) if as_json else "\n".join(_describe(status))
            except PoolError as error:
                if pause is None:
                    raise
                text = json.dumps({"error": str(error)}) if as_json else f"No answer: {error}"
            redraws = pause and not as_json and sys.stdout.isatty()
            print(_CLEAR_SCREEN + text if redraws else text, flush=True)
            if pause is None:
                return
            time.sleep(pause)


def _read(files: ServerFiles) -> Record:
    with connect(files) as session:
        status = session.status()
    for engine in status["engines"]:
        engine["differs_from"] = _nearest_stranger(engine, status["engines"])
    return status


def _nearest_stranger(engine: Record, engines: list[Record]) -> Record | None:
    """Of the engines that it does not share with, the one that it most likely should."""

    def facts(of: Record) -> Record:
        return {"cache_prefix": json.dumps(of["cache_prefix"]), **of["facts"]}

    candidates = []
    for other in engines:
        ours, theirs = facts(engine), facts(other)
        pairs = {name: [ours.get(name), theirs.get(name)] for name in sorted(ours | theirs)}
        if fields := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}:
            rank = set(engine["models"]).isdisjoint(other["models"]), len(fields)
            candidates.append(
                (rank, {"host": other["host"], "pid": other["pid"], "fields": fields})
            )
    return min(candidates, key=lambda each: each[0])[1] if candidates else None


def _size(count: int) -> str:
    return Size(count).human_readable(separator=" ")


def _fullness(usage: Record | None, field: str, capacity: int) -> str:
    if usage is None:
        return _size(capacity)
    return (
        f"{_size(usage[field])} of {_size(capacity)} ({usage[field] / (capacity or math.inf):.0%})"
    )


def _describe(status: Record) -> Iterator[str]:
    usage, hosts = status["usage"], status["hosts"]
    memory = sum(host["capacity_bytes"] for host in hosts)
    disk = sum(host["ssd"]["capacity_bytes"] for host in hosts if host["ssd"])
    yield f"Memory   {_fullness(usage, 'memory_bytes', memory)}"
    yield f"SSD      {_fullness(usage, 'ssd_bytes', disk) if disk else 'none'}"
    if usage is None:
        yield "Use and evictions are known only where `kvpool serve --listen` runs the master."
    else:
        yield f"Chunks   {usage['objects']:,}"
        yield f"Evicted  {usage['evicted_objects']:,} from memory ({_size(usage['evicted_bytes'])})"
    yield "\nHosts"
    for host in hosts:
        line = f"  {host['name']} ({host['address']}) pid {host['pid']}: "
        line += f"{_size(host['capacity_bytes'])} of memory"
        if ssd := host["ssd"]:
            line += f", {_size(ssd['capacity_bytes'])} in {ssd['directory']}"
            line += f"\n    SSD problem: {ssd['problem']}" if ssd["problem"] else ""
        yield line
    yield (
        "\nEngines"
        if status["engines"]
        else "\nNo engine is listed yet. Each appears with its first request."
    )
    for engine in status["engines"]:
        yield from _describe_engine(engine)


def _describe_engine(engine: Record) -> Iterator[str]:
    line = f"  {engine['host']} pid {engine['pid']}{'' if engine['connections'] else ' (gone)'}: "
    line += ", ".join(dict.fromkeys(engine["models"]))
    yield line + (f", cache_prefix {engine['cache_prefix']!r}" if engine["cache_prefix"] else "")
    yield f"    found {engine['keys_found']:,} of {engine['keys_asked']:,} keys"
    if engine["connections"] and (other := engine["differs_from"]):
        yield f"    does not share with {other['host']} pid {other['pid']}:"
        # A digest is often a mere consequence of a field that can be read.
        fields = sorted(other["fields"].items(), key=lambda each: "(digest" in str(each[1]))
        for name, (ours, theirs) in fields[:_MAX_FIELDS_SHOWN]:
            yield f"      {name} is {ours or 'absent'} here and {theirs or 'absent'} there"
        if (more := len(other["fields"]) - _MAX_FIELDS_SHOWN) > 0:
            yield f"      and {more} more fields (see --json)"
