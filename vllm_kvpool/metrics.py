"""Counts of what the connector did, for vLLM's periodic log line and for Prometheus."""

import threading
from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_MEANINGS = {
    "loaded_tokens": "Tokens that were loaded and passed their checksum.",
    "loaded_bytes": "Bytes that were loaded and passed their checksum, by all workers.",
    "load_microseconds": "Time spent loading, by all workers.",
    "failed_load_tokens": "Tokens that were promised, but recomputed.",
    "declined_load_tokens": "Tokens in the pool that were computed because it was slower.",
    "corrupt_chunks": "Chunks that failed their checksum.",
    "chunks_read_in_place": "Chunks read from this host's shared memory.",
    "chunks_fetched": "Chunks read by batch get.",
    "batch_gets": "Batch gets.",
    "saved_tokens": "Tokens stored.",
    "saved_bytes": "Bytes stored, by all workers.",
    "dropped_save_tokens": "Tokens not stored because the pool was full, slow or down.",
    "hand_offs": "Requests that came from a prefill engine.",
    "missed_hand_offs": "Of those, the ones whose KV was not all in the pool in time.",
}


class PoolStats(KVConnectorStats):
    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: KVConnectorStats) -> "PoolStats":
        return PoolStats(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int | float]:
        return dict(sorted(self.data.items()))

    def is_empty(self) -> bool:
        return not self.data


class PoolMetrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters: dict[tuple[str, int], Any] = {}
        for name, meaning in _MEANINGS.items():
            counter = self._counter_cls(f"vllm:kvpool_{name}", meaning, self._labelnames)
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[name, engine] = counter.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(amount)


class Counters:
    """Totals since start-up, added to from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[str] = Counter()
        self._reported: Counter[str] = Counter()

    def add(self, **amounts: int) -> None:
        with self._lock:
            self._totals.update(amounts)

    def totals(self) -> Counter[str]:
        with self._lock:
            return self._totals.copy()

    def take_new(self) -> PoolStats | None:
        totals = self.totals()
        new, self._reported = totals - self._reported, totals
        return PoolStats(dict(new)) if new else None
