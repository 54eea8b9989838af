"""Loads, from their planning until every worker has reported them."""

import itertools
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_kvpool import metrics
from vllm_kvpool.jobs import Load, LoadEnd
from vllm_kvpool.metrics import Counters
from vllm_kvpool.scheduler.catalog import Catalog
from vllm_kvpool.scheduler.progress import Progress, Tables, blocks_of

if TYPE_CHECKING:
    from vllm.v1.request import Request


@dataclass
class _Pending:
    progress: Progress
    start: int
    end: int
    is_in_step: bool
    ends: list[LoadEnd] = field(default_factory=list)


class Loads:
    def __init__(self, workers: int, counters: Counters) -> None:
        self._workers = workers
        self._counters = counters
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}

    def plan(self, progress: Progress, catalog: Catalog, tables: Tables, tokens: int) -> Load:
        start, end = progress.local_tokens, progress.local_tokens + tokens
        spans = [
            progress.span(catalog, group, first, end, blocks_of(tables, group, first, end))
            for group in catalog.groups
            if (first := max(start, group.first_needed(end))) < end
        ]
        load_id = next(self._ids)
        self._pending[load_id] = _Pending(progress, start, end, progress.loads_in_step)
        return Load(load_id, progress.request.request_id, start, end, spans, progress.adapter)

    def may_spoil(self, request: "Request", local_tokens: int, block_size: int) -> bool:
        """Whether the local hit reaches into a synchronous load that is still unchecked.

        vLLM caches those blocks at once, and does not rewind every request that has read them.
        """
        for load in self._pending.values():
            if load.is_in_step and load.start < local_tokens:
                block = slice(load.start // block_size, load.start // block_size + 1)
                if request.block_hashes[block] == load.progress.request.block_hashes[block]:
                    return True
        return False

    def settle(self, ends: Iterable[LoadEnd]) -> None:
        for end in ends:
            load = self._pending[end.id]
            load.ends.append(end)
            if end.cause:
                load.progress.give_up_loading()
            if len(load.ends) == self._workers:
                self._count(self._pending.pop(end.id))

    def _count(self, load: _Pending) -> None:
        worst = min(load.ends, key=lambda end: end.good_until)
        self._counters.add(worst.cause, failed_load_tokens=load.end - worst.good_until)
        loaded = rest = worst.good_until - load.start
        for source in (metrics.REMOTE, metrics.SSD):
            share = statistics.fmean(end.far_shares.get(source, 0) for end in load.ends)
            tokens = min(rest, round(loaded * share))
            self._counters.add(source, loaded_tokens=tokens)
            rest -= tokens
        self._counters.add(metrics.HOST, loaded_tokens=rest)
