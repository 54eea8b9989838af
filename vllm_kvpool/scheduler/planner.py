"""Decides each step's loads and saves. Runs on the scheduler's thread alone."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig

from vllm_kvpool import compat
from vllm_kvpool.compat.weight_calls import watch_engine
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.jobs import Span, StepPlan, WorkerReport, WorkerState
from vllm_kvpool.metrics import Counters
from vllm_kvpool.scheduler import hand_off
from vllm_kvpool.scheduler.async_loads import AsyncLoads
from vllm_kvpool.scheduler.hits import Hits
from vllm_kvpool.scheduler.pins import BlockPins
from vllm_kvpool.scheduler.progress import Progress, block_table
from vllm_kvpool.scheduler.saves import Saves
from vllm_kvpool.scheduler.sync_loads import SyncLoads

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

# A neighbour that is still looking up holds our hit back too. An idle step takes a millisecond.
_NEIGHBOUR_LOOKUP_STEPS = 1000


class Planner:
    def __init__(self, config: VllmConfig, settings: ConnectorSettings, counters: Counters):
        assert config.kv_transfer_config is not None
        self._loads = config.kv_transfer_config.is_kv_consumer
        self._settings = settings
        self._is_saver = config.kv_transfer_config.is_kv_producer or settings.save_decode_cache
        self._loads_in_step = self._loads and not settings.load_async
        self._counters = counters
        self._hits = Hits(settings)
        self._steps_in_flight = config.max_concurrent_batches
        self._has_heard_from_worker = False
        self._worker = WorkerState(database=None)
        self._requests: dict[str, Progress] = {}
        self._new_loads: list[Span] = []
        self._admitted: set[str] = set()
        self._cache_is_empty = True

    def bind(self, manager: "KVCacheManager") -> None:
        self._pins = BlockPins(manager.block_pool)
        self._saves = Saves(self._is_saver, self._settings.save_decode_cache, self._pins)
        self._async_loads = AsyncLoads(manager, self._pins)
        self._sync_loads = SyncLoads(manager.block_pool, self._steps_in_flight)
        compat.intercept_prefix_cache_reset(manager, self._reset_prefix_cache)
        watch_engine(self.expect_news)

    def expect_news(self) -> None:
        """The weights may change, so admit no request before the worker has reported."""
        self._has_heard_from_worker = False

    def _reset_prefix_cache(self, reset: Callable[[], bool]) -> bool:
        self._async_loads.undo_all()
        with self._pins.lifted():
            is_reset = reset()
        self._cache_is_empty |= is_reset
        if self._worker.database is None:
            self.expect_news()
        return is_reset

    @property
    def has_pinned_blocks(self) -> bool:
        return bool(self._pins)

    @property
    def awaits_worker(self) -> bool:
        return self.has_pinned_blocks or self._async_loads.any_in_flight

    def _progress(self, request: "Request") -> Progress:
        if request.request_id not in self._requests:
            # Hand-offs are a neighbour's business, and vLLM raises if two connectors answer one.
            is_alone = not self._worker.has_neighbours
            outgoing = is_alone and self._is_saver and hand_off.is_outgoing(request)
            incoming = is_alone and self._loads and hand_off.is_incoming(request)
            uses_tail = outgoing or incoming or not self._settings.discard_partial_chunks
            progress = Progress(request, self._loads, outgoing, incoming, uses_tail)
            self._requests[request.request_id] = progress
        return self._requests[request.request_id]

    def match(self, request: "Request", local_tokens: int) -> int | None:
        """Tokens that the pool can add to a local hit, or None to be asked again next step."""
        if not self._has_heard_from_worker:
            return None  # The next step, empty or not, brings the engine's identity.
        database, progress = self._worker.database, self._progress(request)
        progress.local_tokens = local_tokens
        if database is None:
            return 0
        if self._loads_in_step and self._is_arriving(request, local_tokens, database.block_size):
            return None  # Were that load to fail, 0.32 would rewind only the request that made it.
        return self._hits.offer(progress, database, local_tokens)

    def _is_arriving(self, request: "Request", local_tokens: int, block_size: int) -> bool:
        """Whether the local hit has blocks that this very step is to load."""
        for span in self._new_loads:
            block = slice(span.start // block_size, span.start // block_size + 1)
            loading = self._requests[span.request_id].request.block_hashes[block]
            if span.start < local_tokens and request.block_hashes[block] == loading:
                return True
        return False

    def admit(self, request: "Request", blocks: "KVCacheBlocks", tokens_to_load: int) -> None:
        progress = self._progress(request)
        progress.lookup = None  # After a preemption the pool is asked afresh.
        self._admitted.add(request.request_id)
        self._async_loads.leave(request)
        self._counters.add(declined_load_tokens=progress.declined_tokens)
        progress.declined_tokens = 0
        if progress.is_incoming:
            progress.is_incoming, database = False, self._worker.database
            end = progress.local_tokens + tokens_to_load
            is_whole = database and end >= database.hand_off_end(request.num_prompt_tokens)
            self._counters.add(hand_offs=1, missed_hand_offs=int(not is_whole))
            progress.has_refreshed = bool(is_whole)  # By prefill.
        if tokens_to_load:
            self._hits.policy.note_load()
            if not self._loads_in_step:
                self._async_loads.begin(request)
            start, end = progress.local_tokens, progress.local_tokens + tokens_to_load
            assert self._worker.database is not None
            table = blocks.get_block_ids()[0]
            self._new_loads.append(progress.span(self._worker.database, start, end, table))
            if start <= progress.saved_until:
                progress.saved_until = max(progress.saved_until, end)

    def plan_step(self, step: "SchedulerOutput") -> StepPlan:
        if self._loads_in_step or self._worker.has_neighbours:
            prefills = [
                block_table(step, request_id)
                for request_id, tokens in step.num_scheduled_tokens.items()
                if tokens > 1 or request_id in self._admitted
            ]
            self._sync_loads.add_step(step.has_sync_kv_loads, prefills)
        plan = StepPlan(
            self._new_loads,
            tokens=step.total_num_scheduled_tokens,
            has_prefill=step.total_num_scheduled_tokens > len(step.num_scheduled_tokens),
            wants_report=not self._has_heard_from_worker,
            cache_was_empty=self._cache_is_empty,
            bad_steps_seen=self._worker.bad_steps,
        )
        if database := self._worker.database:
            plan.identity = database.identity
            # Our worker knows when its own load has failed, but not when a neighbour's has.
            is_in_doubt = self._worker.has_neighbours and self._sync_loads.any_in_flight
            self._saves.add_to(plan, step, self._requests, database, is_in_doubt)
        self._cache_is_empty &= not self._admitted
        self._new_loads, self._admitted = [], set()
        patience = _NEIGHBOUR_LOOKUP_STEPS if self._worker.has_neighbours else self._steps_in_flight
        self._hits.end_step(plan.tokens > 0 or self.awaits_worker, patience)
        return plan

    def take_output(self, output: "KVConnectorOutput") -> None:
        self._async_loads.arrive(output.finished_recving or ())
        if output.invalid_block_ids:
            self._sync_loads.repair(output.invalid_block_ids)
        if isinstance(report := output.kv_connector_worker_meta, WorkerReport):
            self._take_report(report)

    def _take_report(self, report: WorkerReport) -> None:
        if report.state.database != self._worker.database:
            for each in self._requests.values():
                each.lookup, each.saved_until = None, 0
        if report.state.bad_steps > self._worker.bad_steps:
            for each in self._requests.values():
                each.saved_until = 0  # The worker dropped every save of those steps.
        self._has_heard_from_worker, self._worker = True, report.state
        self._hits.policy.take_rate(report.state.slow_load_rate)
        for job_id in report.released_saves:
            self._pins.release(job_id)
        for request_id in report.failed_requests:
            if progress := self._requests.get(request_id):
                # Offered the same hit again, it would fail for ever; its save mends the pool.
                progress.may_load, progress.saved_until = False, 0

    def finish(self, request: "Request") -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of a hand-off whose save is on its way."""
        self._async_loads.leave(request)
        progress, database = self._requests.pop(request.request_id, None), self._worker.database
        if progress is None:
            return None
        self._counters.add(dropped_save_tokens=progress.deferred_tokens)
        if progress.lookup is not None:
            progress.lookup.stored_until.cancel()
        if database is None:
            return None
        self._saves.finish(progress, database)
        is_saved = 0 < progress.storable_prompt(database) <= progress.saved_until
        if progress.is_outgoing and is_saved and self._hits.lookups.is_up:
            return hand_off.receipt(database)
        return None

    def close(self) -> None:
        self._hits.lookups.close()
