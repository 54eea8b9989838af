"""Naming each request's LoRA adapter by its files, off the scheduler's thread."""

import time
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from vllm_kvpool.background import Lane
from vllm_kvpool.keys.adapters import Adapter, digest_adapter, folder_of
from vllm_kvpool.pool.directory import digests_directory

if TYPE_CHECKING:
    from vllm.v1.request import Request

# Only the first use reads the files. Later ones take less than this, and are spared a step.
_WAIT_SECONDS = 0.001
_DEADLINE_SECONDS = 10.0


class AdapterNames:
    def __init__(self, lora_config: Any) -> None:
        self._lora_config = lora_config
        self._digests: dict[str, tuple[Future[str | None], float]] = {}
        self._lane = Lane("kvpool-adapters")

    def name(self, request: "Request") -> Adapter | None:
        """None while the files are being read."""
        lora: Any = request.lora_request
        if request.request_id not in self._digests:
            future = self._lane.submit(lambda: self._digest(lora))
            self._digests[request.request_id] = future, time.monotonic() + _DEADLINE_SECONDS
            wait([future], _WAIT_SECONDS)
        future, deadline = self._digests[request.request_id]
        if not future.done() and time.monotonic() < deadline:
            return None
        digest = future.result() if future.done() else None
        self.forget(request)
        return Adapter(lora.lora_int_id, (lora.lora_name, lora.lora_path), digest)

    def _digest(self, lora: Any) -> str | None:
        folder = folder_of(lora.lora_path)
        return digest_adapter(lora, self._lora_config, folder, digests_directory())

    def forget(self, request: "Request") -> None:
        if entry := self._digests.pop(request.request_id, None):
            entry[0].cancel()

    def close(self) -> None:
        self._lane.close()
