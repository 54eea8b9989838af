"""Decides each step's loads and saves. Runs on the scheduler's thread alone."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig

from vllm_kvpool import compat, metrics
from vllm_kvpool.compat.cache_groups import CacheGroup
from vllm_kvpool.compat.weight_calls import watch_engine
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.controls import read_controls
from vllm_kvpool.jobs import Load, StepPlan, WorkerReport
from vllm_kvpool.metrics import Counters
from vllm_kvpool.scheduler import hand_off
from vllm_kvpool.scheduler.adapters import AdapterNames
from vllm_kvpool.scheduler.async_loads import AsyncLoads
from vllm_kvpool.scheduler.catalog import Catalog
from vllm_kvpool.scheduler.hits import Hits
from vllm_kvpool.scheduler.introduction import describe_engine
from vllm_kvpool.scheduler.loads import Loads
from vllm_kvpool.scheduler.open_saves import OpenSaves
from vllm_kvpool.scheduler.pins import BlockPins
from vllm_kvpool.scheduler.progress import Progress, block_tables
from vllm_kvpool.scheduler.resume_points import ResumePoints
from vllm_kvpool.scheduler.saves import Saves
from vllm_kvpool.scheduler.sync_loads import SyncLoads
from vllm_kvpool.scheduler.workers import Workers

if TYPE_CHECKING:
    from vllm.distributed.kv_events import KVCacheEvent
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

# A neighbour that is still looking up holds our hit back too. An idle step takes a millisecond.
_NEIGHBOUR_LOOKUP_STEPS = 1000
# So that a load outlasts a short wait for something else, such as an encoder.
_UNUSED_LOAD_STEPS = 1000


class Planner:
    def __init__(
        self,
        config: VllmConfig,
        groups: list[CacheGroup],
        settings: ConnectorSettings,
        counters: Counters,
    ) -> None:
        assert config.kv_transfer_config is not None
        self._config = config
        self._groups = groups
        self._settings = settings
        self._is_loader = settings.loads(config.kv_transfer_config.kv_role)
        self._is_saver = settings.saves(config.kv_transfer_config.kv_role)
        self._may_load_in_step = self._is_loader and (
            settings.use_layerwise or not settings.load_async
        )
        self._counters = counters
        prefetches = compat.is_on_one_host(config) and settings.read_in_place
        self._hits = Hits(settings, counters, prefetches)
        self._adapters = AdapterNames(config.lora_config) if config.lora_config else None
        self._steps_in_flight = config.max_concurrent_batches
        self._is_alone_in_stepping = config.parallel_config.data_parallel_size == 1
        self._worker_count = config.parallel_config.world_size
        self._loads = Loads(self._worker_count, counters)
        self._requests: dict[str, Progress] = {}
        self._unfinished: set[str] = set()
        self._new_loads: list[Load] = []
        self._needs_new_loads = False
        self._admitted: set[str] = set()
        self._cache_is_empty = True

    def bind(self, manager: "KVCacheManager") -> None:
        settings = self._settings
        catalog_of = partial(Catalog.of, self._config, self._groups, manager, settings.cache_prefix)
        self._workers = Workers(self._worker_count, catalog_of)
        self._pins = BlockPins(manager.block_pool, self._workers)
        self._open_saves = OpenSaves(manager, self._worker_count)
        kinds = (self._is_saver, settings.save_decode_cache)
        self._saves = Saves(*kinds, self._pins, ResumePoints(manager), self._open_saves)
        self._async_loads = AsyncLoads(manager, self._pins)
        self._sync_loads = SyncLoads(manager.block_pool, self._steps_in_flight)
        compat.intercept_prefix_cache_reset(manager, self._reset_prefix_cache)
        watch_engine(self.expect_news)

    def expect_news(self) -> None:
        """The weights may change, so admit no request before the workers have reported."""
        self._workers.expect_news()

    def _reset_prefix_cache(self, reset: Callable[[], bool]) -> bool:
        self._async_loads.undo_all()
        with self._pins.lifted():
            is_reset = reset()
        self._cache_is_empty |= is_reset
        if self._workers.catalog is None or self._workers.stale_adapters:
            self.expect_news()
        return is_reset

    @property
    def has_pinned_blocks(self) -> bool:
        return bool(self._pins)

    @property
    def awaits_worker(self) -> bool:
        return bool(self._pins or self._open_saves or self._async_loads.any_in_flight)

    def _progress(self, request: "Request") -> Progress:
        if request.request_id not in self._requests:
            # Hand-offs are a neighbour's business, and vLLM raises if two connectors answer one.
            is_alone = not self._workers.has_neighbours
            controls = read_controls(request.kv_transfer_params)
            may_load = self._is_loader and not controls.skip_load
            outgoing = is_alone and self._is_saver and hand_off.is_outgoing(request)
            incoming = is_alone and may_load and hand_off.is_incoming(request)
            uses_tail = outgoing or incoming or not self._settings.discard_partial_chunks
            self._requests[request.request_id] = Progress(
                request, may_load, outgoing, incoming, uses_tail, controls.most_saved_tokens
            )
        return self._requests[request.request_id]

    def greet(self, request: "Request") -> None:
        """Start its lookup, if its keys are known already. An adapter's are not."""
        self._unfinished.add(request.request_id)
        if self._workers.have_reported and self._workers.catalog and not request.lora_request:
            self._hits.greet(self._progress(request), self._workers.catalog)

    def match(self, request: "Request", local_tokens: int) -> int | None:
        """Tokens that the pool can add to a local hit, or None to be asked again next step."""
        if not self._workers.have_reported:
            return None  # The next step, empty or not, brings the engine's identity.
        catalog, progress = self._workers.catalog, self._progress(request)
        progress.local_tokens = local_tokens
        if self._adapters and request.lora_request and progress.adapter is None:
            progress.adapter = self._adapters.name(request)
            if progress.adapter is None:
                return None
        if catalog is None:
            return 0
        if self._loads.may_spoil(request, local_tokens, catalog.block_size):
            return None
        if progress.adapter in self._workers.stale_adapters:
            return 0
        tokens = self._hits.offer(progress, catalog, local_tokens)
        progress.loads_in_step = bool(tokens and self._suits_the_step(progress, tokens))
        if tokens and self._new_loads and progress.loads_in_step != self._needs_new_loads:
            return None  # A step waits for all its loads or for none.
        return tokens

    def loads_in_step(self, request: "Request") -> bool:
        """Of the tokens that it was last offered."""
        return self._progress(request).loads_in_step

    def _suits_the_step(self, progress: Progress, tokens: int) -> bool:
        """Unless told to, load only where no other request waits for it, nor the network."""
        if not (self._may_load_in_step and compat.can_sample_again(progress.request)):
            return False
        is_alone = len(self._unfinished) == 1 and not self._workers.has_neighbours
        return not self._settings.load_async or (is_alone and tokens <= progress.offer.near)

    def admit(self, request: "Request", blocks: "KVCacheBlocks", tokens_to_load: int) -> None:
        progress, catalog = self._progress(request), self._workers.catalog
        self._hits.admit(progress, tokens_to_load)
        self._admitted.add(request.request_id)
        self._async_loads.leave(request)
        end = progress.local_tokens + tokens_to_load
        if progress.is_incoming:
            progress.is_incoming = False
            is_whole = catalog and end >= catalog.hand_off_end(request.num_prompt_tokens)
            self._counters.add(hand_offs=1, missed_hand_offs=int(not is_whole))
            progress.has_refreshed = bool(is_whole)  # By prefill.
        if tokens_to_load:
            self._needs_new_loads = progress.loads_in_step
            if not progress.loads_in_step:
                self._async_loads.begin(request)
            assert catalog is not None
            tables = blocks.get_block_ids()
            self._new_loads.append(self._loads.plan(progress, catalog, tables, tokens_to_load))
            if progress.local_tokens <= progress.saved_until:
                progress.saved_until = max(progress.saved_until, end)

    def plan_step(self, step: "SchedulerOutput") -> StepPlan:
        workers = self._workers
        if self._may_load_in_step or workers.has_neighbours:
            prefills = [
                block_tables(step, request_id)[0]
                for request_id, tokens in step.num_scheduled_tokens.items()
                if tokens > 1 or request_id in self._admitted
            ]
            self._sync_loads.add_step(step.has_sync_kv_loads, prefills)
        plan = StepPlan(
            self._new_loads,
            self._needs_new_loads,
            tokens=step.total_num_scheduled_tokens,
            has_prefill=_has_prefill(step),
            only_loads_wait=self._is_alone_in_stepping and self._async_loads.cover(self._requests),
            wants_report=not workers.have_reported,
            cache_was_empty=self._cache_is_empty,
            premises=workers.premises,
        )
        if self._adapters:
            running = filter(None, map(self._requests.get, step.num_scheduled_tokens))
            plan.adapters = {progress.adapter for progress in running if progress.adapter}
        if workers.catalog:
            # A worker knows when its own load has failed, but not when another's has.
            is_alone = self._worker_count == 1 and not workers.has_neighbours
            is_in_doubt = not is_alone and self._sync_loads.any_in_flight
            self._saves.add_to(plan, step, self._requests, workers.catalog, is_in_doubt)
        self._cache_is_empty &= not self._admitted
        self._new_loads, self._needs_new_loads, self._admitted = [], False, set()
        patience = _NEIGHBOUR_LOOKUP_STEPS if workers.has_neighbours else self._steps_in_flight
        is_busy = plan.tokens > 0 or self.awaits_worker
        self._hits.end_step(is_busy, patience)
        for request_id in self._async_loads.end_step(is_busy, _UNUSED_LOAD_STEPS):
            self._requests[request_id].give_up_loading()
        paused = {work: work in workers.paused for work in ("loads", "saves")}
        self._counters.set_levels(
            "breaker_open", {"lookups": not self._hits.lookups.is_up} | paused
        )
        return plan

    def take_output(self, output: "KVConnectorOutput") -> None:
        self._async_loads.arrive(output.finished_recving or ())
        if output.invalid_block_ids:
            self._sync_loads.repair(output.invalid_block_ids)
        if isinstance(report := output.kv_connector_worker_meta, WorkerReport):
            self._take_report(report)

    def take_events(self) -> list["KVCacheEvent"]:
        return self._open_saves.take_events()

    def _take_report(self, report: WorkerReport) -> None:
        catalog = self._workers.catalog
        if self._workers.take(report.states):
            for each in self._requests.values():
                each.save_afresh()
                if self._workers.catalog is not catalog:
                    self._hits.leave(each)
        if (new := self._workers.catalog) is not None and new is not catalog:
            facts, prefix = self._workers.facts, self._settings.cache_prefix
            self._hits.lookups.introduce(describe_engine(self._config, new, prefix, facts))
        self._hits.policy.take_rates(self._workers.slow_rates)
        for job_id in report.released_saves:
            self._pins.take_report(job_id)
        self._open_saves.settle(report.ended_saves)
        self._loads.settle(report.ended_loads)

    def finish(self, request: "Request") -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of a hand-off whose save is on its way."""
        self._unfinished.discard(request.request_id)
        self._async_loads.leave(request)
        if self._adapters:
            self._adapters.forget(request)
        progress, catalog = self._requests.pop(request.request_id, None), self._workers.catalog
        if progress is None:
            return None
        self._counters.add(metrics.BACKLOG, dropped_save_tokens=progress.deferred_tokens)
        self._hits.leave(progress)
        if catalog is None:
            return None
        self._saves.finish(progress, catalog)
        is_saved = 0 < progress.storable_prompt(catalog) <= progress.saved_until
        if progress.is_outgoing and is_saved and self._hits.lookups.is_up:
            return hand_off.receipt(catalog)
        return None

    def close(self) -> None:
        self._hits.lookups.close()
        if self._adapters:
            self._adapters.close()


def _has_prefill(step: "SchedulerOutput") -> bool:
    drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
    return bool(step.total_num_scheduled_tokens - drafts > len(step.num_scheduled_tokens))
