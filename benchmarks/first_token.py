"""Time to first token, by where the prompt's KV comes from."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import geometry
from benchmarks.engine import CPU_ENVIRONMENT, Engine, Setup, connector, side_by_side
from benchmarks.loopback import Move, bare_mooncake, plain_sockets
from benchmarks.pools import master_of, our_pool, peer_pool, peer_tuning

type Row = dict[int, float]
type Contender = tuple[dict[str, Any] | None, dict[str, str]]
type Hit = Callable[[int, int, int], float]
"""Milliseconds, from the new tokens, the cached tokens and the number of the run."""

LOCAL_HIT = "In the engine's own cache"
_WARM_UPS = 2
# A shorter prompt is timed more often, since the host's noise is much of its time.
_STEADY_TOKENS = 4096
# A step with no graph is bound by the CPU, and varies by as much as a load takes.
_GRAPH_SIZES = [1 << power for power in range(11)]
_OURS = "KVPoolConnector"
_PEER = "MooncakeStoreConnector"
_BARE_MOONCAKE = "The bytes alone, by Mooncake"
_PLAIN_SOCKETS = "The bytes alone, by plain sockets"


class Trial(NamedTuple):
    has_gpu: bool
    model: dict[str, Any]
    block_size: int
    lengths: Sequence[int]
    new_tokens: Sequence[int]
    """Each hit is timed with each of these numbers of tokens after it."""
    repeats: int
    recomputes: bool
    has_plain_engine: bool

    def runs(self, length: int) -> range:
        return range(_WARM_UPS + self.repeats * max(1, _STEADY_TOKENS // length))


class FirstToken:
    """Runs up to three engines at a time, which fit in 80 GB, and times one request at a time."""

    def __init__(self, folder: Path, trial: Trial) -> None:
        self._folder, self._trial = folder, trial
        self._model = geometry.save_model(folder / "model", trial.model)
        self._token_bytes = geometry.token_bytes(trial.model)
        # For one contender. The new tokens are saved too, and must not evict the prefixes.
        runs = sum(len(trial.runs(length)) for length in trial.lengths)
        tokens = sum(trial.lengths) + runs * sum(trial.new_tokens)
        self._host_bytes = int(tokens * self._token_bytes * 1.5)
        self.milliseconds: dict[int, dict[str, Row]] = {count: {} for count in trial.new_tokens}
        self.load_rates: dict[str, Row] = {}
        self.dropped_save_tokens = 0

    def _engines(self, **contenders: Contender) -> AbstractContextManager[list[Engine]]:
        trial = self._trial
        longest = max(trial.lengths) + max(trial.new_tokens) + 256
        arguments = {
            "model": str(self._model),
            "dtype": trial.model["dtype"],
            "max_model_len": longest,
            "block_size": trial.block_size,
            "max_num_seqs": 64,
            "kv_cache_memory_bytes": (longest + 3072) * self._token_bytes,
            "enforce_eager": not trial.has_gpu,
            "compilation_config": {"cudagraph_capture_sizes": _GRAPH_SIZES}
            if trial.has_gpu
            else {},
        }
        common = {} if trial.has_gpu else CPU_ENVIRONMENT
        setups = {
            name: Setup(arguments, transfer, common | environment)
            for name, (transfer, environment) in contenders.items()
        }
        return side_by_side(self._folder, setups)

    def _measure(
        self, samplers: Mapping[str, Callable[[int, int], float]], new_tokens: int
    ) -> None:
        """The contenders take turns, since a host's speed drifts by more than they differ."""
        rows = self.milliseconds[new_tokens]
        for length in self._trial.lengths:
            runs = self._trial.runs(length)
            turns = [{name: f(length, run) for name, f in samplers.items()} for run in runs]
            for name in samplers:
                times = [turn[name] for turn in turns[_WARM_UPS:]]
                rows.setdefault(name, {})[length] = statistics.median(times)
                rounded = [round(ms, 1) for ms in times]
                print(f"{name}, {length} tokens and {new_tokens} new", rounded, flush=True)

    def _measure_hits(self, hits: Mapping[str, Hit]) -> None:
        for count in self.milliseconds:
            self._measure({name: partial(hit, count) for name, hit in hits.items()}, count)

    def _miss(self, engine: Engine, length: int, run: int) -> float:
        answer = engine.call("first_token", length, 1 + run)
        assert answer.cached_tokens == 0, answer
        time.sleep(length / 100_000)  # The cache holds one long prompt, so let its save end.
        return float(answer.milliseconds)

    def _save_prompts(self, engine: Engine) -> None:
        for length in self._trial.lengths:
            engine.call("first_token", length, 0)
            time.sleep(0.2 + length / 50_000)  # Until it is saved.
            engine.call("clear_gpu_cache")

    def _hit_tokens(self, new_tokens: int, length: int) -> int:
        """A prompt's last token is always computed, and with it the rest of its block."""
        return length if new_tokens else length - self._trial.block_size

    def _hit(self, engine: Engine, new_tokens: int, length: int, run: int) -> float:
        answer = engine.call("first_token", length, 0, new_tokens, run)
        is_whole = self._hit_tokens(new_tokens, length) <= answer.cached_tokens <= length
        assert run < _WARM_UPS or is_whole, answer
        return float(answer.milliseconds)

    def _load(self, engine: Engine, new_tokens: int, length: int, run: int) -> float:
        milliseconds = self._hit(engine, new_tokens, length, run)
        engine.call("clear_gpu_cache")  # Which also lets its saves end before the next one's turn.
        return milliseconds

    def _bound(self, move: Move, new_tokens: int, length: int, run: int) -> float:
        began = time.perf_counter()
        move(self._hit_tokens(new_tokens, length) * self._token_bytes)
        return (time.perf_counter() - began) * 1000

    def _peer(self, name: str, engine: Engine) -> dict[str, Hit]:
        self._save_prompts(engine)
        return {name: partial(self._load, engine)}

    def _ours(self, name: str, engine: Engine) -> dict[str, Hit]:
        engine.call("totals")  # Waits for the pool to be pinned.
        self._save_prompts(engine)
        rates: dict[int, list[float]] = {length: [] for length in self._trial.lengths}
        # Carried from hit to hit: a call just before one would wake our engine, and no peer's.
        totals = engine.call("totals")

        def hit(new_tokens: int, length: int, run: int) -> float:
            nonlocal totals
            milliseconds = self._load(engine, new_tokens, length, run)
            before, totals = totals, engine.call("totals")
            new = totals - before
            # vLLM counts a hit when it is promised; this counts what passed its checksum.
            expected = self._hit_tokens(new_tokens, length) * self._token_bytes
            assert run < _WARM_UPS or new["loaded_bytes"] >= expected, new
            if not new_tokens and run >= _WARM_UPS:
                rates[length].append(new["loaded_bytes"] / new["load_seconds"] / 1e9)
                self.load_rates.setdefault(name, {})[length] = statistics.median(rates[length])
            return milliseconds

        return {name: hit}

    def run_this_host(self) -> None:
        contenders: dict[str, Contender] = {"ours": (connector(_OURS), {})}
        if self._trial.has_gpu:
            private = connector("OffloadingConnector", cpu_bytes_to_use=self._host_bytes)
            contenders["offloading"] = (private, {})
        if self._trial.has_plain_engine:
            contenders["plain"] = (None, {})
        with (
            our_pool(self._folder / "pool", self._host_bytes),
            self._engines(**contenders) as started,
        ):
            engines, hits = dict(zip(contenders, started, strict=True)), dict[str, Hit]()
            ours, plain = engines["ours"], engines.get("plain")
            if plain:
                hits[LOCAL_HIT] = partial(self._hit, plain)
            if offloading := engines.get("offloading"):
                hits |= self._peer("OffloadingConnector", offloading)
            self._measure_hits(hits | self._ours(_OURS, ours))
            if plain and self._trial.recomputes:
                misses = {"Recompute": plain, f"Recompute, {_OURS} saving": ours}
                self._measure({name: partial(self._miss, x) for name, x in misses.items()}, 0)
            self.dropped_save_tokens = ours.call("totals")["dropped_save_tokens"]

    def run_asynchronously(self) -> None:
        with (
            our_pool(self._folder / "async-pool", self._host_bytes),
            self._engines(asynchronous=(connector(_OURS, load_async=True), {})) as (ours,),
        ):
            self._measure_hits(self._ours(f"{_OURS}, load_async=true", ours))

    def run_over_tcp(self) -> None:
        """Ours gives no memory here, and reads from the tuned peer's owners."""
        tuning = peer_tuning(self._trial.has_gpu)
        most_bytes = max(self._trial.lengths) * self._token_bytes
        with peer_pool(self._folder / "tuned", 3 * self._host_bytes, tuning) as environment:
            cluster = {"master_server_address": master_of(environment)}
            with (
                our_pool(self._folder / "member", 0, **cluster),
                self._engines(
                    peer_tuned=(connector(_PEER, lookup_rpc_port=2), environment),
                    ours_tcp=(connector(_OURS, read_in_place=False, **cluster), {}),
                ) as (tuned, ours),
                bare_mooncake(master_of(environment), most_bytes) as by_mooncake,
                plain_sockets(most_bytes) as by_sockets,
            ):
                hits = self._peer(f"{_PEER}, tuned", tuned)
                hits |= self._ours(f"{_OURS}, over TCP", ours)
                hits[_BARE_MOONCAKE] = partial(self._bound, by_mooncake)
                hits[_PLAIN_SOCKETS] = partial(self._bound, by_sockets)
                self._measure_hits(hits)

    def run_untuned_peer(self) -> None:
        with (
            peer_pool(self._folder / "default", self._host_bytes, {}) as environment,
            self._engines(peer=(connector(_PEER, lookup_rpc_port=1), environment)) as (peer,),
        ):
            self._measure_hits(self._peer(f"{_PEER}, default", peer))

    def penalties(self, new_tokens: int) -> dict[str, Row]:
        """The time above that of a hit in the engine's own cache, if that was measured."""
        rows = dict(self.milliseconds[new_tokens])
        if (floor := rows.pop(LOCAL_HIT, None)) is None:
            return {}
        hits = (name for name in rows if name not in (_BARE_MOONCAKE, _PLAIN_SOCKETS))
        return {name: {n: ms - floor[n] for n, ms in rows[name].items()} for name in hits}
