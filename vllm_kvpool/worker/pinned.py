"""The pool server's shared memory, pinned so that the device can reach it."""

import os
from collections import deque
from collections.abc import Sequence

import numpy as np

from vllm_kvpool.device import ALIGNMENT, CopyStream, Device, Words
from vllm_kvpool.errors import PoolError
from vllm_kvpool.log import logger
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.memory import Mapping, populate

# Pinning takes up to half a second per GiB, and a load waits for the slab in hand.
_SLAB_BYTES = 32 << 20


def _pin(device: Device, address: int, size: int) -> bool:
    populate(address, size)  # Or the driver would fault pages in while it holds its lock.
    return device.pin(address, size)


class PinnedSession(Session):
    """A session with pinned staging."""

    def __init__(
        self, master_address: str | None, staging_bytes: int, device: Device, stream: CopyStream
    ) -> None:
        super().__init__(ServerFiles(master_address), staging_bytes)
        self.probe()  # Before the pinning, which holds up the model's own calls to the driver.
        if not _pin(device, self.staging_address, staging_bytes):
            self.close()
            raise PoolError("the device refused to pin staging memory")
        self._resources.callback(device.unpin, self.staging_address)
        self._resources.callback(stream.drain)


class PinnedSegment:
    """This host's share of the pool. Slow to pin, so it outlasts sessions with the same server."""

    def __init__(self, file: int, part_bytes: int, device: Device) -> None:
        self._device = device
        self._file_status = os.fstat(file)
        self._mapping = Mapping(file)
        starts = range(0, self._mapping.size, _SLAB_BYTES)
        self._is_pinned = [False] * len(starts)
        # In the order in which the pool fills.
        self._unpinned = deque(sorted(starts, key=lambda start: start % part_bytes))

    def maps(self, file: int) -> bool:
        return os.path.samestat(self._file_status, os.fstat(file))

    def pin_next_slab(self) -> bool:
        """Make more of the segment readable in place; False once there is no more to do."""
        if not self._unpinned:
            return False
        start = self._unpinned.popleft()
        size = min(_SLAB_BYTES, self._mapping.size - start)
        if _pin(self._device, self._mapping.address + start, size):
            self._is_pinned[start // _SLAB_BYTES] = True
        else:
            logger.warning("KV pool: cannot pin all of the pool; the rest is read by copying.")
            self._unpinned.clear()
        return True

    def addresses(self, offsets: Sequence[int], size: int) -> Words:
        """Each located object's address, or 0 if the device cannot read it where it lies."""
        addresses = np.zeros(len(offsets), np.uint64)
        for index, offset in enumerate(offsets):
            slabs = slice(offset // _SLAB_BYTES, (offset + size - 1) // _SLAB_BYTES + 1)
            is_inside = 0 <= offset <= self._mapping.size - size
            if is_inside and not offset % ALIGNMENT and all(self._is_pinned[slabs]):
                addresses[index] = self._mapping.address + offset
        return addresses

    def close(self) -> None:
        """Only while no copy is running."""
        for slab in np.flatnonzero(self._is_pinned).tolist():
            self._device.unpin(self._mapping.address + slab * _SLAB_BYTES)
        self._mapping.close()
