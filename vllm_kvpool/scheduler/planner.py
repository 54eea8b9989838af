"""Decides each step's loads and saves. Runs on the scheduler's thread alone."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm.config import VllmConfig

from vllm_kvpool import compat
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.jobs import SaveJob, Span, StepPlan, WorkerReport
from vllm_kvpool.keys import ChunkedTokenDatabase
from vllm_kvpool.metrics import Counters
from vllm_kvpool.scheduler.lookup import Lookup, Lookups
from vllm_kvpool.scheduler.pins import BlockPins

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


@dataclass
class _Progress:
    request: "Request"
    may_load: bool
    lookup: Lookup | None = None
    local_tokens: int = 0
    saved_until: int = 0
    deferred_tokens: int = 0
    """Computed, but left for a later step because too many blocks were pinned."""


class Planner:
    def __init__(self, config: VllmConfig, settings: ConnectorSettings, counters: Counters):
        assert config.kv_transfer_config is not None
        self._loads = config.kv_transfer_config.is_kv_consumer
        self._saves = config.kv_transfer_config.is_kv_producer
        self._loads_in_step = self._loads and not settings.load_async
        self._counters = counters
        self._lookups = Lookups(settings)
        self._has_heard_from_worker = False
        self._database: ChunkedTokenDatabase | None = None
        self._requests: dict[str, _Progress] = {}
        self._new_loads: list[Span] = []
        self._admitted: set[str] = set()
        self._bad_steps_seen = 0
        # The block tables of the prefills in each step that may still be in flight.
        self._recent_prefills: deque[dict[str, list[int]]] = deque(
            maxlen=config.max_concurrent_batches
        )

    def bind(self, pool: "BlockPool") -> None:
        self._pool = pool
        self._pins = BlockPins(pool)

    @property
    def has_pinned_blocks(self) -> bool:
        return bool(self._pins)

    def _progress(self, request: "Request") -> _Progress:
        if request.request_id not in self._requests:
            self._requests[request.request_id] = _Progress(request, self._loads)
        return self._requests[request.request_id]

    def match(self, request: "Request", local_tokens: int) -> int | None:
        """Tokens that the pool can add to a local hit, or None to be asked again next step."""
        if not self._has_heard_from_worker:
            return None  # The next step, empty or not, brings the engine's identity.
        database, progress = self._database, self._progress(request)
        if database is None:
            return 0
        if self._loads_in_step and self._is_arriving(request, local_tokens, database.block_size):
            return None  # Were that load to fail, 0.32 would rewind only the request that made it.
        if not progress.may_load or not compat.may_read_pool(request):
            return 0
        # The last token is always computed, for its logits.
        end = (request.num_tokens - 1) // database.block_size * database.block_size
        if min(end, request.num_tokens - request.num_tokens % database.chunk_size) <= local_tokens:
            return 0
        progress.local_tokens = local_tokens
        if progress.lookup is None or progress.lookup.start > local_tokens:
            hashes = list(request.block_hashes)
            progress.lookup = self._lookups.begin(database, local_tokens, end, hashes)
        stored_until = self._lookups.result(progress.lookup)
        return None if stored_until is None else max(0, min(stored_until, end) - local_tokens)

    def _is_arriving(self, request: "Request", local_tokens: int, block_size: int) -> bool:
        """Whether the local hit has blocks that this very step is to load."""
        for span in self._new_loads:
            block = span.start // block_size
            loading = self._requests[span.request_id].request.block_hashes[block]
            if span.start < local_tokens and request.block_hashes[block] == loading:
                return True
        return False

    def admit(self, request: "Request", blocks: "KVCacheBlocks", tokens_to_load: int) -> None:
        progress = self._progress(request)
        progress.lookup = None  # After a preemption the pool is asked afresh.
        self._admitted.add(request.request_id)
        if tokens_to_load:
            start, end = progress.local_tokens, progress.local_tokens + tokens_to_load
            self._new_loads.append(self._span(request, start, end, blocks.get_block_ids()[0]))
            if start <= progress.saved_until:
                progress.saved_until = max(progress.saved_until, end)

    def _span(self, request: "Request", start: int, end: int, block_ids: list[int]) -> Span:
        assert self._database is not None
        chunks = self._database.process_tokens(start, end, request.block_hashes)
        return Span(request.request_id, start, end, [chunk.key for chunk in chunks], block_ids)

    def plan_step(self, step: "SchedulerOutput") -> StepPlan:
        if self._loads_in_step:
            self._recent_prefills.append(
                {
                    request_id: _block_table(step, request_id)
                    for request_id, tokens in step.num_scheduled_tokens.items()
                    if tokens > 1 or request_id in self._admitted
                }
            )
        has_forward = step.total_num_scheduled_tokens > 0
        plan = StepPlan(self._new_loads, self._plan_save(step), has_forward, self._bad_steps_seen)
        self._new_loads, self._admitted = [], set()
        self._lookups.end_step()
        return plan

    def _plan_save(self, step: "SchedulerOutput") -> SaveJob | None:
        """Save each prompt's chunks in the step that completes them.

        That includes a local hit, without which the rest would be of no use to other engines.
        """
        if self._database is None or not self._saves:
            return None
        chunk_size, block_size = self._database.chunk_size, self._database.block_size
        spans: list[Span] = []
        block_ids: list[int] = []
        for request_id, tokens in step.num_scheduled_tokens.items():
            progress = self._requests.get(request_id)
            if progress is None:
                continue
            request = progress.request
            end = min(request.num_computed_tokens + tokens, request.num_prompt_tokens)
            end -= end % chunk_size
            if end <= progress.saved_until:
                continue
            start = progress.saved_until - progress.saved_until % chunk_size
            if not self._pins.has_room:
                progress.deferred_tokens = end - start
                continue
            progress.saved_until, progress.deferred_tokens = end, 0
            table = _block_table(step, request_id)
            spans.append(self._span(request, start, end, table))
            block_ids += table[start // block_size : end // block_size]
        return SaveJob(self._pins.pin(block_ids), spans) if spans else None

    def take_report(self, report: WorkerReport, invalid_blocks: set[int]) -> None:
        self._has_heard_from_worker = True
        self._database = report.database
        for job_id in report.released_saves:
            self._pins.release(job_id)
        if report.bad_steps > self._bad_steps_seen:
            self._bad_steps_seen = report.bad_steps
            self._repair_bad_step(invalid_blocks)
        for request_id in report.failed_requests:
            if progress := self._requests.get(request_id):
                # Offered the same hit again, it would fail for ever; its save mends the pool.
                progress.may_load, progress.saved_until = False, 0

    def _repair_bad_step(self, invalid_blocks: set[int]) -> None:
        """Undo the effects of a forward pass that read blocks which never arrived.

        Those blocks, and all computed from them, are in vLLM's prefix cache already. It evicts
        them only for requests that still run, and on 0.32 not at all.
        """
        for prefills in self._recent_prefills:
            for request_id, table in prefills.items():
                first = next((i for i, block in enumerate(table) if block in invalid_blocks), None)
                if first is not None:
                    self._pool.evict_blocks(set(table[first:]))
                if progress := self._requests.get(request_id):
                    progress.saved_until = 0  # The worker dropped every save of these steps.

    def forget(self, request: "Request") -> None:
        if progress := self._requests.pop(request.request_id, None):
            self._counters.add(dropped_save_tokens=progress.deferred_tokens)
            if progress.lookup is not None:
                progress.lookup.stored_until.cancel()

    def close(self) -> None:
        self._lookups.close()


def _block_table(step: "SchedulerOutput", request_id: str) -> list[int]:
    assert step.kv_connector_block_state is not None
    tables = step.kv_connector_block_state.get_block_ids(request_id)
    assert tables is not None
    return tables[0]
