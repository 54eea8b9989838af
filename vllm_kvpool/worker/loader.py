"""The one load routine. Loading modes differ only in who waits for it."""

import ctypes
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_kvpool.device import Words
from vllm_kvpool.errors import PoolError, ServerGoneError
from vllm_kvpool.jobs import Load
from vllm_kvpool.log import logger
from vllm_kvpool.pool import wire
from vllm_kvpool.worker.mover import Mover, skipped
from vllm_kvpool.worker.pinned import PinnedSegment, PinnedSession
from vllm_kvpool.worker.shard import Shard

# How far a queue of loads may fall behind computing the same tokens.
_SLACK_SECONDS = 1.0
# The link is idle while the first batch is planned, so batches start small and grow.
_FIRST_BATCH_BYTES = 64 << 20
_GROWTH = 4


class _Wanted:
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

    wanted: _Wanted
    chunks: NDArray[np.intp]
    objects: Words


class Loaded(NamedTuple):
    good_until: dict[int, int]
    """By each load's id, the token before which nothing is missing."""
    seconds: float


class Loader(Mover):
    purpose = "loads"
    model_is_idle = True
    """Set by the model's thread at each step, and read before each batch."""
    _segment: PinnedSegment | None = None
    _idle_since = _seconds_behind = 0.0

    def _open_session(self) -> PinnedSession:
        try:
            session = super()._open_session()
        except ServerGoneError:
            self._drop_segment()
            raise
        file = session.segment_file if self._settings.read_in_place else None
        if file is None or (self._segment is not None and not self._segment.maps(file)):
            self._drop_segment()
        if file is not None and self._segment is None:
            with suppress(OSError):  # If it cannot be mapped, its chunks are simply elsewhere.
                self._segment = PinnedSegment(file, session.greeting.segment_parts, self._device)
        return session

    def _drop_segment(self) -> None:
        segment, self._segment = self._segment, None
        if segment is not None:
            segment.close()

    def _upkeep(self) -> bool:
        super()._upkeep()
        return self._segment is not None and self._segment.pin_next_slab()

    def _cleanup(self) -> None:
        super()._cleanup()
        self._drop_segment()

    def submit(
        self, loads: Sequence[Load], after: object, compute_seconds: float = math.inf
    ) -> Future[Loaded | None]:
        """Run the loads together. The result is None if nothing was tried."""
        if not self._link.is_up:
            return skipped()
        submitted = time.perf_counter()

        def load() -> Loaded | None:
            if submitted > self._idle_since:
                self._seconds_behind = 0
            if not self._await_model(after):
                return None
            loaded = self._load(loads, _SLACK_SECONDS + compute_seconds - self._seconds_behind)
            self._seconds_behind = max(0, self._seconds_behind + loaded.seconds - compute_seconds)
            self._idle_since = time.perf_counter()
            return loaded

        return self.lane.submit(load)

    def _load(self, loads: Sequence[Load], allowed_seconds: float) -> Loaded:
        began = time.perf_counter()
        shards = [_Wanted(shard, loads) for shard in self._shards]
        try:
            with suppress(PoolError), self._link.session(allowed_seconds) as session:
                self._copy_in(session, shards)
        finally:
            self._stream.drain()  # vLLM may reuse the blocks as soon as it hears of the load.
        seconds = time.perf_counter() - began
        good_bytes = sum(int(each.is_good.sum()) * each.format.payload_bytes for each in shards)
        self._counters.add(load_microseconds=int(seconds * 1e6), loaded_bytes=good_bytes)

        good_until = {load.id: load.end for load in loads}
        for wanted in shards:
            for chunk in np.flatnonzero(~wanted.is_good):
                load, stored = wanted.objects[chunk]
                good_until[load.id] = max(load.start, min(good_until[load.id], stored.start))
        return Loaded(good_until, seconds)

    def _copy_in(self, session: PinnedSession, shards: list[_Wanted]) -> None:
        try:
            # Each batch is located and queued while the one before it is being copied.
            finish_previous: Callable[[], None] = lambda: None  # noqa: E731
            for wanted in shards:
                for batch in self._in_place(session, wanted):
                    finish_previous, finish = self._start(batch), finish_previous
                    finish()
            finish_previous()
            for wanted in shards:
                for batch in self._fetched(session, wanted):
                    self._start(batch)()
        finally:
            if corrupt := [wanted for wanted in shards if wanted.is_corrupt.any()]:
                self._discard(session, corrupt)

    def _start(self, batch: _Batch) -> Callable[[], None]:
        wanted, chunks, objects = batch
        keys = [wanted.keys[chunk] for chunk in chunks]
        table = wanted.format.plan_load(keys, objects, wanted.pages[chunks])
        self.lane.check_open()
        page_sums = self._stream.start(table, self.model_is_idle)

        def finish() -> None:
            wanted.is_good[chunks] = wanted.format.verify(objects, page_sums())
            wanted.is_corrupt[chunks] = ~wanted.is_good[chunks]

        return finish

    def _in_place(self, session: PinnedSession, wanted: _Wanted) -> Iterator[_Batch]:
        """Batches that can be read where they lie. Other stored chunks go to `elsewhere`."""
        size, limit = wanted.format.object_bytes, wanted.format.batch_chunks
        first, count = 0, min(limit, -(-_FIRST_BATCH_BYTES // size))
        while keys := wanted.keys[first : first + count]:
            offsets = session.locate(keys, size)
            objects = np.zeros(len(offsets), np.uint64)
            if self._segment is not None:
                objects = self._segment.addresses(offsets, size)
            is_stored = np.not_equal(offsets, wire.MISSING)
            wanted.elsewhere += (first + np.flatnonzero(is_stored & (objects == 0))).tolist()
            if len(here := np.flatnonzero(objects)):
                self._counters.add(chunks_read_in_place=len(here))
                yield _Batch(wanted, first + here, objects[here])
            first, count = first + count, min(limit, count * _GROWTH)

    def _fetched(self, session: PinnedSession, wanted: _Wanted) -> Iterator[_Batch]:
        """Batches brought into staging, each valid until the next is asked for."""
        keys, limit = wanted.keys, wanted.format.batch_chunks
        for first in range(0, len(wanted.elsewhere), limit):
            chunks = wanted.elsewhere[first : first + limit]
            # Asked for a key twice, Mooncake 0.3.13 fills one buffer and reports both.
            distinct = list(dict.fromkeys(keys[chunk] for chunk in chunks))
            slots = wanted.format.slots(session.staging_address, len(distinct))
            arrived = session.get(distinct, wanted.format.object_bytes)
            self._counters.add(batch_gets=1, chunks_fetched=sum(arrived))
            slot_of = {key: at for key, at, ok in zip(distinct, slots, arrived, strict=True) if ok}
            if present := [chunk for chunk in chunks if keys[chunk] in slot_of]:
                objects = np.array([slot_of[keys[chunk]] for chunk in present])
                yield _Batch(wanted, np.array(present), objects)

    def _discard(self, session: PinnedSession, shards: list[_Wanted]) -> None:
        corrupt = [(each, chunk) for each in shards for chunk in np.flatnonzero(each.is_corrupt)]
        logger.warning("KV pool: %d chunks failed their checksum and are recomputed.", len(corrupt))
        self._counters.add(corrupt_chunks=len(corrupt))
        # Zero their pages: attention kernels mask unused slots, but a NaN there gets through.
        self._stream.drain()
        ctypes.memset(session.staging_address, 0, max(s.format.object_bytes for s in shards))
        for wanted, chunk in corrupt:
            zeros = wanted.format.slots(session.staging_address, 1)
            pages = wanted.pages[chunk : chunk + 1]
            self._stream.start(wanted.format.plan_load([""], zeros, pages))()
        # Mooncake ignores a put of a key that exists, so the next save needs these gone.
        session.remove([wanted.keys[chunk] for wanted, chunk in corrupt])
