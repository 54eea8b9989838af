"""Time to first token, by where the prompt's KV comes from."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import geometry
from benchmarks.engine import Answer, Engine, Setup, connector, side_by_side
from benchmarks.pools import PEER_TUNING, our_pool, peer_pool

Row = dict[int, float]
Contender = tuple[dict[str, Any] | None, dict[str, str]]

NEW_TOKENS = 1024
_WARM_UPS = 2
_GPU_HIT = "GPU hit"


class FirstToken:
    """Runs three engines at a time, which fit in 80 GB, and times one request at a time."""

    def __init__(self, folder: Path, lengths: Sequence[int], repeats: int) -> None:
        self._folder, self._lengths, self._repeats = folder, lengths, repeats
        self._model = folder / "model"
        geometry.save_model(self._model)
        # The new tokens are saved too, and must not evict the prefixes.
        saved_tokens = sum(lengths) + len(lengths) * (_WARM_UPS + repeats) * NEW_TOKENS
        self._peer_bytes = int(saved_tokens * geometry.TOKEN_BYTES * 1.5)
        # By the number of new tokens that follow the cached ones.
        self.milliseconds: dict[int, dict[str, Row]] = {0: {}, NEW_TOKENS: {}}
        self.load_rates: dict[str, Row] = {}
        self.dropped_save_tokens = 0

    def _engines(self, **contenders: Contender) -> AbstractContextManager[list[Engine]]:
        longest = max(self._lengths)
        arguments = {
            "model": str(self._model),
            "max_model_len": longest + NEW_TOKENS + 256,
            "block_size": geometry.BLOCK_SIZE,
            "max_num_seqs": 64,
            "kv_cache_memory_bytes": (longest + 4096) * geometry.TOKEN_BYTES,
        }
        setups = {name: Setup(arguments, *each) for name, each in contenders.items()}
        return side_by_side(self._folder, setups)

    def _measure(self, name: str, sample: Callable[[int, int], float], new_tokens: int = 0) -> None:
        runs = range(_WARM_UPS + self._repeats)
        samples = {n: [sample(n, run) for run in runs][_WARM_UPS:] for n in self._lengths}
        medians = {n: statistics.median(each) for n, each in samples.items()}
        self.milliseconds[new_tokens][name] = medians
        rounded = {n: [round(ms, 1) for ms in each] for n, each in samples.items()}
        print(f"{name}, {new_tokens} new tokens", rounded, flush=True)

    def _measure_hits(self, name: str, hit: Callable[[int, int, int], float]) -> None:
        for new_tokens in self.milliseconds:
            self._measure(name, partial(hit, new_tokens), new_tokens)

    def _save_prompts(self, engine: Engine, seed: int = 0) -> None:
        for length in self._lengths:
            engine.call("first_token", length, seed)
            engine.call("clear_gpu_cache")
            time.sleep(1)

    def _measure_ours(self, name: str, engine: Engine, writer: Engine, seed: int) -> None:
        self._save_prompts(writer, seed)
        rates: dict[int, list[float]] = {length: [] for length in self._lengths}

        def sample(new_tokens: int, length: int, run: int) -> float:
            before = engine.call("totals")
            milliseconds = _hit(engine, new_tokens, length, run, seed)
            new = engine.call("totals") - before
            # vLLM counts a hit when it is promised; this counts what passed its checksum.
            expected = _hit_tokens(new_tokens, length) * geometry.TOKEN_BYTES
            assert run < _WARM_UPS or new["loaded_bytes"] == expected, new
            if not new_tokens and run >= _WARM_UPS:
                rates[length].append(new["loaded_bytes"] / new["load_seconds"] / 1e9)
            return milliseconds

        self._measure_hits(name, sample)
        self.load_rates[name] = {n: statistics.median(r) for n, r in rates.items()}

    def run_host_memory(self) -> None:
        with (
            our_pool(self._folder / "pool"),
            self._engines(
                ours=(connector("KVPoolConnector"), {}),
                ours_sync=(connector("KVPoolConnector", load_async=False), {}),
                offloading=(
                    connector("OffloadingConnector", cpu_bytes_to_use=self._peer_bytes),
                    {},
                ),
            ) as (ours, ours_sync, offloading),
        ):
            for engine in (ours, ours_sync):
                engine.call("totals")  # Waits for the pool to be pinned.
            self._save_prompts(offloading)
            self._measure_hits("OffloadingConnector", partial(_hit, offloading))
            self._measure_ours("KVPoolConnector", ours, writer=ours_sync, seed=0)
            self._measure_ours("KVPoolConnector, load_async=false", ours_sync, writer=ours, seed=-1)
            self._measure("Recompute, KVPoolConnector saving", partial(_miss, ours))
            self.dropped_save_tokens = ours.call("totals")["dropped_save_tokens"]

    def run_baselines(self) -> None:
        peer = partial(connector, "MooncakeStoreConnector")
        with (
            peer_pool(self._folder / "default", self._peer_bytes, {}) as default_environment,
            peer_pool(self._folder / "tuned", self._peer_bytes, PEER_TUNING) as tuned_environment,
            self._engines(
                plain=(None, {}),
                peer_default=(peer(lookup_rpc_port=1), default_environment),
                peer_tuned=(peer(lookup_rpc_port=2), tuned_environment),
            ) as (plain, default, tuned),
        ):
            self._measure("Recompute", partial(_miss, plain))
            self._measure_hits(_GPU_HIT, partial(_gpu_hit, plain))
            for name, engine in (("default", default), ("tuned", tuned)):
                self._save_prompts(engine)
                self._measure_hits(f"MooncakeStoreConnector, {name}", partial(_hit, engine))

    def penalties(self) -> dict[str, Row]:
        """With new tokens: the time above that of a GPU hit on the same prompt."""
        rows = self.milliseconds[NEW_TOKENS]
        return {
            name: {n: row[n] - rows[_GPU_HIT][n] for n in row}
            for name, row in rows.items()
            if name != _GPU_HIT
        }


def _hit_tokens(new_tokens: int, length: int) -> int:
    """A prompt's last token is always computed, and with it the rest of its block."""
    return length if new_tokens else length - geometry.BLOCK_SIZE


def _checked(answer: Answer, new_tokens: int, length: int, run: int) -> float:
    is_whole = _hit_tokens(new_tokens, length) <= answer.cached_tokens <= length
    assert run < _WARM_UPS or is_whole, answer
    return answer.milliseconds


def _hit(engine: Engine, new_tokens: int, length: int, run: int, seed: int = 0) -> float:
    engine.call("clear_gpu_cache")
    answer = engine.call("first_token", length, seed, new_tokens, run)
    return _checked(answer, new_tokens, length, run)


def _gpu_hit(engine: Engine, new_tokens: int, length: int, run: int) -> float:
    """The warm-ups leave the prefix on the GPU."""
    return _checked(engine.call("first_token", length, 0, new_tokens, run), new_tokens, length, run)


def _miss(engine: Engine, length: int, run: int) -> float:
    time.sleep(length / 100_000)  # The cache holds one long prompt, so let the last one's save end.
    answer = engine.call("first_token", length, 1 + run)
    assert answer.cached_tokens == 0, answer
    return float(answer.milliseconds)
