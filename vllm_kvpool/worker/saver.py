"""Saving: gather pages into staging, then have the pool server put them."""

import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from vllm_kvpool import metrics
from vllm_kvpool.device import Words
from vllm_kvpool.errors import PoolError
from vllm_kvpool.jobs import Span
from vllm_kvpool.worker import chunk_format
from vllm_kvpool.worker.chunk_format import Blocks, ChunkFormat
from vllm_kvpool.worker.mover import Mover, skipped
from vllm_kvpool.worker.pinned import PinnedSession
from vllm_kvpool.worker.shard import Shard

# A full pool refuses puts while all that it holds is leased, by Mooncake's default for 10 s.
_RETRY_SECONDS = 12.0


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

    def __init__(self, *arguments: Any) -> None:
        # Sealed objects that wait in staging for room in the pool. They hold no KV blocks.
        self._refused: dict[str, _Staged] = {}
        self._incomplete_prefixes: list[list[str]] = []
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

        ended = self.lane.submit(lambda: self._save(spans, after, release), is_urgent)
        ended.add_done_callback(release)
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
                    began, size = time.perf_counter(), 0
                    for shard, unsaved in zip(self._shards, by_shard, strict=True):
                        blocks = shard.format.blocks(shard.own(spans))
                        size += len(unsaved) * shard.format.object_bytes
                        self._copy_out(session, shard.format, blocks, unsaved, after_staging)
                    cause, seconds = metrics.FULL, time.perf_counter() - began
                    self._counters.sample(save_seconds=seconds, save_size_bytes=size)
        finally:
            self._count_dropped(cause, by_shard)
        return not any(by_shard) and self._refused.keys().isdisjoint(keys)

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
        objects = shape.slots(session.staging_address, shape.batch_chunks)
        size = shape.object_bytes
        while free := self._free_slots(shape)[: len(unsaved)]:
            batch = dict(itertools.islice(unsaved.items(), len(free)))
            self._stage(shape, batch, objects[free], blocks)
            after_staging(len(batch))
            give_up_at = time.monotonic() + _RETRY_SECONDS
            staged = {
                key: _Staged(slot, size, chunk.counted_tokens, give_up_at)
                for (key, chunk), slot in zip(batch.items(), free, strict=True)
            }
            refused = self._put(session, staged)
            waiting_bytes = sum(each.size for each in self._refused.values())
            room = (chunk_format.STAGING_BYTES // 2 - waiting_bytes) // size
            self._refused.update(itertools.islice(refused.items(), room))
            for key in batch.keys() - list(refused)[room:]:
                del unsaved[key]
            if len(refused) > room:
                return  # Chunks behind a hole are of no use.

    def _free_slots(self, shape: ChunkFormat) -> list[int]:
        return shape.free_slots((x.slot * x.size, x.size) for x in self._refused.values())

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

    def _put(self, session: PinnedSession, staged: dict[str, _Staged]) -> dict[str, _Staged]:
        """Returns those that the pool refused."""
        refused = dict(staged)
        for size in dict.fromkeys(each.size for each in staged.values()):
            keys = [key for key, each in staged.items() if each.size == size]
            has_landed = session.put(keys, size, [staged[key].slot for key in keys])
            landed = [refused.pop(key) for key in itertools.compress(keys, has_landed)]
            tokens = sum(each.counted_tokens for each in landed)
            self._counters.add(saved_tokens=tokens, saved_bytes=size * len(landed))
        return refused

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
                self._refused = self._put(session, self._refused)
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
