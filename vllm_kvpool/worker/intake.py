"""Bringing objects into KV pages, a batch at a time. Each is readied while the last is copied."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_kvpool.device import Words
from vllm_kvpool.jobs import Load
from vllm_kvpool.metrics import Counters
from vllm_kvpool.pool import wire
from vllm_kvpool.worker import chunk_format
from vllm_kvpool.worker.pinned import PinnedSegment, PinnedSession
from vllm_kvpool.worker.shard import Shard

# The link is idle while the first batch is planned, so batches start small and grow.
_FIRST_BATCH_BYTES = 64 << 20
_GROWTH = 4


class Wanted:
    """The objects of one shard that some loads need."""

    def __init__(self, shard: Shard, loads: Sequence[Load]) -> None:
        self.format = shard.format
        spans = [(load, span) for load in loads for span in shard.own(load.spans)]
        self.objects = [(load, stored) for load, span in spans for stored in shard.objects(span)]
        self.keys = [stored.key for _, stored in self.objects]
        self.pages = shard.format.pages([span for _, span in spans])
        self.is_good = np.zeros(len(self.keys), bool)
        self.is_corrupt = np.zeros_like(self.is_good)
        self.elsewhere: list[int] = []


class _Batch(NamedTuple):
    """Chunks, by their index among the wanted, and the host addresses of their objects."""

    wanted: Wanted
    chunks: NDArray[np.intp]
    objects: Words


class Intake:
    def __init__(
        self,
        session: PinnedSession,
        segment: PinnedSegment | None,
        start_copy: Callable[[Words], Callable[[], Words]],
        counters: Counters,
    ) -> None:
        self._session = session
        self._segment = segment
        self._start_copy = start_copy
        self._counters = counters
        self._copying: tuple[_Batch, Callable[[], Words]] | None = None

    def run(self, shards: list[Wanted], before_batch: Callable[[], object]) -> None:
        """`before_batch` may `settle`, and then use the stream and staging."""
        in_place = (batch for wanted in shards for batch in self._in_place(wanted))
        fetched = (batch for wanted in shards for batch in self._fetched(wanted))
        try:
            before_batch()
            for batch in itertools.chain(in_place, fetched):
                wanted, chunks, objects = batch
                keys = [wanted.keys[chunk] for chunk in chunks]
                table = wanted.format.plan_load(keys, objects, wanted.pages[chunks])
                page_sums = self._start_copy(table)
                self.settle()
                self._copying = batch, page_sums
                before_batch()
        finally:
            self.settle()

    def settle(self) -> None:
        """Wait for the batch that is being copied, and check it."""
        if self._copying is not None:
            ((wanted, chunks, objects), page_sums), self._copying = self._copying, None
            wanted.is_good[chunks] = wanted.format.verify(objects, page_sums())
            wanted.is_corrupt[chunks] = ~wanted.is_good[chunks]

    def _in_place(self, wanted: Wanted) -> Iterator[_Batch]:
        """Batches that can be read where they lie. Other stored chunks go to `elsewhere`."""
        size, limit = wanted.format.object_bytes, wanted.format.batch_chunks
        first, count = 0, min(limit, -(-_FIRST_BATCH_BYTES // size))
        while keys := wanted.keys[first : first + count]:
            offsets = self._session.locate(keys, size)
            objects = np.zeros(len(offsets), np.uint64)
            if self._segment is not None:
                objects = self._segment.addresses(offsets, size)
            is_stored = np.not_equal(offsets, wire.MISSING)
            wanted.elsewhere += (first + np.flatnonzero(is_stored & (objects == 0))).tolist()
            if len(here := np.flatnonzero(objects)):
                self._counters.add(chunks_read_in_place=len(here))
                yield _Batch(wanted, first + here, objects[here])
            first, count = first + count, min(limit, count * _GROWTH)

    def _fetched(self, wanted: Wanted) -> Iterator[_Batch]:
        keys, size, waiting = wanted.keys, wanted.format.object_bytes, wanted.elsewhere
        addresses = wanted.format.slots(self._session.staging_address, wanted.format.batch_chunks)
        while waiting:
            slots = self._free_slots(size)
            chunks, waiting = waiting[: len(slots)], waiting[len(slots) :]
            # Asked for a key twice, Mooncake 0.3.13 fills one buffer and reports both.
            distinct = dict(zip(dict.fromkeys(keys[c] for c in chunks), slots, strict=False))
            arrived = self._session.get(list(distinct), size, list(distinct.values()))
            self._counters.add(batch_gets=1, chunks_fetched=sum(arrived))
            slot_of = dict(itertools.compress(distinct.items(), arrived))
            if present := [chunk for chunk in chunks if keys[chunk] in slot_of]:
                objects = addresses[[slot_of[keys[chunk]] for chunk in present]]
                yield _Batch(wanted, np.array(present), objects)

    def _free_slots(self, size: int) -> range:
        """The longer run of staging beside the batch that is being copied, up to half of it."""
        count, start = chunk_format.STAGING_BYTES // size, self._session.staging_address
        free = range(count)
        if self._copying is not None:
            busy = self._copying[0]
            first = int(busy.objects.min()) - start
            end = int(busy.objects.max()) - start + busy.wanted.format.object_bytes
            if 0 <= first < chunk_format.STAGING_BYTES:
                free = max(free[: first // size], free[-(-end // size) :], key=len)
        if not free:
            self.settle()
            free = range(count)
        return free[: max(1, count // 2)]
