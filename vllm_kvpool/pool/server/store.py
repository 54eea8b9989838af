"""The pool's operations, spread over several Mooncake clients."""

import functools
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from vllm_kvpool.config import PoolSettings
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.key_filter import KeptKeyFilter
from vllm_kvpool.pool.memory import Mapping
from vllm_kvpool.pool.server.buckets import buckets_in
from vllm_kvpool.pool.server.crew import Crew
from vllm_kvpool.pool.server.mooncake_client import (
    OK,
    POOL_FULL,
    UNREADABLE,
    MooncakeClient,
    Replica,
)
from vllm_kvpool.pool.server.places import Places
from vllm_kvpool.pool.server.recency import Recency
from vllm_kvpool.pool.server.segment import Segment
from vllm_kvpool.pool.server.ssd import Ssd
from vllm_kvpool.pool.server.transfer import PIECE_BYTES, Transfer

_MAX_CLIENTS = 4
# Enough for an engine's get to be one call. A small second one would leave the link half idle.
_QUICK_GET_BYTES = 128 << 20
_MAX_DISK_READERS = 3
_MIN_PART_BYTES = 512 << 20
# A put into a full pool is refused at once, and the master looks for victims every 10 ms.
_EVICTION_SECONDS = 0.015
_MAX_FRUITLESS_PUTS = 2
_KEYS_PER_CALL = 2000

type Beat = Callable[[], object]


class Removal(NamedTuple):
    at: float
    """On the wall clock. What was stored later is not meant."""
    keys: frozenset[str] = frozenset()
    prefixes: tuple[str, ...] = ()

    def covers(self, key: str) -> bool:
        return key in self.keys or key.startswith(self.prefixes)


class Store:
    """Shared by all connections. Readers are apart from writers so that no load waits on a save."""

    def __init__(
        self,
        settings: PoolSettings,
        host: str,
        master: tuple[str, int],
        size: int,
        ring_size: int,
        ssd: Ssd | None,
    ) -> None:
        count = min(_MAX_CLIENTS, max(1, len(os.sched_getaffinity(0)) // 4))
        parts = min(count, max(1, size // _MIN_PART_BYTES)) if size else count
        self.address = host
        join = functools.partial(MooncakeClient, settings, host, master)
        self.readers = Crew([join() for _ in range(count)])
        self._index = self.readers.clients[0]
        writers = self._join_with_disk(join, ssd, parts) if ssd else []
        self.writers = Crew(writers + [join() for _ in range(parts - len(writers))])
        self._clients = self.readers.clients + self.writers.clients
        self.segment = Segment(size, ring_size, self.writers.clients) if size else None
        self.places = Places(self._index, self.segment, has_disk=ssd is not None)
        self.key_filter = None if settings.in_cluster() or ssd else KeptKeyFilter(size)
        self._disk_turn = threading.Lock()
        self.recency = Recency(self.exists)
        self.on_removal: Callable[[Removal], object] = lambda _: None

    def _join_with_disk(
        self, join: Callable[..., MooncakeClient], ssd: Ssd, parts: int
    ) -> list[MooncakeClient]:
        offloads = ssd.open(parts)
        # A master that outlived our last run would keep these keys for that run, then drop them.
        keys = (bucket.key for bucket in buckets_in(ssd.folders))
        while batch := list(itertools.islice(keys, _KEYS_PER_CALL)):
            replicas = self._index.replicas(batch)
            ours = [key for key in replicas if all(map(self._is_here, replicas[key]))]
            self._index.remove(ours)
        try:
            return [join(offload) for offload in offloads]
        except PoolError:
            ssd.give_up("Mooncake refused it (the master needs --enable_offload=true)")
            return []

    def _is_here(self, replica: Replica) -> bool:
        return replica.endpoint.rpartition(":")[0] == self.address

    def attach(self, staging: Mapping) -> None:
        for client in self._clients:
            client.register(staging.address, staging.size)

    def detach(self, staging: Mapping) -> None:
        for client in self._clients:
            client.unregister(staging.address)

    def exists(self, keys: list[str]) -> list[bool]:
        found = self._index.exists(keys)
        if self.key_filter:
            self.key_filter.mark(itertools.compress(keys, found))
        return found

    def size_of(self, key: str) -> int:
        return self._index.size_of(key)

    def is_on_disk(self, key: str) -> bool:
        return self._index.is_on_disk(key)

    def forget(self, keys: list[str]) -> None:
        """Only from the master's index."""
        self._index.remove(keys)
        self.places.outdate()

    def remove(self, keys: list[str]) -> None:
        """For chunks that are bad: no copy of them is to come back from a disk."""
        self.forget(keys)
        self.on_removal(Removal(time.time(), frozenset(keys)))

    def clear(self, prefixes: list[str] | None) -> int:
        """Remove the keys with these prefixes, or all keys, and count them."""
        client = self._index
        if self.key_filter:
            self.key_filter.note_clear()
        try:
            if prefixes is None:
                return client.remove_all()
            return sum(map(client.remove_prefix, prefixes))
        finally:
            self.places.outdate()

    def locate(self, keys: list[str], size: int) -> list[int]:
        places = self.places.of(keys)
        if wrong_size := [key for key, place in places.items() if place.sizes - {size}]:
            self.remove(wrong_size)  # Or it would block the next save for ever.
        offsets = {key: place.offset for key, place in places.items() if place.sizes <= {size}}
        return [offsets.get(key, wire.MISSING) for key in keys]

    def get(
        self,
        staging: Mapping,
        beat: Beat,
        keys: list[str],
        size: int,
        slots: list[int],
        at_hand: dict[str, int] | None = None,
    ) -> list[bool]:
        """Those `at_hand` are copied from these offsets in the segment's file."""
        addresses, offsets = _addresses(staging, keys, size, slots), self._at_hand(keys, size)
        for key, offset in (offsets := offsets | (at_hand or {})).items():
            assert self.segment is not None
            beat()
            self.segment.read(offset, addresses.pop(key), size)
        transfer, rest = Transfer(addresses, size, is_put=False), list(addresses)
        places = self.places.of(rest).values() if self.places.may_be_on_disk else ()
        if any(place.offset == wire.ON_DISK for place in places):
            results = self._read_from_disk(transfer, beat)
        else:
            with self.readers.idle() as readers:
                piece_bytes = _QUICK_GET_BYTES // len(readers)
                results = self.readers.run(transfer, readers, beat, piece_bytes)
        if unreadable := [key for key in rest if results[key] in UNREADABLE]:
            self.remove(unreadable)
        return [key in offsets or results[key] == size for key in keys]

    def _at_hand(self, keys: list[str], size: int) -> dict[str, int]:
        return {}

    def _read_from_disk(self, transfer: Transfer, beat: Beat) -> dict[str, int]:
        """One batch at a time: more would crowd each other out of Mooncake's buffer, and stall."""
        while not self._disk_turn.acquire(timeout=wire.BEAT_SECONDS):
            beat()
        try:
            return transfer.run(self.readers.in_turn()[:_MAX_DISK_READERS], beat, PIECE_BYTES)
        finally:
            self._disk_turn.release()

    def put(
        self, staging: Mapping, beat: Beat, keys: list[str], size: int, slots: list[int]
    ) -> list[bool]:
        """Goes on for as long as eviction makes room."""
        waiting = _addresses(staging, keys, size, slots)
        if self.key_filter:
            self.key_filter.note_put(keys, size)
        results: dict[str, int] = {}
        fruitless = 0
        while True:
            transfer = Transfer(waiting, size, is_put=True)
            results |= self.writers.run(transfer, self.writers.in_turn(), beat)
            refused = {key: at for key, at in waiting.items() if results[key] == POOL_FULL}
            fruitless = fruitless + 1 if len(refused) == len(waiting) else 0
            if not refused or fruitless > _MAX_FRUITLESS_PUTS:
                return [results[key] == OK for key in keys]
            waiting = refused
            time.sleep(_EVICTION_SECONDS)

    def close(self) -> None:
        """Leave the cluster, so that this host's chunks stop looking present at once."""
        self.recency.close()
        self.places.close()
        if self.segment is not None:
            self.segment.close()
        for client in self.writers.clients:
            client.close()


class FencedStore(Store):
    """Signed connections carry 0.5 GB/s, so what is in memory is copied from the segment."""

    def _at_hand(self, keys: list[str], size: int) -> dict[str, int]:
        return {key: at for key, at in zip(keys, self.locate(keys, size), strict=True) if at >= 0}


def _addresses(staging: Mapping, keys: list[str], size: int, slots: list[int]) -> dict[str, int]:
    fit = size > 0 and all(0 <= slot < staging.size // size for slot in slots)
    if not fit or len(set(keys)) != len(slots):
        raise PoolError("a batch must have distinct keys and fit in staging")
    return {key: staging.address + slot * size for key, slot in zip(keys, slots, strict=True)}
