"""vLLM's connector hooks, each handing over to the scheduler side or the worker side."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from vllm_kvpool import compat
from vllm_kvpool.compat.cache_groups import cache_groups
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.jobs import StepPlan, WorkerReport
from vllm_kvpool.log import logger
from vllm_kvpool.metrics import Counters, PoolMetrics, PoolStats
from vllm_kvpool.scheduler.planner import Planner
from vllm_kvpool.support import adapt, refuse_unsupported, warn_about_environment
from vllm_kvpool.worker.runner import Runner

if TYPE_CHECKING:
    from vllm.distributed.kv_events import KVCacheEvent
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request


def _read_settings(config: VllmConfig) -> tuple[ConnectorSettings, list[str]]:
    assert config.kv_transfer_config is not None
    return ConnectorSettings.read(
        config.kv_transfer_config.kv_connector_extra_config,
        local_ranks=config.parallel_config.local_world_size,
        tensor_size=config.parallel_config.tensor_parallel_size,
    )


class KVPoolConnector(KVConnectorBase_V1, SupportsHMA):
    """Saves the KV of prompts to a Mooncake pool, and loads it in place of computing it."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: "KVCacheConfig"
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = self._kv_transfer_config
        settings, notes = _read_settings(vllm_config)
        groups = cache_groups(vllm_config, kv_cache_config)
        refuse_unsupported(vllm_config, groups, settings)
        settings = adapt(vllm_config, groups, settings, says_so=role is KVConnectorRole.SCHEDULER)
        self._settings = settings
        self.counters = Counters()
        if role is KVConnectorRole.WORKER:
            self._runner = Runner(
                vllm_config, groups, kv_cache_config.num_blocks, settings, self.counters
            )
            return
        if transfer.kv_load_failure_policy != "recompute":
            # The scheduler reads this after it has built its connector.
            transfer.kv_load_failure_policy = "recompute"
            logger.info("KV pool: set kv_load_failure_policy=recompute, so no request fails.")
        for note in notes:
            logger.info("KV pool: %s", note)
        warn_about_environment()
        self._planner = Planner(vllm_config, groups, settings, self.counters)

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        # vLLM asks before it loads the model, so a bad option is reported early.
        ConnectorSettings.read(extra_config)
        return False  # A step that replays a full graph loads all its layers first.

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Heads can be stored apart only if each is one run of bytes."""
        settings, _ = _read_settings(vllm_config)
        return "LBHNC" if settings.store_tp_size else None

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def has_unordered_loads(self) -> bool:
        """vLLM then preempts no request in mid-step, where it would miss that a load has failed."""
        return self._settings.loads(self._kv_transfer_config.kv_role)

    @property
    def supports_transfer_polling(self) -> bool:
        return self._settings.load_async

    def get_kv_connector_stats(self) -> PoolStats | None:
        return self.counters.take_new()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> PoolStats:
        return PoolStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> PoolMetrics:
        return PoolMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def shutdown(self) -> None:
        (self._runner if self.role is KVConnectorRole.WORKER else self._planner).close()

    # Scheduler side

    def bind_kv_cache_manager(self, kv_cache_manager: "KVCacheManager") -> None:
        self._planner.bind(kv_cache_manager)

    def on_new_request(self, request: "Request") -> None:
        # Clients can put anything here, and with a connector vLLM 0.36 takes it for a dict.
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None
        self._planner.greet(request)

    def may_load_async(self, request: "Request") -> bool:
        return self._settings.load_async and self._settings.loads(self._kv_transfer_config.kv_role)

    def get_num_new_matched_tokens(
        self, request: "Request", num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._planner.match(request, num_computed_tokens)
        return tokens, bool(tokens) and not self._planner.loads_in_step(request)

    def update_state_after_alloc(
        self, request: "Request", blocks: "KVCacheBlocks", num_external_tokens: int
    ) -> None:
        self._planner.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: "SchedulerOutput") -> StepPlan:
        return self._planner.plan_step(scheduler_output)

    def update_connector_output(self, connector_output: "KVConnectorOutput") -> None:
        self._planner.take_output(connector_output)

    def request_finished(
        self, request: "Request", block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._planner.finish(request)  # Saves pin their own blocks.

    request_finished_all_groups = request_finished

    def take_events(self) -> list["KVCacheEvent"]:
        return self._planner.take_events()

    def has_pending_block_frees(self) -> bool:
        return self._planner.has_pinned_blocks

    def has_pending_push_work(self) -> bool:
        """Reports travel only with steps, so an idle or pausing engine must step until the last."""
        return self._planner.awaits_worker

    def reset_cache(self) -> bool:
        """Removes nothing: other engines use these chunks, and new weights get new keys."""
        return True

    # Worker side

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._runner.register(kv_caches)

    def on_kv_cache_ready(self) -> None:
        self._runner.start()

    def unregister_kv_caches(self) -> None:
        self._runner.drain()

    def bind_connector_metadata(self, connector_metadata: KVConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        assert isinstance(connector_metadata, StepPlan)
        self._runner.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._runner.start_loads(compat.runs_layer_hooks(forward_context))

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._runner.hooks.reach(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any
    ) -> None:
        """Nothing to do: all layers are saved together, after the forward pass."""

    def wait_for_save(self) -> None:
        self._runner.start_saves()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        finished, failed = self._runner.take_finished_loads()
        return KVConnectorTransferResults(finished_recving=finished, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._runner.take_invalid_blocks()

    def build_connector_worker_meta(self) -> WorkerReport | None:
        return self._runner.take_report()
