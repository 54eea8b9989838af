"""Measure everything in one run, and print the tables of docs/benchmarks.md."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import vllm

from benchmarks import transfer
from benchmarks.first_token import NEW_TOKENS, FirstToken, Row
from benchmarks.geometry import BLOCK_SIZE


def _print_table(title: str, rows: dict[str, Row], lengths: list[int]) -> None:
    print(f"\n| {title} | " + " | ".join(map(str, lengths)) + " |")
    print("|---" * (1 + len(lengths)) + "|")
    for name, row in rows.items():
        print(f"| {name} | " + " | ".join(f"{row[length]:.1f}" for length in lengths) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 8192, 32768])
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA device with 80 GB of memory")
    if any(length <= 0 or length % BLOCK_SIZE for length in arguments.lengths):
        parser.error(f"lengths must be multiples of {BLOCK_SIZE}, so that all hits are alike")
    folder = Path(tempfile.mkdtemp(prefix="kvpool-benchmark-"))
    print(f"Logs are in {folder}", flush=True)

    # In a child, whose device memory is free again when the engines start.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        figures = child.submit(transfer.measure, folder).result()
    print(figures, flush=True)
    first_token = FirstToken(folder, arguments.lengths, arguments.repeats)
    first_token.run_host_memory()
    first_token.run_baselines()

    print(f"\n{torch.cuda.get_device_name()}, vLLM {vllm.__version__}, torch {torch.__version__}")
    _print_table("First token, ms", first_token.milliseconds[0], arguments.lengths)
    title = f"Cached prefix plus {NEW_TOKENS:,} new tokens"
    _print_table(f"{title}, ms", first_token.milliseconds[NEW_TOKENS], arguments.lengths)
    _print_table(f"{title}, ms above a GPU hit", first_token.penalties(), arguments.lengths)
    _print_table("Load in the engine, GB/s", first_token.load_rates, arguments.lengths)
    figures["Tokens whose save was dropped"] = first_token.dropped_save_tokens
    print("\n| Measure | Value |\n|---|---|")
    for name, value in figures.items():
        print(f"| {name} | {value:.1f} |")


if __name__ == "__main__":
    main()
