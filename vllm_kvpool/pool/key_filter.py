"""Shared memory that tells an engine, with no call, that a key is not in the pool.

Only a server through which every chunk comes and goes can keep one. The first byte is the current
generation. Each other byte is the last generation in which a key of its hash was put or found.
"""

import mmap
import threading
import zlib
from collections.abc import Iterable

from vllm_kvpool.pool.memory import create_memory_file

# With chunks of 4 MiB, under one absent key in a hundred then passes for present.
_POOL_BYTES_PER_MARK = 4096
# Mooncake evicts the least recently used, so a chunk that is left alone so long has gone.
_FILLS_PER_GENERATION = 4
_GENERATIONS = 255
_NEVER = 0


class KeyFilter:
    """Stays mapped for as long as any thread holds it."""

    def __init__(self, file: int, access: int = mmap.ACCESS_READ) -> None:
        self._marks = mmap.mmap(file, 0, access=access)
        self._places = len(self._marks) - 1

    def _place(self, key: str) -> int:
        return 1 + zlib.crc32(key.encode()) % self._places

    def may_have(self, key: str) -> bool:
        mark = self._marks[self._place(key)]
        return mark != _NEVER and (self._marks[0] - mark) % _GENERATIONS <= 1


class KeptKeyFilter(KeyFilter):
    """The server's side. Mooncake does not say what it evicts, so marks lapse with age."""

    def __init__(self, pool_bytes: int) -> None:
        self.file = create_memory_file("kvpool-keys", pool_bytes // _POOL_BYTES_PER_MARK)
        super().__init__(self.file, mmap.ACCESS_WRITE)
        self._marks[0] = 1
        self._generation_bytes = _FILLS_PER_GENERATION * pool_bytes
        self._stored_bytes = 0
        self._lock = threading.Lock()

    def mark(self, keys: Iterable[str]) -> None:
        generation = self._marks[0]
        for key in keys:
            self._marks[self._place(key)] = generation

    def note_put(self, keys: list[str], size: int) -> None:
        with self._lock:
            # Engines may save the same chunk side by side, which takes room once.
            self._stored_bytes += size * sum(not self.may_have(key) for key in keys)
            self.mark(keys)
            if self._stored_bytes >= self._generation_bytes:
                self._marks[0], self._stored_bytes = self._marks[0] % _GENERATIONS + 1, 0

    def note_clear(self) -> None:
        """What is removed pushes no older chunk out."""
        with self._lock:
            self._stored_bytes = 0
