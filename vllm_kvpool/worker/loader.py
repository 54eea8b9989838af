"""The one load routine. Loading modes differ only in who waits for it."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from vllm_kvpool.errors import PoolError, ServerGoneError
from vllm_kvpool.jobs import Load, count_tokens
from vllm_kvpool.worker.intake import Intake, Wanted
from vllm_kvpool.worker.mover import Mover, skipped
from vllm_kvpool.worker.pinned import PinnedSegment, PinnedSession

# How far a queue of loads may fall behind computing the same tokens.
_SLACK_SECONDS = 1.0
# About 5 ms over PCIe 5. Such a load goes ahead of longer ones, even of one that has begun.
_SHORT_BYTES = 256 << 20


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
        is_short = all(map(self.is_short, loads))

        def load() -> Loaded | None:
            if submitted > self._idle_since:
                self._seconds_behind = 0
            if not self._await_model(after):
                return None
            allowed_seconds = _SLACK_SECONDS + compute_seconds - self._seconds_behind
            loaded = self._load(loads, allowed_seconds, gives_way=not is_short)
            self._seconds_behind = max(0, self._seconds_behind + loaded.seconds - compute_seconds)
            self._idle_since = time.perf_counter()
            return loaded

        return self.lane.submit(load, is_urgent=is_short)

    def is_short(self, load: Load) -> bool:
        return (
            sum(
                count_tokens(shard.own(load.spans))
                * shard.format.payload_bytes
                / shard.format.chunk_size
                for shard in self._shards
            )
            <= _SHORT_BYTES
        )

    def _load(self, loads: Sequence[Load], allowed_seconds: float, gives_way: bool) -> Loaded:
        began = time.perf_counter()
        shards = [Wanted(shard, loads) for shard in self._shards]

        def before_batch() -> bool:
            nonlocal began
            self.lane.check_open()
            if gives_way and self.lane.has_urgent_tasks():
                intake.settle()
                paused_at, deadline = time.perf_counter(), session.deadline
                self.lane.run_urgent_tasks()
                pause = time.perf_counter() - paused_at
                began, session.deadline = began + pause, deadline + pause
                if not session.is_open:
                    raise PoolError("another load has failed")
            return self.model_is_idle

        try:
            with suppress(PoolError), self._link.session(allowed_seconds) as session:
                intake = Intake(session, self._segment, self._stream, self._counters)
                intake.run(shards, before_batch)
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
