"""Reads our connector in vLLM's worker. It would take a worker extension for a trainer's."""

from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms import current_platform

if TYPE_CHECKING or not current_platform.is_cpu():
    from vllm.v1.worker.gpu_worker import Worker
else:
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker


class ProbedWorker(Worker):
    def kvpool_totals(self) -> dict[str, int]:
        connector: Any = get_kv_transfer_group()
        for mover in connector._runner._movers:
            mover.await_pinning()  # It queues behind any saves.
        return dict(connector.counters.totals())
