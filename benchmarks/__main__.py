"""Single hits, side by side in one run. Prints the tables of docs/benchmarks.md."""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import vllm

from benchmarks import geometry, transfer
from benchmarks.first_token import FirstToken, Row, Trial

_MODELS = {"8b": geometry.CONFIG, "1b": geometry.ONE_BILLION_CONFIG, "wide": geometry.WIDE_CONFIG}
_PARTS = {
    "host": FirstToken.run_this_host,
    "async": FirstToken.run_asynchronously,
    "tcp": FirstToken.run_over_tcp,
    "untuned": FirstToken.run_untuned_peer,
}
_LENGTH_UNIT = 256  # The longest default chunk, so that all contenders hit alike.


def _print_table(title: str, rows: dict[str, Row], lengths: list[int]) -> None:
    print(f"\n| {title} | " + " | ".join(map(str, lengths)) + " |")
    print("|---" * (1 + len(lengths)) + "|")
    for name, row in rows.items():
        print(f"| {name} | " + " | ".join(f"{row[length]:.1f}" for length in lengths) + " |")


def _parse(has_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    lengths = [1024, 8192, 32768] if has_gpu else [1024, 4096]
    parts = ["rates"] * has_gpu + list(_PARTS)
    parser.add_argument("--lengths", type=int, nargs="+", default=lengths)
    parser.add_argument("--new-tokens", type=int, nargs="*", default=[16, 1024] * has_gpu)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", choices=_MODELS, default="8b" if has_gpu else "wide")
    parser.add_argument("--block-size", type=int, default=geometry.BLOCK_SIZE if has_gpu else 32)
    parser.add_argument("--repeats", type=int, default=7)
    # The CPU would take minutes.
    parser.add_argument("--recomputes", action=argparse.BooleanOptionalAction, default=has_gpu)
    parser.add_argument(
        "--no-plain", action="store_true", help="leave out the engine that has no connector"
    )
    parser.add_argument("--json", type=Path, help="also write the tables to this file")
    arguments = parser.parse_args()
    if any(length < 2 * _LENGTH_UNIT or length % _LENGTH_UNIT for length in arguments.lengths):
        parser.error(f"lengths must be multiples of {_LENGTH_UNIT}, from {2 * _LENGTH_UNIT} on")
    return arguments


def main() -> None:
    has_gpu = torch.cuda.is_available()
    arguments, figures = _parse(has_gpu), {}
    folder = Path(tempfile.mkdtemp(prefix="kvpool-benchmark-"))
    print(f"Logs are in {folder}", flush=True)
    if "rates" in arguments.parts:
        # In a child, whose device memory is free again when the engines start.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            figures = child.submit(transfer.measure, folder).result()
        print(figures, flush=True)
    new_tokens = sorted({0, *arguments.new_tokens})
    model, lengths = _MODELS[arguments.model], arguments.lengths
    runs = arguments.repeats, arguments.recomputes, not arguments.no_plain
    trial = Trial(has_gpu, model, arguments.block_size, lengths, new_tokens, *runs)
    first_token = FirstToken(folder, trial)
    for name, run in _PARTS.items():
        if name in arguments.parts:
            run(first_token)

    tables = {"Load in the engine, GB/s": first_token.load_rates}
    for count in new_tokens:
        title = f"First token with {count:,} new tokens, ms"
        tables[title] = first_token.milliseconds[count]
        tables[f"{title} above a hit in the engine's own cache"] = first_token.penalties(count)
    figures["Tokens whose save was dropped"] = first_token.dropped_save_tokens
    device = torch.cuda.get_device_name() if has_gpu else "CPU"
    print(f"\n{device}, vLLM {vllm.__version__}, torch {torch.__version__}")
    for title, rows in tables.items():
        if rows:
            _print_table(title, rows, lengths)
    print("\n| Measure | Value |\n|---|---|")
    for name, value in figures.items():
        print(f"| {name} | {value:.1f} |")
    if arguments.json:
        arguments.json.write_text(json.dumps({"device": device} | tables | figures, indent=1))


if __name__ == "__main__":
    main()
