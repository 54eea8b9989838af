"""What loading and saving have in common: a thread, a copy stream and a link to the pool."""

from vllm_kvpool.background import Lane
from vllm_kvpool.device import Device
from vllm_kvpool.errors import PoolError
from vllm_kvpool.metrics import Counters
from vllm_kvpool.pool.client import Link
from vllm_kvpool.worker.chunk_format import ChunkFormat
from vllm_kvpool.worker.pinned_session import PinnedSession


class Mover:
    """Once built, only its lane's thread touches the stream and the link."""

    purpose: str

    def __init__(
        self,
        chunk_format: ChunkFormat,
        device: Device,
        counters: Counters,
        master_address: str | None,
        map_segment: bool = False,
    ) -> None:
        self._format = chunk_format
        self._counters = counters
        self._stream = device.stream(chunk_format.batch_pages)
        self._link = Link(
            self.purpose, lambda: PinnedSession(master_address, device, self._stream, map_segment)
        )
        self.lane = Lane(f"kvpool-{self.purpose}", self._upkeep, self._link.close)

    def await_pinning(self) -> None:
        """Return once the background pinning is over, for callers that measure the steady state."""
        while self.lane.submit(self._upkeep).result():
            pass

    def _upkeep(self) -> bool:
        try:
            with self._link.session() as session:
                return session.pin_next_slab()
        except PoolError:
            return False
