"""Carries out each step's plan and reports on it. Runs on the model's thread alone."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from vllm.config import VllmConfig

from vllm_kvpool import compat
from vllm_kvpool.compat.weight_calls import Effect, watch_worker
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.device import open_device
from vllm_kvpool.jobs import Span, StepPlan, WorkerReport, WorkerState, count_tokens
from vllm_kvpool.keys.identity import EngineIdentity
from vllm_kvpool.keys.token_database import ChunkedTokenDatabase, default_chunk_size
from vllm_kvpool.log import logger
from vllm_kvpool.metrics import Counters
from vllm_kvpool.pool.directory import private_directory
from vllm_kvpool.pool.launch import meet_pool
from vllm_kvpool.support import has_neighbours
from vllm_kvpool.worker import chunk_format
from vllm_kvpool.worker.layout import PageLayout
from vllm_kvpool.worker.loader import Loaded, Loader
from vllm_kvpool.worker.mover import Mover, skipped
from vllm_kvpool.worker.pace import Pace
from vllm_kvpool.worker.saver import Saver
from vllm_kvpool.worker.token_slots import token_slots

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheConfig


class Runner:
    def __init__(
        self,
        config: VllmConfig,
        cache: "KVCacheConfig",
        settings: ConnectorSettings,
        counters: Counters,
    ) -> None:
        assert config.kv_transfer_config is not None
        self._config = config
        self._role = config.kv_transfer_config
        self._cache = cache
        self._settings = settings
        self._counters = counters
        self._database: ChunkedTokenDatabase | None = None
        self._movers: list[Mover] = []
        self._plan = StepPlan()
        self._keys_are_current = False
        self._before_forward: object = None
        self._loads: list[tuple[Span, Future[Loaded | None]]] = []
        self._saves: dict[int, Future[None]] = {}
        self._invalid_blocks: set[int] = set()
        self._failed_requests: list[str] = []
        self._bad_steps = 0
        self._reported: WorkerState | None = None

    def register(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._has_neighbours = has_neighbours(self._config)
        (group,) = self._cache.kv_cache_groups
        block_size, settings = compat.block_size(group), self._settings
        # Layers that share KV are the same view under another name.
        names = {kv_caches[name].data_ptr(): name for name in group.layer_names}.values()
        self._layers = {name: kv_caches[name] for name in names}  # Keeps their memory alive.
        layout = PageLayout.from_tensors(self._layers, self._cache.num_blocks, block_size)
        device = next(iter(self._layers.values())).device
        storage = {
            "format": chunk_format.VERSION,
            "device": device.type,
            "pages": list(zip(names, layout.byte_orders, strict=True)),
        }
        self._identity = EngineIdentity(self._config, storage, private_directory() / "digests")
        chunk_size = settings.chunk_size or default_chunk_size(block_size, layout.block_bytes)
        modules = self._config.compilation_config.static_forward_context
        slots = token_slots(self._layers, modules, self._cache.num_blocks)
        self._unnamed = ChunkedTokenDatabase(
            "", block_size, chunk_size, settings.cache_prefix, has_partial_blocks=bool(slots)
        )
        self._format = chunk_format.ChunkFormat(layout, chunk_size, slots or ())
        self._device = open_device(device)
        self._pace = Pace(self._device)
        watch_worker(self._around_worker_call)
        meet_pool(settings)
        self._share()
        if device.type == "cpu":
            self.start()

    def _share(self) -> None:
        """Only while the cache holds no KV of other weights."""
        is_private = self._identity.is_private
        if is_private and self._role.kv_role != "kv_both":
            return  # Nobody would read what it saved, or save what it looked for.
        self._database = replace(self._unnamed, identity=self._identity.digest())
        remark = ", for this engine alone" if is_private else ""
        logger.info("KV pool: chunks are named %s*%s", self._database.namespace, remark)

    @contextmanager
    def _around_worker_call(self, name: str, effect: Effect) -> Iterator[None]:
        if self._database is not None:
            self.drain()
        if effect is Effect.KEEPS_WEIGHTS:
            yield
            return
        if self._database is not None:
            logger.warning(
                "KV pool: %s can change the weights, so the pool is left alone until the prefix "
                "cache has been reset.",
                name,
            )
        self._database = None
        self._loads = [(span, skipped()) for span, _ in self._loads]  # They brought old KV.
        with self._identity.changing(effect):
            yield

    def start(self) -> None:
        """Start the threads. Not before vLLM has captured its graphs, which pinning would break."""
        if self._movers:
            return
        shared = (self._format, self._device, self._counters, self._settings)
        if self._role.is_kv_consumer:
            self._loader = Loader(*shared)
            self._movers.append(self._loader)
        if self._role.is_kv_producer or self._settings.save_decode_cache:
            self._saver = Saver(*shared)
            self._movers.append(self._saver)

    def begin_step(self, plan: StepPlan) -> None:
        self.start()
        # A neighbour may go on loading the old weights' KV, which we would then save.
        if self._database is None and plan.cache_was_empty and not self._has_neighbours:
            self._share()
        self._plan = plan
        self._keys_are_current = self._database is not None and (
            self._database.identity == plan.identity
        )
        if self._settings.load_async and (plan.loads or self._loads):
            self._loader.model_is_idle = not plan.tokens
        if plan.wants_report:
            self._reported = None
        if plan.loads or plan.has_prefill:
            # Earlier work may still write to the blocks; this step's forward pass cannot.
            self._before_forward = self._device.mark()

    def start_loads(self) -> None:
        spans, self._plan.loads = self._plan.loads, []
        if self._settings.load_async:
            self._loads += [(span, self._load([span])) for span in spans]
        elif spans:
            self._bad_steps += not self._settle(spans, self._load(spans).result())
            self._before_forward = self._device.mark()  # Or the load would count as prefill.

    def _load(self, spans: list[Span]) -> Future[Loaded | None]:
        if not self._keys_are_current:
            return skipped()
        compute_seconds = self._pace.compute_seconds(count_tokens(spans))
        return self._loader.submit(spans, self._before_forward, compute_seconds)

    def _settle(self, spans: list[Span], loaded: Loaded | None) -> bool:
        """The one exit of every load. True if all arrived."""
        block_size, failures = self._format.block_size, len(self._failed_requests)
        good_until, seconds = loaded or ([span.start for span in spans], 0)
        for span, end in zip(spans, good_until, strict=True):
            self._counters.add(loaded_tokens=end - span.start, failed_load_tokens=span.end - end)
            if end < span.end:
                self._invalid_blocks.update(span.blocks(block_size, end))
                self._failed_requests.append(span.request_id)
        if all_arrived := len(self._failed_requests) == failures:
            self._pace.add_load(count_tokens(spans), seconds)
        return all_arrived

    def start_saves(self) -> None:
        plan, self._plan = self._plan, replace(self._plan, saves=[], used_prefixes=[])
        after_forward = self._device.mark() if plan.saves or plan.has_prefill else None
        if plan.has_prefill:
            self._pace.add_step(plan.tokens, self._before_forward, after_forward)
        # Until the scheduler has repaired a bad step, any request may have read its garbage.
        is_sound = self._keys_are_current and plan.bad_steps_seen == self._bad_steps
        for job in plan.saves:
            self._saves[job.id] = (
                self._saver.submit(job.spans, after_forward, job.is_urgent)
                if is_sound
                else skipped()
            )
        if plan.used_prefixes and is_sound:
            self._movers[-1].refresh(plan.used_prefixes)

    def take_finished_loads(self) -> set[str]:
        finished = set()
        while self._loads and self._loads[0][1].done():  # They end in order.
            span, future = self._loads.pop(0)
            self._settle([span], future.result())
            finished.add(span.request_id)
        return finished

    def take_invalid_blocks(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def take_report(self) -> WorkerReport | None:
        released = [job_id for job_id, future in self._saves.items() if future.done()]
        state = WorkerState(
            self._database, self._has_neighbours, self._bad_steps, self._pace.slow_load_rate
        )
        if not (released or self._failed_requests or state != self._reported):
            return None
        for job_id in released:
            del self._saves[job_id]
        report = WorkerReport(state, released, self._failed_requests)
        self._failed_requests, self._reported = [], state
        return report

    def drain(self) -> None:
        """Return once no copy touches the KV cache."""
        for mover in self._movers:
            mover.lane.drain()

    def close(self) -> None:
        # Saves first: an engine that exits has only seconds to flush them.
        for mover in reversed(self._movers):
            mover.lane.close()
