"""Counts of what the connector did, for vLLM's periodic log line."""

import threading
from collections import Counter

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorStats


class PoolStats(KVConnectorStats):
    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: KVConnectorStats) -> "PoolStats":
        return PoolStats(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int | float]:
        return dict(sorted(self.data.items()))

    def is_empty(self) -> bool:
        return not self.data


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
