"""What the connector did, for vLLM's periodic log line and for Prometheus."""

import threading
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

HOST, REMOTE, SSD = SOURCES = ("host", "remote", "ssd")
MISSING, CORRUPT, UNAVAILABLE, NEW_WEIGHTS = "missing", "corrupt", "unavailable", "new_weights"
FULL, BACKLOG = "full", "backlog"


class _Metric(NamedTuple):
    meaning: str
    label: str = ""
    values: tuple[str, ...] = ("",)


COUNTERS = {
    "looked_up_tokens": _Metric("Tokens that were not on the device, and were looked for."),
    "loaded_tokens": _Metric("Tokens that passed their checksum.", "source", SOURCES),
    "loaded_bytes": _Metric("Bytes that passed their checksum.", "source", SOURCES),
    "failed_load_tokens": _Metric(
        "Tokens that were promised, but recomputed.",
        "cause",
        (MISSING, CORRUPT, UNAVAILABLE, NEW_WEIGHTS),
    ),
    "declined_load_tokens": _Metric("Tokens that were computed because the pool was slower."),
    "corrupt_chunks": _Metric("Chunks that failed their checksum."),
    "chunks_read_in_place": _Metric("Chunks read from this host's shared memory."),
    "chunks_fetched": _Metric("Chunks read by batch get."),
    "batch_gets": _Metric("Batch gets."),
    "saved_tokens": _Metric("Tokens stored."),
    "saved_bytes": _Metric("Bytes stored."),
    "dropped_save_tokens": _Metric("Tokens not stored.", "cause", (FULL, UNAVAILABLE, BACKLOG)),
    "hand_offs": _Metric("Requests that came from a prefill engine."),
    "missed_hand_offs": _Metric("Hand-offs whose KV was not all in the pool in time."),
}
HISTOGRAMS = {
    "lookup_seconds": _Metric("The time of a lookup."),
    "load_seconds": _Metric("The time of a worker's load, from locating to verifying."),
    "load_size_bytes": _Metric("The size of a worker's load."),
    "save_seconds": _Metric("The time of a worker's save, once its KV is computed."),
    "save_size_bytes": _Metric("The size of a worker's save."),
}
GAUGES = {
    "breaker_open": _Metric("1 while work pauses.", "work", ("lookups", "loads", "saves")),
}
_BUCKETS = {
    "seconds": [0.0005 * 2**power for power in range(15)],
    "bytes": [2**power for power in range(20, 36)],
}


def _key(name: str, value: str) -> str:
    return f"{name}/{value}" if value else name


class PoolStats(KVConnectorStats):
    """By each series' key: a counter's increase, a histogram's samples or a gauge's level."""

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: KVConnectorStats) -> "PoolStats":
        merged = self.data | other.data
        for key in self.data.keys() & other.data.keys():
            if key.partition("/")[0] not in GAUGES:
                merged[key] = self.data[key] + other.data[key]
        return PoolStats(merged)

    def reduce(self) -> dict[str, int | float]:
        line = {key: value for key, value in self.data.items() if key not in HISTOGRAMS}
        for name in self.data.keys() & HISTOGRAMS.keys():
            if name.endswith("seconds"):
                line[f"longest_{name}"] = round(max(self.data[name]), 4)
        return dict(sorted(line.items()))

    def is_empty(self) -> bool:
        return not self.data


class PoolMetrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recorders: dict[tuple[str, int], Any] = {}
        for name, metric in COUNTERS.items():
            self._register(self._counter_cls, "inc", name, metric)
        for name, metric in HISTOGRAMS.items():
            buckets = _BUCKETS[name.rpartition("_")[2]]
            self._register(self._histogram_cls, "observe", name, metric, buckets=buckets)
        for name, metric in GAUGES.items():
            self._register(self._gauge_cls, "set", name, metric, multiprocess_mode="mostrecent")

    def _register(self, kind: Any, method: str, name: str, metric: _Metric, **options: Any) -> None:
        label_names = [*self._labelnames, *filter(None, [metric.label])]
        family = kind(f"vllm:kvpool_{name}", metric.meaning, label_names, **options)
        for engine, labels in self.per_engine_labelvalues.items():
            for value in metric.values:
                series = family.labels(*labels, *filter(None, [value]))
                self._recorders[_key(name, value), engine] = getattr(series, method)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, news in transfer_stats_data.items():
            for amount in news if key in HISTOGRAMS else [news]:
                self._recorders[key, engine_idx](amount)


class Counters:
    """One process's measurements, added to from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[str] = Counter()
        self._levels: dict[str, int] = {}
        self._news: dict[str, Any] = {}

    def add(self, label_value: str = "", /, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                if amount:
                    key = _key(name, label_value)
                    self._totals.update({name: amount, key: amount})
                    self._news[key] = self._news.get(key, 0) + amount

    def sample(self, **samples: float) -> None:
        with self._lock:
            self._totals.update(samples)
            for name, sample in samples.items():
                self._news.setdefault(name, deque(maxlen=10_000)).append(sample)

    def set_levels(self, name: str, levels: Mapping[str, bool]) -> None:
        with self._lock:
            for value, level in levels.items():
                if self._levels.get(key := _key(name, value), 0) != level:
                    self._levels[key] = self._news[key] = int(level)

    def totals(self) -> Counter[str]:
        """Since start-up, by name and by `name/label value`. A histogram gives its sum."""
        with self._lock:
            return self._totals.copy()

    def take_new(self) -> PoolStats | None:
        with self._lock:
            news, self._news = self._news, {}
        data = {key: list(value) if key in HISTOGRAMS else value for key, value in news.items()}
        return PoolStats(data) if data else None
