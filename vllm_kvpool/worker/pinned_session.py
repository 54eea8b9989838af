"""A pool session whose shared memory the device can reach."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from vllm_kvpool.device import ALIGNMENT, CopyStream, Device, Words
from vllm_kvpool.errors import PoolError
from vllm_kvpool.log import logger
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.memory import populate
from vllm_kvpool.worker.chunk_format import STAGING_BYTES

# Pinning takes about half a second per GiB, and a load waits for the slab in hand.
_SLAB_BYTES = 32 << 20


class PinnedSession(Session):
    def __init__(
        self, master_address: str | None, device: Device, stream: CopyStream, map_segment: bool
    ) -> None:
        super().__init__(ServerFiles(master_address), STAGING_BYTES, map_segment)
        self._device = device
        self._stream = stream
        self._pinned_addresses: list[int] = []
        if not self._pin(self.staging_address, STAGING_BYTES):
            self.close()
            raise PoolError("the device refused to pin staging memory")
        size = self.segment.size if self.segment else 0
        starts = range(0, size, _SLAB_BYTES)
        self._is_pinned = np.zeros(len(starts), bool)
        # In the order in which the pool fills.
        self._unpinned = deque(
            sorted(starts, key=lambda start: start % (size // self.greeting.segment_parts))
        )

    def _pin(self, address: int, size: int) -> bool:
        populate(address, size)  # Or the driver would fault pages in while it holds its lock.
        if pinned := self._device.pin(address, size):
            self._pinned_addresses.append(address)
        return pinned

    def pin_next_slab(self) -> bool:
        """Make more of the segment readable in place; False once there is no more to do."""
        if self.segment is None or not self._unpinned:
            return False
        start = self._unpinned.popleft()
        if self._pin(self.segment.address + start, min(_SLAB_BYTES, self.segment.size - start)):
            self._is_pinned[start // _SLAB_BYTES] = True
        else:
            logger.warning("KV pool: cannot pin all of the pool; the rest is read by copying.")
            self._unpinned.clear()
        return True

    def addresses_in_place(self, offsets: Sequence[int], size: int) -> Words:
        """Each located object's address, or 0 if the device cannot read it where it lies."""
        addresses = np.zeros(len(offsets), np.uint64)
        if self.segment is not None:
            is_pinned = self._is_pinned.tolist()
            for index, offset in enumerate(offsets):
                slabs = is_pinned[offset // _SLAB_BYTES : (offset + size - 1) // _SLAB_BYTES + 1]
                if (
                    0 <= offset <= self.segment.size - size
                    and not offset % ALIGNMENT
                    and all(slabs)
                ):
                    addresses[index] = self.segment.address + offset
        return addresses

    def close(self) -> None:
        self._stream.drain()
        while self._pinned_addresses:
            self._device.unpin(self._pinned_addresses.pop())
        super().close()
