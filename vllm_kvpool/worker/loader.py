"""The one load routine. Loading modes differ only in who waits for it."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from vllm_kvpool import metrics
from vllm_kvpool.device import Copy, Stage, Words
from vllm_kvpool.errors import PoolError, ServerGoneError
from vllm_kvpool.jobs import Load, LoadEnd, count_tokens
from vllm_kvpool.log import logger
from vllm_kvpool.worker.intake import Intake
from vllm_kvpool.worker.layerwise import Gates
from vllm_kvpool.worker.mover import Mover, skipped
from vllm_kvpool.worker.pinned import PinnedSegment, PinnedSession
from vllm_kvpool.worker.wanted import CORRUPT, Wanted, sum_up

# How far a queue of loads may fall behind computing the same tokens.
_SLACK_SECONDS = 1.0
# About 5 ms over PCIe 5. Such a load goes ahead of longer ones, even of one that has begun.
_SHORT_BYTES = 256 << 20


class Loaded(NamedTuple):
    ends: dict[int, LoadEnd]
    seconds: float


class _Queued(NamedTuple):
    after: object
    task: Callable[[], Loaded | None]
    future: Future[Loaded | None]


class Loader(Mover):
    purpose = "loads"
    _staging_batches = 2  # TCP is quick only with much under way.
    model_is_idle = True
    """Set by the model's thread at each step, and read before each batch."""
    _segment: PinnedSegment | None = None
    _idle_since = _seconds_behind = 0.0

    def __init__(self, *arguments: Any) -> None:
        self._short_loads: deque[_Queued] = deque()
        super().__init__(*arguments)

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
                self._segment = PinnedSegment(file, session.greeting.part_bytes, self._device)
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

    def in_batches(self, loads: Iterable[Load]) -> list[list[Load]]:
        """Short ones together, for as long as they stay short."""
        batches: list[list[Load]] = []
        room = -1.0
        for size, load in sorted(((self.bytes_of(x), x) for x in loads), key=lambda each: each[0]):
            if size > room:
                batches.append([])
                room = _SHORT_BYTES
            batches[-1].append(load)
            room -= size
        return batches

    def bytes_of(self, *loads: Load) -> float:
        return sum(
            count_tokens(each.own(load.spans)) * each.format.payload_bytes / each.format.chunk_size
            for load in loads
            for each in self._shards
        )

    def submit(
        self,
        loads: Sequence[Load],
        after: object,
        compute_seconds: float = math.inf,
        gates: Gates | None = None,
    ) -> Future[Loaded | None]:
        """Run the loads together. The result is None if nothing was tried."""
        if not self.is_up:
            return skipped()
        submitted = time.perf_counter()
        is_short = self.bytes_of(*loads) <= _SHORT_BYTES

        def load() -> Loaded | None:
            if submitted > self._idle_since:
                self._seconds_behind = 0
            while self._short_loads and self._short_loads[0].future.done():
                self._short_loads.popleft()
            if not self._await_model(after):
                return None
            idle_since, self._idle_since = self._idle_since, math.inf
            allowed_seconds = _SLACK_SECONDS + compute_seconds - self._seconds_behind
            try:
                loaded = self._load(loads, allowed_seconds, not is_short, gates)
            finally:
                self._idle_since = max(idle_since, time.perf_counter())
            self._seconds_behind = max(0, self._seconds_behind + loaded.seconds - compute_seconds)
            return loaded

        future = self.lane.submit(load)
        if is_short:
            self._short_loads.append(_Queued(after, load, future))
        return future

    def _ready_short_loads(self) -> list[_Queued]:
        waiting = [each for each in self._short_loads.copy() if not each.future.done()]
        return [each for each in waiting if self._device.has_reached(each.after)]

    def _start_copy(self, copy: Copy, stages: Sequence[Stage]) -> Callable[[], Words]:
        self.lane.check_open()
        return self._stream.start(copy, self.model_is_idle, stages)

    def _load(
        self, loads: Sequence[Load], allowed_seconds: float, gives_way: bool, gates: Gates | None
    ) -> Loaded:
        began = time.perf_counter()
        shards = [Wanted(shard, loads) for shard in self._shards]

        def give_way() -> None:
            nonlocal began
            if gives_way and (ready := self._ready_short_loads()):
                intake.settle()
                paused_at, deadline = time.perf_counter(), session.deadline
                for each in ready:
                    self.lane.carry_out(each.task, each.future)
                pause = time.perf_counter() - paused_at
                began, session.deadline = began + pause, deadline + pause
                if not self._link.is_up:
                    raise PoolError("another load has failed")

        try:
            with suppress(PoolError), self._link.session(allowed_seconds) as session:
                intake = Intake(session, self._segment, self._start_copy, self._counters)
                if gates is None:
                    intake.run(shards, give_way)
                else:
                    intake.run_by_layer(shards, gates)
        finally:
            self._stream.drain()  # vLLM may reuse the blocks as soon as it hears of the load.
            with suppress(PoolError):
                self._discard_corrupt(shards)
        seconds = time.perf_counter() - began
        good_bytes = np.sum([wanted.good_bytes() for wanted in shards], axis=0).tolist()
        for source, size in zip(metrics.SOURCES, good_bytes, strict=True):
            self._counters.add(source, loaded_bytes=size)
        self._counters.sample(load_seconds=seconds, load_size_bytes=sum(good_bytes))
        return Loaded(sum_up(loads, shards), seconds)

    def _discard_corrupt(self, shards: list[Wanted]) -> None:
        keys = [each.keys[i] for each in shards for i in np.flatnonzero(each.fates == CORRUPT)]
        if not keys:
            return
        logger.warning("KV pool: %d chunks failed their checksum and are recomputed.", len(keys))
        self._counters.add(corrupt_chunks=len(keys))
        # Mooncake ignores a put of a key that exists, so the next save needs these gone.
        with self._link.session() as session:
            session.remove(keys)
