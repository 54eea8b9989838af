"""What loading and saving have in common: a thread, a copy stream and a link to the pool."""

from vllm_kvpool.background import Lane
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.device import Device
from vllm_kvpool.metrics import Counters
from vllm_kvpool.pool.client import Link
from vllm_kvpool.worker.chunk_format import ChunkFormat
from vllm_kvpool.worker.pinned import PinnedSession


class Mover:
    """Only its lane's thread touches the stream and the link."""

    purpose: str

    def __init__(
        self,
        chunk_format: ChunkFormat,
        device: Device,
        counters: Counters,
        settings: ConnectorSettings,
    ) -> None:
        self._format = chunk_format
        self._device = device
        self._counters = counters
        self._settings = settings
        self._stream = device.stream(chunk_format.batch_pages)
        self._link = Link(self.purpose, self._open_session)
        self.lane = Lane(f"kvpool-{self.purpose}", self._upkeep, self._cleanup)
        # Connect now, or the first requests would queue behind the pinning of staging.
        self.lane.submit(self._link.refresh).result()

    def _open_session(self) -> PinnedSession:
        return PinnedSession(self._settings.master_server_address, self._device, self._stream)

    def await_pinning(self) -> None:
        """Return once the background pinning is over, for callers that measure the steady state."""
        while self.lane.submit(self._upkeep).result():
            pass

    def _upkeep(self) -> bool:
        self._link.refresh()
        return False

    def _cleanup(self) -> None:
        self._link.close()
