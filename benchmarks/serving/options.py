"""The command line."""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.serving.contenders import TITLES
from benchmarks.serving.table import WORKLOAD_TITLES


def positive(text: str) -> int:
    if int(text) <= 0:
        raise ValueError(text)
    return int(text)


def working_set(text: str) -> int:
    if int(text) < 3:
        raise argparse.ArgumentTypeError("at least 3, or the CPU's pool would be too small")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.serving",
        description="Time two `vllm serve` engines for each connector, under the same traffic.",
    )
    add = parser.add_argument
    number = partial(add, type=positive, metavar="N")
    default = " (default: %(default)s)"
    add("--output", type=Path, default="benchmark-results", help="a folder" + default)
    add("--contenders", nargs="+", choices=TITLES, help="by default, all that can run here")
    add("--workloads", nargs="+", choices=WORKLOAD_TITLES, help="by default, all that can run")
    number("--clients", nargs="+", default=[4, 8, 16], help="for conversations" + default)
    number("--unique-clients", nargs="+", default=[1, 8], help="for unique traffic" + default)
    number("--rounds", default=4, help="of traffic that never repeats" + default)
    add(
        "--working-set",
        type=working_set,
        metavar="N",
        default=32,
        help="in GiB at full size" + default,
    )
    add("--sticky", action="store_true", help="keep each conversation on one engine")
    add("--trace", type=Path, metavar="PATH", help="a Mooncake-format .jsonl or .jsonl.gz")
    number("--trace-one-in", default=64, help="replay one conversation in N" + default)
    number("--trace-seconds", default=40, help="the length of the replay" + default)
    number("--together", default=1, help="contenders whose engines start at once" + default)
    number("--time-limit", help="seconds for one round (default: 90, or 600 on the CPU)")
    add("--redraw", type=Path, nargs="+", metavar="JSON", help="only report these earlier results")
    return parser
