"""Bringing objects into KV pages, a batch at a time. Each is readied while the last is copied."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_kvpool import metrics
from vllm_kvpool.device import Copy, StartCopy, Words
from vllm_kvpool.metrics import Counters
from vllm_kvpool.pool import wire
from vllm_kvpool.worker.chunk_format import Trailers
from vllm_kvpool.worker.layerwise import Gates
from vllm_kvpool.worker.pinned import PinnedSegment, PinnedSession
from vllm_kvpool.worker.stages import copy_in_turn
from vllm_kvpool.worker.wanted import CORRUPT, GOOD, MISSING, Wanted

# The link is idle while the first batch is planned, and that must outlast planning the second.
_FIRST_BATCH_BYTES = 128 << 20
# Planning a chunk of 8 MiB takes up to a fifth of the time that PCIe 5 needs for it.
_HEAD_PARTS = 6
_LONG_LOAD_CHUNKS = 192
# About 15 ms of the master's time.
_MOST_KEYS_TO_LOCATE = 4096
# More than the server moves at once, so that none of its clients waits for this thread.
_MAX_GETS = 6
_FAR_SOURCES = {wire.ELSEWHERE: metrics.REMOTE, wire.ON_DISK: metrics.SSD}


class _Batch(NamedTuple):
    """Chunks, and the host addresses of their objects."""

    wanted: Wanted
    chunks: NDArray[np.intp]
    objects: Words

    def only(self, chosen: NDArray[np.bool_]) -> list["_Batch"]:
        part = _Batch(self.wanted, self.chunks[chosen], self.objects[chosen])
        return [part] if chosen.any() else []

    def split(self) -> Iterator["_Batch"]:
        most = self.wanted.format.batch_chunks
        for part in (slice(first, first + most) for first in range(0, len(self.chunks), most)):
            yield _Batch(self.wanted, self.chunks[part], self.objects[part])

    def plan(self) -> tuple[Copy, Trailers]:
        wanted, chunks, objects = self
        keys, trailers = [wanted.keys[c] for c in chunks], wanted.format.read_trailers(objects)
        copy = wanted.format.plan_load(keys, objects, wanted.blocks[chunks], trailers.sums)
        return copy, trailers

    def check(self, trailers: Trailers, sums: Words) -> None:
        is_good = self.wanted.format.verify(trailers, sums)
        self.wanted.fates[self.chunks] = np.where(is_good, GOOD, CORRUPT)


class _Get(NamedTuple):
    wanted: Wanted
    chunks: list[int]
    slots: dict[str, int]


class Intake:
    def __init__(
        self,
        session: PinnedSession,
        segment: PinnedSegment | None,
        start_copy: StartCopy,
        counters: Counters,
    ) -> None:
        self._session = session
        self._segment = segment
        self._start_copy = start_copy
        self._counters = counters
        self._copying: tuple[_Batch, Trailers, Callable[[], Words]] | None = None
        self._gets: deque[_Get] = deque()

    def run(self, shards: list[Wanted], before_batch: Callable[[], object]) -> None:
        """`before_batch` may `settle`, and then use the stream and staging."""
        located = (batch for each in shards for batch in self._in_place(each, _growing(each)))
        self._copy_whole((part for x in located for part in x.split()), shards, before_batch)

    def run_by_layer(self, shards: list[Wanted], gates: Gates) -> None:
        """Only what lies in this host's memory is at hand for every layer. The rest goes first."""
        first, batches = list[_Batch](), list[_Batch]()
        try:
            for batch in (batch for wanted in shards for batch in self._all_but_head(wanted)):
                is_partial = batch.wanted.end_within_a_block(batch.chunks)
                # The forward pass writes to a partial block before it waits for that layer.
                first += batch.only(is_partial)
                batches += batch.only(~is_partial)
            if first or any(wanted.has_far_chunks for wanted in shards):
                self._copy_whole(first, shards, lambda: None)
            if batches:
                self._copy_in_turn(batches, gates)
        finally:
            self._check_copy()

    def _all_but_head(self, wanted: Wanted) -> Iterator[_Batch]:
        """The head of a long load is copied at once, to fill the link while the rest is planned."""
        head = len(wanted.keys) // _HEAD_PARTS if len(wanted.keys) >= _LONG_LOAD_CHUNKS else 0
        counts = itertools.chain([head] if head else [], itertools.repeat(_MOST_KEYS_TO_LOCATE))
        for batch in self._in_place(wanted, counts):
            if batch.chunks[0] < head and not wanted.end_within_a_block(batch.chunks).any():
                self._copy(batch)
            else:
                yield batch

    def _copy_in_turn(self, batches: list[_Batch], gates: Gates) -> None:
        copies, trailers = zip(*(batch.plan() for batch in batches), strict=True)
        layers = [batch.wanted.format.layers for batch in batches]
        sums = copy_in_turn(copies, layers, gates, self._start_copy)
        for batch, its_trailers, its_sums in zip(batches, trailers, sums, strict=True):
            batch.check(its_trailers, its_sums)

    def _copy_whole(
        self, in_place: Iterable[_Batch], shards: list[Wanted], before_batch: Callable[[], object]
    ) -> None:
        fetched = (batch for wanted in shards for batch in self._fetched(wanted))
        try:
            before_batch()
            for batch in itertools.chain(in_place, fetched):
                self._copy(batch)
                before_batch()
        finally:
            self._check_copy()

    def _copy(self, batch: _Batch) -> None:
        copy, trailers = batch.plan()
        sums = self._start_copy(copy, ())
        self._check_copy()
        self._copying = batch, trailers, sums

    def settle(self) -> None:
        """Bring all batches that have begun to their end."""
        while self._gets:
            for batch in self._finish_get():
                self._copy(batch)
        self._check_copy()

    def _check_copy(self) -> None:
        """Wait for the batch that is being copied."""
        if self._copying is not None:
            (batch, trailers, sums), self._copying = self._copying, None
            batch.check(trailers, sums())

    def _in_place(self, wanted: Wanted, counts: Iterator[int]) -> Iterator[_Batch]:
        """Batches that can be read where they lie. Gets for the other stored chunks begin."""
        size, first = wanted.format.object_bytes, 0
        while keys := wanted.keys[first : first + next(counts)]:
            offsets, chunks = self._session.locate(keys, size), first + np.arange(len(keys))
            objects = np.zeros(len(keys), np.uint64)
            if self._segment is not None:
                objects = self._segment.addresses(offsets, size)
            for index in np.flatnonzero(objects == 0).tolist():
                if offsets[index] == wire.MISSING:
                    wanted.fates[first + index] = MISSING
                else:
                    source = _FAR_SOURCES.get(offsets[index], metrics.HOST)
                    wanted.sources[first + index] = metrics.SOURCES.index(source)
                    wanted.to_fetch.append(first + index)
                    wanted.has_far_chunks = True
            self._counters.add(chunks_read_in_place=int(np.count_nonzero(objects)))
            self._start_gets(wanted)
            yield from _Batch(wanted, chunks, objects).only(objects != 0)
            first += len(keys)

    def _fetched(self, wanted: Wanted) -> Iterator[_Batch]:
        while wanted.to_fetch or self._gets:
            self._start_gets(wanted)
            if self._gets:
                yield from self._finish_get()
            else:
                self._check_copy()

    def _start_gets(self, wanted: Wanted) -> None:
        waiting = wanted.to_fetch
        while waiting and len(self._gets) < _MAX_GETS and (free := self._free_slots(wanted)):
            chunks = [waiting.popleft() for _ in free[: len(waiting)]]
            # Asked for a key twice, Mooncake 0.3.13 fills one buffer and reports both.
            slots = dict(zip(dict.fromkeys(wanted.keys[c] for c in chunks), free, strict=False))
            self._session.start("get", [*slots], wanted.format.object_bytes, [*slots.values()])
            self._gets.append(_Get(wanted, chunks, slots))

    def _finish_get(self) -> list[_Batch]:
        (wanted, chunks, slots), arrived = self._gets.popleft(), self._session.finish()
        self._counters.add(batch_gets=1, chunks_fetched=sum(arrived))
        slots = dict(itertools.compress(slots.items(), arrived))
        has_arrived = np.array([wanted.keys[chunk] in slots for chunk in chunks])
        in_slots = [slots.get(wanted.keys[chunk], 0) for chunk in chunks]
        objects = wanted.format.addresses(self._session.staging_address, in_slots)
        batch = _Batch(wanted, np.array(chunks), objects)
        wanted.fates[batch.chunks[~has_arrived]] = MISSING
        return batch.only(has_arrived)

    def _free_slots(self, wanted: Wanted) -> list[int]:
        """For one get, beside the others and the batch that is being copied."""
        size, staging_bytes = wanted.format.object_bytes, self._session.staging_bytes
        busy = [(slot * size, size) for get in self._gets for slot in get.slots.values()]
        if self._copying is not None:
            batch = self._copying[0]
            offsets = (at - self._session.staging_address for at in batch.objects.tolist())
            size = batch.wanted.format.object_bytes
            busy += [(at, size) for at in offsets if 0 <= at < staging_bytes]
        return wanted.format.free_slots(staging_bytes, _MAX_GETS + 1, busy)


def _growing(wanted: Wanted) -> Iterator[int]:
    """Once a chunk is far, the network sets the pace, and waits for no more round trips."""
    most = wanted.format.batch_chunks
    yield min(most, -(-_FIRST_BATCH_BYTES // wanted.format.object_bytes))
    while not wanted.has_far_chunks:
        yield most
    yield from itertools.repeat(_MOST_KEYS_TO_LOCATE)
