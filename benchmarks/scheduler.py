"""What the connector costs the scheduler's thread, and how a lookup's cost grows. Needs no GPU."""

import argparse
import gc
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tests.support import pools
from tests.support.caches import Shape
from tests.support.checkpoints import prompt, save_llama
from tests.support.forward import SAMPLED_TOKEN
from tests.support.rig import Rig

_REQUESTS, _PROMPT_TOKENS, _ANSWER_TOKENS = 256, 500, 200
_LOOKUP_TOKENS = [1 << 14, 1 << 16, 1 << 18, 1 << 20]
_SHAPES = {"Full attention": ("full",), "Windowed hybrid": ("window", "full")}
_HOOKS = (
    *("get_num_new_matched_tokens", "update_state_after_alloc", "build_connector_meta"),
    *("update_connector_output", "request_finished_all_groups"),
)


def _rig(model: Path, layers: tuple[str, ...], blocks: int, engine: dict[str, object]) -> Any:
    rig: Any = Rig(model, shape=Shape(layers, heads=1), blocks=blocks, engine=engine)
    rig._forward = lambda request_id, _: (
        [SAMPLED_TOKEN] * (not rig.scheduler.requests[request_id].is_prefill_chunk)
    )
    return rig


def _step_microseconds(model: Path, layers: tuple[str, ...]) -> tuple[float, float]:
    """The median and the 99th percentile, of the steps in which every request runs."""
    steps: list[float] = []

    def timed(hook: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            began = time.thread_time()
            result = hook(*arguments)
            steps[-1] += (time.thread_time() - began) * 1e6
            return result

        return call

    with closing(_rig(model, layers, 16384, {"max_num_seqs": _REQUESTS})) as rig:
        for name in _HOOKS:
            setattr(rig.connector, name, timed(getattr(rig.connector, name)))
        for seed in range(_REQUESTS + _REQUESTS // 2):
            rig.add(prompt(_PROMPT_TOKENS, seed), max_tokens=_ANSWER_TOKENS + seed)
        while rig.scheduler.has_requests():
            steps.append(0)
            rig.step()
            if len(rig.scheduler.running) < _REQUESTS - 1:
                steps.pop()
    return statistics.median(steps), statistics.quantiles(steps, n=100)[-1]


def _lookup_milliseconds(model: Path, layers: tuple[str, ...]) -> list[float]:
    """Of prompts whose every chunk is there. The objects are empty, since none is loaded."""
    times = []
    with closing(_rig(model, layers, 256, {})) as rig, pools.connect(None, 1 << 20) as session:
        tokens = prompt(max(_LOOKUP_TOKENS) + 1)
        for group in rig.catalog.groups:
            keys = rig.keys(tokens, group=group.index)
            for first in range(0, len(keys), 4096):
                assert all(session.put(keys[first : first + 4096], 64))
        for length in _LOOKUP_TOKENS:
            samples = []
            for _ in range(5):
                request, began = rig.request(tokens[: length + 1]), time.perf_counter()
                while (hit := rig.connector.get_num_new_matched_tokens(request, 0)[0]) is None:
                    time.sleep(0.0002)
                samples.append((time.perf_counter() - began) * 1000)
                assert hit == length, (hit, length)
            times.append(statistics.median(samples))
    return times


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.disable(logging.WARNING)
    gc.freeze()  # As vLLM does. A full collection with it imported outlasts a lookup's deadline.
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        os.environ["KVPOOL_DIR"] = f"{name}/pool"
        stack.callback(pools.stop_all, Path(name))
        model = save_llama(Path(name, "model"))
        lookups = " | ".join(f"Lookup of {tokens:,}, ms" for tokens in _LOOKUP_TOKENS)
        print(f"| Cache | Median step, µs | 99th percentile, µs | {lookups} |")
        print("|---" * (3 + len(_LOOKUP_TOKENS)) + "|")
        for title, layers in _SHAPES.items():
            figures = [*_step_microseconds(model, layers), *_lookup_milliseconds(model, layers)]
            print(
                f"| {title} | " + " | ".join(f"{each:.0f}" for each in figures) + " |", flush=True
            )


if __name__ == "__main__":
    main()
