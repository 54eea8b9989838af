"""What loading and saving have in common: a thread, a copy stream and a link to the pool."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from vllm_kvpool.background import Lane
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.device import Device
from vllm_kvpool.errors import PoolError
from vllm_kvpool.log import logger
from vllm_kvpool.metrics import Counters
from vllm_kvpool.pool.link import Link
from vllm_kvpool.worker import chunk_format
from vllm_kvpool.worker.pinned import PinnedSession
from vllm_kvpool.worker.shard import Shard

# Longer than any sane step. The wait delays no request, since the model is behind it too.
_MODEL_SECONDS = 10.0


def skipped() -> Future[Any]:
    """The outcome of a job that was never started."""
    future: Future[Any] = Future()
    future.set_result(None)
    return future


class Mover:
    """Only its lane's thread touches the stream and the link."""

    purpose: str
    _staging_batches = 1

    def __init__(
        self,
        shards: Sequence[Shard],
        device: Device,
        counters: Counters,
        settings: ConnectorSettings,
        tokens_at_once: int = 0,
    ) -> None:
        """Room for a copy of `tokens_at_once` is set aside now, if that is more than a batch."""
        self._shards = shards
        self._device = device
        self._counters = counters
        self._settings = settings
        formats = [shard.format for shard in shards]
        at_once = sum(-(-tokens_at_once // x.chunk_size) * x.copy_words for x in formats)
        self._stream = device.stream(
            max(at_once, *(x.batch_chunks * x.copy_words for x in formats))
        )
        self._link = Link(self.purpose, self._open_session)
        self.lane = Lane(f"kvpool-{self.purpose}", self._upkeep, self._cleanup)
        # Connect now, or the first requests would queue behind the pinning of staging.
        self.lane.submit(self._link.tend).result()

    @property
    def is_up(self) -> bool:
        return self._link.is_up

    def _open_session(self) -> PinnedSession:
        size = self._staging_batches * chunk_format.STAGING_BYTES
        return PinnedSession(self._settings.master_server_address, size, self._device, self._stream)

    def _await_model(self, marker: object) -> bool:
        """Waits here and not on the device, where a queued copy could not be taken back."""
        began = time.monotonic()
        while not self._device.has_reached(marker):
            waited = time.monotonic() - began
            if waited > _MODEL_SECONDS:
                logger.warning("KV pool: %s skip a step that is stuck on the device.", self.purpose)
                return False
            time.sleep(min(0.001, waited / 10))
        return True

    def refresh(self, prefixes: list[list[str]]) -> None:
        """Tell the pool that these prefixes were used, once the jobs before have ended."""
        if self.is_up:
            self.lane.submit(lambda: self._refresh(prefixes))

    def _refresh(self, prefixes: list[list[str]]) -> None:
        with suppress(PoolError), self._link.session() as session:
            session.refresh(prefixes)

    def await_pinning(self) -> None:
        """Return once the background pinning is over, for callers that measure the steady state."""
        while self.lane.submit(self._upkeep).result():
            pass

    def _upkeep(self) -> bool:
        self._link.tend()
        return False

    def _cleanup(self) -> None:
        self._link.close()
