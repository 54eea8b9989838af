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
from vllm_kvpool.jobs import Span
from vllm_kvpool.log import logger
from vllm_kvpool.pool import wire
from vllm_kvpool.worker.mover import Mover, skipped
from vllm_kvpool.worker.pinned import PinnedSegment, PinnedSession

# How far a queue of loads may fall behind computing the same tokens.
_SLACK_SECONDS = 1.0


class _Batch(NamedTuple):
    """Chunks, by their index in the load, and the host addresses of their objects."""

    chunks: NDArray[np.intp]
    objects: Words


class Loaded(NamedTuple):
    good_until: list[int]
    """For each span, the token up to which it arrived."""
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
        self, spans: Sequence[Span], after: object, compute_seconds: float = math.inf
    ) -> Future[Loaded | None]:
        """Load the spans together. The result is None if nothing was tried."""
        if not self._link.is_up:
            return skipped()
        submitted = time.perf_counter()

        def load() -> Loaded | None:
            if submitted > self._idle_since:
                self._seconds_behind = 0
            if not self._await_model(after):
                return None
            loaded = self._load(spans, _SLACK_SECONDS + compute_seconds - self._seconds_behind)
            self._seconds_behind = max(0, self._seconds_behind + loaded.seconds - compute_seconds)
            self._idle_since = time.perf_counter()
            return loaded

        return self.lane.submit(load)

    def _load(self, spans: Sequence[Span], allowed_seconds: float) -> Loaded:
        began = time.perf_counter()
        keys = [key for span in spans for key in span.keys]
        is_good = np.zeros(len(keys), bool)
        try:
            with suppress(PoolError), self._link.session(allowed_seconds) as session:
                self._copy_in(session, keys, self._format.pages(spans), is_good)
        finally:
            self._stream.drain()  # vLLM may reuse the blocks as soon as it hears of the load.
        seconds = time.perf_counter() - began
        self._counters.add(load_microseconds=int(seconds * 1e6))

        good_until, first, size = [], 0, self._format.chunk_size
        for span in spans:
            good_chunks = int(is_good[first : first + len(span.keys)].cumprod().sum())
            end = (span.start // size + good_chunks) * size
            good_until.append(max(span.start, min(span.end, end)))
            first += len(span.keys)
        return Loaded(good_until, seconds)

    def _copy_in(
        self, session: PinnedSession, keys: list[str], pages: Words, is_good: NDArray[np.bool_]
    ) -> None:
        is_corrupt = np.zeros_like(is_good)

        def start(batch: _Batch) -> Callable[[], None]:
            batch_keys = [keys[chunk] for chunk in batch.chunks]
            table = self._format.plan_load(batch_keys, batch.objects, pages[batch.chunks])
            self.lane.check_open()
            page_sums = self._stream.start(table, self.model_is_idle)

            def finish() -> None:
                is_good[batch.chunks] = self._format.verify(batch.objects, page_sums())
                is_corrupt[batch.chunks] = ~is_good[batch.chunks]

            return finish

        elsewhere: list[int] = []
        try:
            # Each batch is located and queued while the one before it is being copied.
            finish_previous: Callable[[], None] = lambda: None  # noqa: E731
            for batch in self._in_place(session, keys, elsewhere):
                finish_previous, finish = start(batch), finish_previous
                finish()
            finish_previous()
            for batch in self._fetched(session, keys, elsewhere):
                start(batch)()
        finally:
            if is_corrupt.any():
                self._discard(session, keys, pages, np.flatnonzero(is_corrupt))

    def _in_place(
        self, session: PinnedSession, keys: list[str], elsewhere: list[int]
    ) -> Iterator[_Batch]:
        """Batches that can be read where they lie. Other stored chunks go to `elsewhere`."""
        size, limit = self._format.object_bytes, self._format.batch_chunks
        for first in range(0, len(keys), limit):
            offsets = session.locate(keys[first : first + limit], size)
            objects = np.zeros(len(offsets), np.uint64)
            if self._segment is not None:
                objects = self._segment.addresses(offsets, size)
            is_stored = np.not_equal(offsets, wire.MISSING)
            elsewhere += (first + np.flatnonzero(is_stored & (objects == 0))).tolist()
            if len(here := np.flatnonzero(objects)):
                self._counters.add(chunks_read_in_place=len(here))
                yield _Batch(first + here, objects[here])

    def _fetched(
        self, session: PinnedSession, keys: list[str], chunks: list[int]
    ) -> Iterator[_Batch]:
        """Batches brought into staging, each valid until the next is asked for."""
        limit = self._format.batch_chunks
        for first in range(0, len(chunks), limit):
            wanted = chunks[first : first + limit]
            # Asked for a key twice, Mooncake 0.3.13 fills one buffer and reports both.
            distinct = list(dict.fromkeys(keys[chunk] for chunk in wanted))
            slots = self._format.slots(session.staging_address, len(distinct))
            arrived = session.get(distinct, self._format.object_bytes)
            self._counters.add(batch_gets=1, chunks_fetched=sum(arrived))
            slot_of = {key: at for key, at, ok in zip(distinct, slots, arrived, strict=True) if ok}
            if present := [chunk for chunk in wanted if keys[chunk] in slot_of]:
                yield _Batch(np.array(present), np.array([slot_of[keys[c]] for c in present]))

    def _discard(
        self, session: PinnedSession, keys: list[str], pages: Words, chunks: NDArray[np.intp]
    ) -> None:
        logger.warning("KV pool: %d chunks failed their checksum and are recomputed.", len(chunks))
        self._counters.add(corrupt_chunks=len(chunks))
        # Zero their pages: attention kernels mask unused slots, but a NaN there gets through.
        self._stream.drain()
        ctypes.memset(session.staging_address, 0, self._format.object_bytes)
        zeros = self._format.slots(session.staging_address, 1)
        for chunk in chunks:
            self._stream.start(self._format.plan_load([""], zeros, pages[chunk : chunk + 1]))()
        # Mooncake ignores a put of a key that exists, so the next save needs these gone.
        session.remove([keys[chunk] for chunk in chunks])
