"""Loads, from their planning until every worker has reported them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm_kvpool.jobs import Load
from vllm_kvpool.metrics import Counters
from vllm_kvpool.scheduler.catalog import Catalog
from vllm_kvpool.scheduler.progress import Progress, Tables, blocks_of


@dataclass
class _Pending:
    progress: Progress
    start: int
    end: int
    good_untils: list[int] = field(default_factory=list)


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
        self._pending[load_id] = _Pending(progress, start, end)
        return Load(load_id, progress.request.request_id, start, end, spans, progress.adapter)

    def settle(self, reports: Iterable[tuple[int, int]]) -> None:
        for load_id, good_until in reports:
            load = self._pending[load_id]
            load.good_untils.append(good_until)
            if good_until < load.end:
                load.progress.give_up_loading()
            if len(load.good_untils) == self._workers:
                end = min(self._pending.pop(load_id).good_untils)
                self._counters.add(
                    loaded_tokens=end - load.start, failed_load_tokens=load.end - end
                )
