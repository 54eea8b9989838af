"""Saving: gather pages into staging, then have the pool server put them."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from vllm_kvpool import metrics
from vllm_kvpool.device import Words
from vllm_kvpool.errors import PoolError
from vllm_kvpool.jobs import Span
from vllm_kvpool.worker.chunk_format import Blocks, ChunkFormat
from vllm_kvpool.worker.mover import Mover, skipped
from vllm_kvpool.worker.pinned import PinnedSession
from vllm_kvpool.worker.shard import Shard

# A full pool refuses puts while all that it holds is leased, by Mooncake's default for 10 s.
_RETRY_SECONDS = 12.0
# Decoding keeps the model's thread busy, and copies planned back to back would hold it up.
_PAUSE_SECONDS = 0.005
# With the batch that is being copied.
_MAX_PUTS = 4


class _Unsaved(NamedTuple):
    position: int
    tokens: int
    counted_tokens: int


class _Staged(NamedTuple):
    slot: int
    size: int
    counted_tokens: int
    give_up_at: float


class Saving(NamedTuple):
    copied: Future[None]
    """Until then its blocks are read."""
    ended: Future[bool | None]
    """True if the pool has all of its chunks."""


class Saver(Mover):
    purpose = "saves"
    tokens_per_second = 0.0
    """Of the last save that had anything to put; 0 if that fell short."""
    model_is_decoding = False
    """Set by the model's thread at each step, and read before each copy."""
    _paused_seconds = 0.0

    def __init__(self, *arguments: Any) -> None:
        # Sealed objects that wait in staging for room in the pool. They hold no KV blocks.
        self._refused: dict[str, _Staged] = {}
        self._incomplete_prefixes: list[list[str]] = []
        # For each save that has yet to end, in no order: whether it is urgent.
        self._open: dict[Future[None], bool] = {}
        super().__init__(*arguments)

    def _open_session(self) -> PinnedSession:
        # They were in the last session's staging.
        self._give_up(metrics.UNAVAILABLE, list(self._refused))
        return super()._open_session()

    def submit(self, spans: Sequence[Span], after: object, is_urgent: bool = False) -> Saving:
        """Save spans that begin on chunk boundaries."""
        if not self.is_up:
            self._count_dropped(metrics.UNAVAILABLE, [_own_objects(x, spans) for x in self._shards])
            return Saving(skipped(), skipped())
        copied: Future[None] = Future()

        def release(*_: object) -> None:
            if not copied.done():
                copied.set_result(None)

        self._open[copied] = is_urgent
        ended = self.lane.submit(lambda: self._save(spans, after, release), is_urgent)
        ended.add_done_callback(release)
        ended.add_done_callback(lambda _: self._open.pop(copied))
        return Saving(copied, ended)

    def _save(self, spans: Sequence[Span], after: object, release: Callable[[], None]) -> bool:
        by_shard = [_own_objects(shard, spans) for shard in self._shards]
        keys, cause = [key for unsaved in by_shard for key in unsaved], metrics.UNAVAILABLE
        try:
            with suppress(PoolError), self._link.session() as session:
                present = {*itertools.compress(keys, session.exists(keys)), *self._refused}
                for unsaved in by_shard:
                    for key in present & unsaved.keys():
                        del unsaved[key]

                def after_staging(chunks: int) -> None:
                    if chunks == sum(map(len, by_shard)):
                        release()

                if any(by_shard) and self._await_model(after):
                    began, size, tokens, self._paused_seconds = time.perf_counter(), 0, 0, 0.0
                    for shard, unsaved in zip(self._shards, by_shard, strict=True):
                        blocks = shard.format.blocks(shard.own(spans))
                        size += len(unsaved) * shard.format.object_bytes
                        tokens = max(tokens, len(unsaved) * shard.format.chunk_size * shard.copies)
                        self._copy_out(session, shard.format, blocks, unsaved, after_staging)
                    cause, seconds = metrics.FULL, time.perf_counter() - began
                    self._counters.sample(save_seconds=seconds, save_size_bytes=size)
                    # Puts go on during a pause, so its time may or may not be the pool's.
                    least, most = tokens / seconds, tokens / (seconds - self._paused_seconds)
                    self.tokens_per_second = max(least, min(self.tokens_per_second, most))
        finally:
            if falls_short := any(by_shard) or not self._refused.keys().isdisjoint(keys):
                self.tokens_per_second = 0
            self._count_dropped(cause, by_shard)
        return not falls_short

    def _count_dropped(self, cause: str, by_shard: list[dict[str, _Unsaved]]) -> None:
        tokens = sum(each.counted_tokens for unsaved in by_shard for each in unsaved.values())
        self._counters.add(cause, dropped_save_tokens=tokens)

    def _copy_out(
        self,
        session: PinnedSession,
        shape: ChunkFormat,
        blocks: Blocks,
        unsaved: dict[str, _Unsaved],
        after_staging: Callable[[int], None],
    ) -> None:
        """Put the chunks, removing each from `unsaved` as it lands or is left to wait."""
        size, waiting = shape.object_bytes, list(unsaved)
        puts: deque[dict[str, _Staged]] = deque()
        while True:
            may_start = waiting and len(puts) < _MAX_PUTS
            if may_start and (free := self._free_slots(session, shape, puts)[: len(waiting)]):
                keys, waiting = waiting[: len(free)], waiting[len(free) :]
                self._give_way()
                objects = shape.addresses(session.staging_address, free)
                self._stage(shape, {key: unsaved[key] for key in keys}, objects, blocks)
                give_up_at = time.monotonic() + _RETRY_SECONDS
                puts.append(
                    {
                        key: _Staged(slot, size, unsaved[key].counted_tokens, give_up_at)
                        for key, slot in zip(keys, free, strict=True)
                    }
                )
                after_staging(sum(map(len, puts)))
                session.start("put", keys, size, free)
            elif puts:
                batch = puts.popleft()
                lost = self._keep(session, self._count_landed(batch, session.finish()), size)
                for key in batch.keys() - lost:
                    del unsaved[key]
                if lost:
                    waiting = []  # Chunks behind a hole are of no use.
            else:
                return

    def _give_way(self) -> None:
        """Pause for the model, unless a hand-off or another save is waiting."""
        if self.model_is_decoding and list(self._open.values()) == [False]:
            began = time.perf_counter()
            time.sleep(_PAUSE_SECONDS)
            self._paused_seconds += time.perf_counter() - began

    def _free_slots(
        self, session: PinnedSession, shape: ChunkFormat, batches: Iterable[dict[str, _Staged]]
    ) -> list[int]:
        """For one put."""
        staged = (each for batch in (self._refused, *batches) for each in batch.values())
        busy = ((each.slot * each.size, each.size) for each in staged)
        return shape.free_slots(session.staging_bytes, _MAX_PUTS, busy)

    def _keep(self, session: PinnedSession, refused: dict[str, _Staged], size: int) -> list[str]:
        """For another try, in up to half of staging. Returns those that do not fit."""
        waiting_bytes = sum(each.size for each in self._refused.values())
        room = (session.staging_bytes // 2 - waiting_bytes) // size
        self._refused.update(itertools.islice(refused.items(), room))
        return list(refused)[room:]

    def _stage(
        self, shape: ChunkFormat, batch: dict[str, _Unsaved], objects: Words, blocks: Blocks
    ) -> None:
        copy = shape.plan_save(list(batch), objects, blocks[[c.position for c in batch.values()]])
        self.lane.check_open()
        shape.seal(objects, self._stream.start(copy)())
        for index, (key, chunk) in enumerate(batch.items()):
            if chunk.tokens < shape.chunk_size:
                shape.blank(int(objects[index]), chunk.tokens)
                blanked = objects[index : index + 1]
                shape.seal(blanked, self._stream.start(shape.plan_sum([key], blanked))())
        self.lane.check_open()  # Had the cache been freed meanwhile, that sealed garbage.

    def _count_landed(
        self, batch: dict[str, _Staged], has_landed: list[bool]
    ) -> dict[str, _Staged]:
        """Returns those that the pool refused."""
        refused = dict(batch)
        landed = [refused.pop(key) for key in itertools.compress(batch, has_landed)]
        tokens, size = sum(x.counted_tokens for x in landed), sum(x.size for x in landed)
        self._counters.add(saved_tokens=tokens, saved_bytes=size)
        return refused

    def _put_again(self, session: PinnedSession) -> None:
        for size in dict.fromkeys(each.size for each in self._refused.values()):
            batch = {key: each for key, each in self._refused.items() if each.size == size}
            has_landed = session.put(list(batch), size, [each.slot for each in batch.values()])
            for key in batch.keys() - self._count_landed(batch, has_landed):
                del self._refused[key]

    def _refresh(self, prefixes: list[list[str]]) -> None:
        super()._refresh(prefixes)
        # A chunk that lands later would count as more recent than its head.
        waiting = self._refused.keys()
        incomplete = [keys for keys in prefixes if not waiting.isdisjoint(keys)]
        self._incomplete_prefixes = (self._incomplete_prefixes + incomplete)[-len(waiting) :]

    def _upkeep(self) -> bool:
        super()._upkeep()
        if waiting := len(self._refused):
            with suppress(PoolError), self._link.session() as session:
                self._put_again(session)
                if len(self._refused) < waiting:
                    prefixes, self._incomplete_prefixes = self._incomplete_prefixes, []
                    self._refresh(prefixes)
            now = time.monotonic()
            overdue = [key for key, each in self._refused.items() if each.give_up_at < now]
            self._give_up(metrics.FULL, overdue)
        return False

    def _give_up(self, cause: str, keys: list[str]) -> None:
        tokens = sum(self._refused.pop(key).counted_tokens for key in keys)
        self._counters.add(cause, dropped_save_tokens=tokens)


def _own_objects(shard: Shard, spans: Sequence[Span]) -> dict[str, _Unsaved]:
    objects = (stored for span in shard.own(spans) for stored in shard.objects(span))
    return {
        stored.key: _Unsaved(position, tokens, tokens * shard.counts_tokens)
        for position, stored in enumerate(objects)
        if (tokens := stored.end - stored.start) and shard.is_own_turn(stored)
    }
