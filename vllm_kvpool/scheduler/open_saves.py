"""Saves, until every worker has ended them, and the KV events of those that were stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_kvpool import compat
from vllm_kvpool.jobs import Span
from vllm_kvpool.scheduler.catalog import Catalog, floor

if TYPE_CHECKING:
    from vllm.distributed.kv_events import KVCacheEvent
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request

# As vLLM's own Mooncake connector says, which is what routers have been set up for.
_MEDIUM = "cpu"


@dataclass
class _Job:
    reports_due: int
    events: list["KVCacheEvent"]


class OpenSaves:
    def __init__(self, manager: "KVCacheManager", workers: int) -> None:
        self._manager = manager
        self._workers = workers
        self._jobs: dict[int, _Job] = {}
        self._events: list[KVCacheEvent] = []

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def add(self, job_id: int, spans: Iterable[tuple["Request", Span]], catalog: Catalog) -> None:
        job = self._jobs[job_id] = _Job(self._workers, [])
        for request, span in spans if self._manager.block_pool.enable_kv_cache_events else ():
            group = catalog.groups[span.group]
            # A partial chunk serves only its own prompt.
            size, end = group.block_size, floor(span.end, group.database.chunk_size)
            if blocks := range(span.start // size, end // size):
                event = compat.describe_blocks(self._manager, request, span.group, size, blocks)
                event.medium = _MEDIUM
                job.events.append(event)

    def settle(self, reports: Iterable[tuple[int, bool]]) -> None:
        for job_id, is_whole in reports:
            job = self._jobs[job_id]
            job.reports_due -= 1
            if not is_whole:
                job.events.clear()
            if not job.reports_due:
                self._events += self._jobs.pop(job_id).events

    def take_events(self) -> list["KVCacheEvent"]:
        events, self._events = self._events, []
        return events
