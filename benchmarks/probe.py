"""Reads our connector in vLLM's worker. It would take a worker extension for a trainer's."""

from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.worker.gpu_worker import Worker


class ProbedWorker(Worker):
    def kvpool_totals(self) -> dict[str, int]:
        connector: Any = get_kv_transfer_group()
        for mover in connector._runner._movers:
            mover.await_pinning()  # It queues behind any saves.
        return dict(connector.counters.totals())
