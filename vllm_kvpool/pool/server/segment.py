"""This host's share of the pool: one memory file, which engines map and read in place."""

import ctypes
import os
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.memory import create_memory_file, populate
from vllm_kvpool.pool.server.mooncake_client import MooncakeClient, Replica

_NAME = "kvpool-segment"
_PART_ALIGNMENT = 2 << 20
_POPULATE_BYTES = 32 << 20


class _Mapped(NamedTuple):
    start: int
    end: int
    file_offset: int


def _mooncake_mappings() -> list[_Mapped]:
    # Mooncake names objects by their address in this process, and does not say where it mapped.
    mappings = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f"memfd:{_NAME}" in line:
            addresses, _, offset = line.split()[:3]
            mappings.append(_Mapped(*(int(n, 16) for n in (*addresses.split("-"), offset))))
    return mappings


class Segment:
    """Each owner mounts an equal part, since a client copies fast only into its own memory."""

    def __init__(self, size: int, ring_size: int, owners: Sequence[MooncakeClient]) -> None:
        part = self.part_size = size // len(owners) // _PART_ALIGNMENT * _PART_ALIGNMENT
        self.size = part * len(owners)
        self.ring_size = ring_size
        """For prefetched chunks, after the parts. It takes memory only on a host with engines."""
        self.file = create_memory_file(_NAME, self.size + ring_size)
        for index, owner in enumerate(owners):
            owner.mount(self.file, index * part, part)
        self._mappings = _mooncake_mappings()
        self._endpoints = {self._discover_endpoint(owner) for owner in owners}
        self._closing = False
        self._populator = threading.Thread(target=self._populate, daemon=True)
        self._populator.start()

    def _discover_endpoint(self, owner: MooncakeClient) -> str:
        """Store a marker and see how Mooncake describes it; no call gives the endpoint."""
        key, marker = f"kvpool-probe/{uuid.uuid4().hex}", os.urandom(4096)
        buffer = ctypes.create_string_buffer(marker)
        owner.register(address := ctypes.addressof(buffer), len(marker))
        owner.put([key], [address], len(marker))
        owner.unregister(address)
        try:
            for replica in owner.replicas([key]).get(key, ()):
                offset = self._file_offset(replica)
                if offset is not None and os.pread(self.file, len(marker), offset) == marker:
                    return replica.endpoint
        finally:
            owner.remove([key])
        raise PoolError("Mooncake does not store into this host's segment")

    def _populate(self) -> None:
        """A first write to a page is six times slower, so touch them all ahead of the puts."""
        for step in range(0, self.size, _POPULATE_BYTES):
            for start, end, _ in self._mappings:
                if start + step < end and not self._closing:
                    populate(start + step, min(_POPULATE_BYTES, end - start - step))

    def _file_offset(self, replica: Replica) -> int | None:
        for start, end, file_offset in self._mappings:
            if start <= replica.address <= end - replica.size:
                return file_offset + replica.address - start
        return None

    def offset_of(self, replica: Replica) -> int | None:
        return self._file_offset(replica) if replica.endpoint in self._endpoints else None

    def read(self, offset: int, address: int, size: int) -> None:
        """As with an engine's reading in place, the checksum catches an eviction meanwhile."""
        os.preadv(self.file, [(ctypes.c_char * size).from_address(address)], offset)

    def close(self) -> None:
        self._closing = True
        self._populator.join()
        os.close(self.file)
