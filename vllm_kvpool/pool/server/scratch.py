"""Staging for the server's own gets and puts."""

import ctypes

from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.memory import Mapping, create_memory_file
from vllm_kvpool.pool.server.store import Store


class Scratch:
    """For one thread. A failed get may write here late, so what is read needs a checksum."""

    def __init__(self, store: Store, size: int) -> None:
        self._store = store
        self._staging = Mapping.adopt(create_memory_file("kvpool-scratch", size))
        store.attach(self._staging)

    def read(self, key: str) -> bytes | None:
        size = self._store.size_of(key)
        if size and all(self._store.get(self._staging, lambda: None, [key], size, [0])):
            return ctypes.string_at(self._staging.address, size)
        return None

    def replace(self, key: str, data: bytes) -> None:
        """In a full pool, the key may be left missing."""
        if len(data) > self._staging.size:
            raise PoolError(f"{key} is too large")
        ctypes.memmove(self._staging.address, data, len(data))
        self._store.forget([key])
        self._store.put(self._staging, lambda: None, [key], len(data), [0])
