"""Carries out each step's plan and reports on it. Runs on the model's thread alone."""

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import VllmConfig

from vllm_kvpool import compat
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.device import open_device
from vllm_kvpool.jobs import Span, StepPlan, WorkerReport
from vllm_kvpool.keys.identity import engine_identity
from vllm_kvpool.keys.token_database import ChunkedTokenDatabase, default_chunk_size
from vllm_kvpool.log import logger
from vllm_kvpool.metrics import Counters
from vllm_kvpool.pool.directory import private_directory
from vllm_kvpool.pool.launch import meet_pool
from vllm_kvpool.worker import chunk_format
from vllm_kvpool.worker.layout import PageLayout
from vllm_kvpool.worker.loader import Loader
from vllm_kvpool.worker.mover import Mover
from vllm_kvpool.worker.saver import Saver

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
        self._config = config
        self._cache = cache
        self._settings = settings
        self._counters = counters
        self._database: ChunkedTokenDatabase | None = None
        self._movers: list[Mover] = []
        self._plan = StepPlan()
        self._before_forward: object = None
        self._loads: list[tuple[Span, Future[list[int] | None]]] = []
        self._saves: dict[int, Future[None]] = {}
        self._invalid_blocks: set[int] = set()
        self._failed_requests: list[str] = []
        self._bad_steps = 0
        self._has_news = True

    def register(self, kv_caches: dict[str, torch.Tensor]) -> None:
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
        identity = engine_identity(self._config, storage, private_directory() / "digests")
        chunk_size = settings.chunk_size or default_chunk_size(block_size, layout.block_bytes)
        database = ChunkedTokenDatabase(
            identity or "", block_size, chunk_size, settings.cache_prefix
        )
        self._database = database if identity else None
        self._format = chunk_format.ChunkFormat(layout, chunk_size)
        self._device = open_device(device)
        compat.before_weights_change(self._stop_sharing)
        meet_pool(settings)
        if identity:
            logger.info("KV pool: chunks are named %s*", database.namespace)
        if device.type == "cpu":
            self.start()

    def start(self) -> None:
        """Start the threads. Not before vLLM has captured its graphs, which pinning would break."""
        if self._movers:
            return
        role = self._config.kv_transfer_config
        assert role is not None
        shared = (self._format, self._device, self._counters, self._settings)
        if role.is_kv_consumer:
            self._loader = Loader(*shared)
            self._movers.append(self._loader)
        if role.is_kv_producer:
            self._saver = Saver(*shared)
            self._movers.append(self._saver)

    def begin_step(self, plan: StepPlan) -> None:
        self.start()
        self._plan = plan
        if self._settings.load_async and (plan.loads or self._loads):
            self._loader.model_is_idle = not plan.has_forward
        if plan.loads:
            # Earlier work may still write to the blocks; this step's forward pass cannot.
            self._before_forward = self._device.mark()

    def start_loads(self) -> None:
        spans, self._plan.loads = self._plan.loads, []
        if self._settings.load_async:
            self._loads += [(span, self._load([span])) for span in spans]
        elif spans and not self._settle(spans, self._load(spans).result()):
            self._bad_steps += 1

    def _load(self, spans: list[Span]) -> Future[list[int] | None]:
        if self._database is None:
            return _skipped()
        return self._loader.submit(spans, self._before_forward)

    def _settle(self, spans: list[Span], good_until: list[int] | None) -> bool:
        """The one exit of every load. True if all arrived."""
        block_size, failures = self._format.block_size, len(self._failed_requests)
        for span, end in zip(spans, good_until or [span.start for span in spans], strict=True):
            self._counters.add(loaded_tokens=end - span.start, failed_load_tokens=span.end - end)
            if end < span.end:
                self._invalid_blocks.update(
                    span.block_ids[end // block_size : span.end // block_size]
                )
                self._failed_requests.append(span.request_id)
        return len(self._failed_requests) == failures

    def start_saves(self) -> None:
        job, self._plan.save = self._plan.save, None
        if job is None:
            return
        # Until the scheduler has repaired a bad step, any request may have read its garbage.
        if self._database is None or self._plan.bad_steps_seen < self._bad_steps:
            self._saves[job.id] = _skipped()
        else:
            self._saves[job.id] = self._saver.submit(job.spans, self._device.mark())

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
        if not (released or self._failed_requests or self._has_news):
            return None
        for job_id in released:
            del self._saves[job_id]
        report = WorkerReport(self._database, released, self._failed_requests, self._bad_steps)
        self._failed_requests, self._has_news = [], False
        return report

    def _stop_sharing(self) -> None:
        if self._database is not None:
            logger.warning("KV pool: the weights are changing, so this engine stops sharing KV.")
            self._database, self._has_news = None, True
            self.drain()

    def drain(self) -> None:
        """Return once no copy touches the KV cache."""
        for mover in self._movers:
            mover.lane.drain()

    def close(self) -> None:
        # Saves first: an engine that exits has only seconds to flush them.
        for mover in reversed(self._movers):
            mover.lane.close()


def _skipped() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(None)
    return future
