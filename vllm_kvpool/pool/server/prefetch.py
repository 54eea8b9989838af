"""Bringing a queued request's chunks from other hosts and from disk to where engines read in place.

They land in a ring at the end of the segment's file, which Mooncake does not know of. As with
Mooncake's own memory, an engine's checksum notices if a place is reused under it.
"""

import itertools
import mmap
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from vllm_kvpool.background import Lane
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.memory import Mapping, slots_under
from vllm_kvpool.pool.server.store import Beat, Store

_SHARE_OF_POOL = 8
_MAX_RING_BYTES = 4 << 30
# Small, since a load that begins meanwhile fetches the same chunks again.
_BATCH_BYTES = 64 << 20
_BATCH_KEYS = 64
_MAX_WAITING_KEYS = 1 << 16
_QUEUE_SECONDS = 30.0
"""How long a request is expected to wait, at most."""
_READ_SECONDS = 1.0


def choose_ring_bytes(pool_bytes: int, available: int) -> int:
    size = min(pool_bytes // _SHARE_OF_POOL, _MAX_RING_BYTES, (available - pool_bytes) // 4)
    return size - size % mmap.PAGESIZE


@dataclass
class _Landed:
    start: int
    size: int
    kept_until: float
    """After that it can still be read, until its place is needed."""


class Prefetcher:
    """Stands between the engines' connections and the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._offset = store.segment.size if store.segment else 0
        self._size = store.segment.ring_size if store.segment else 0
        self._ring: Mapping | None = None
        self._head = 0
        self._lock = threading.Lock()
        # Both are in the order of the requests' queue, and within a request in that of its tokens.
        self._waiting: dict[str, float] = {}
        self._landed: dict[str, _Landed] = {}
        self._lane = Lane("kvpool-prefetch", self._fetch_all)

    def prefetch(self, keys: list[str]) -> None:
        """Returns at once."""
        until = time.monotonic() + _QUEUE_SECONDS
        with self._lock:
            for key in keys if self._size else ():
                if key in self._landed:
                    self._landed[key].kept_until = until
                elif len(self._waiting) < _MAX_WAITING_KEYS:
                    self._waiting[key] = until
        self._lane.submit(self._fetch_all)

    def is_near(self, keys: list[str]) -> list[bool]:
        places = self._store.places.of(keys)
        return [key in places and (places[key].offset >= 0 or key in self._landed) for key in keys]

    def locate(self, keys: list[str], size: int) -> list[int]:
        offsets, until = self._store.locate(keys, size), time.monotonic() + _READ_SECONDS
        with self._lock:
            last = None
            for index, key in enumerate(keys):
                self._waiting.pop(key, None)  # The load fetches it sooner.
                landed = self._landed.get(key)
                if landed and landed.size == size and wire.MISSING != offsets[index] < 0:
                    offsets[index] = self._offset + landed.start
                    last, landed.kept_until = landed, until
            # What came before was for requests that have done without it.
            earlier = itertools.takewhile(lambda each: each is not last, self._landed.values())
            for landed in earlier if last else ():
                landed.kept_until = min(landed.kept_until, until)
        return offsets

    def get(
        self, staging: Mapping, beat: Beat, keys: list[str], size: int, slots: list[int]
    ) -> list[bool]:
        """For an engine that cannot read the ring in place."""
        landed = {key: each for key in keys if (each := self._landed.get(key))}
        offsets = {key: self._offset + x.start for key, x in landed.items() if x.size == size}
        return self._store.get(staging, beat, keys, size, slots, offsets)

    def remove(self, keys: list[str]) -> None:
        with self._lock:
            for key in keys:
                self._landed.pop(key, None)
        self._store.remove(keys)

    def _fetch_all(self) -> None:
        with suppress(PoolError):
            while self._waiting and self._fetch_batch():
                pass

    def _fetch_batch(self) -> bool:
        """False if the ring is full."""
        with self._lock:
            keys = list(itertools.islice(self._waiting, _BATCH_KEYS))
        sizes = self._sizes_if_far(keys)
        keys = list(sizes)
        with self._lock:
            now = time.monotonic()
            for key in keys:
                is_wanted = self._waiting.get(key, 0) > now and key not in self._landed
                if not (is_wanted and 0 < sizes[key] <= self._size):
                    self._waiting.pop(key, None)
            if not (keys := [key for key in keys if key in self._waiting]):
                return True
            size = sizes[keys[0]]
            keys = [key for key in keys if sizes[key] == size]
            slots = self._take_slots(size, min(len(keys), max(1, _BATCH_BYTES // size)))
            untils = {key: self._waiting.pop(key) for key in keys[: len(slots)]}
        if slots:
            arrived = self._get(list(untils), size, slots)
            with self._lock:
                for key, slot in itertools.compress(zip(untils, slots, strict=True), arrived):
                    self._landed[key] = _Landed(slot * size, size, untils[key])
        return bool(slots)

    def _sizes_if_far(self, keys: list[str]) -> dict[str, int]:
        """Or 0. Only of a batch's worth, since each key on disk takes a call."""
        places, sizes = self._store.places.of(keys), dict[str, int]()
        for key in keys:
            is_far = key in places and places[key].offset < 0
            sizes[key] = max(places[key].sizes or [self._store.size_of(key)]) if is_far else 0
            if sum(sizes.values()) >= _BATCH_BYTES:
                break
        return sizes

    def _take_slots(self, size: int, most: int) -> list[int]:
        """The next places of this size that hold nothing which is still kept."""
        now, count = time.monotonic(), self._size // size
        covered = {key: slots_under(x.start, x.size, size) for key, x in self._landed.items()}
        kept = {at for key, x in self._landed.items() if x.kept_until > now for at in covered[key]}
        first = -(-self._head // size)
        lap = (slot % count for slot in range(first, first + count))
        if slots := list(itertools.islice((slot for slot in lap if slot not in kept), most)):
            self._head, taken = (slots[-1] + 1) * size, set(slots)
            self._landed = {k: x for k, x in self._landed.items() if taken.isdisjoint(covered[k])}
        return slots

    def _get(self, keys: list[str], size: int, slots: list[int]) -> list[bool]:
        if self._ring is None:
            assert self._store.segment is not None
            self._ring = Mapping(self._store.segment.file, self._offset)
            self._store.attach(self._ring)
        try:
            return self._store.get(self._ring, lambda: None, keys, size, slots)
        except PoolError:
            ring, self._ring = self._ring, None
            self._store.detach(ring)
            ring.set_aside()  # Mooncake may still write there.
            with self._lock:
                self._waiting.clear()
            raise

    def close(self) -> None:
        with self._lock:
            self._size = 0
            self._waiting.clear()
        self._lane.close()
