"""Saving: gather pages into staging, then have the pool server put them."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from vllm_kvpool.device import Words
from vllm_kvpool.errors import PoolError
from vllm_kvpool.jobs import Span, count_tokens
from vllm_kvpool.worker.mover import Mover, skipped
from vllm_kvpool.worker.pinned import PinnedSession

# A full pool refuses puts while all that it holds is leased, by Mooncake's default for 10 s.
_RETRY_SECONDS = 12.0


class _Unsaved(NamedTuple):
    position: int
    tokens: int


class _Staged(NamedTuple):
    slot: int
    tokens: int
    give_up_at: float


class Saver(Mover):
    purpose = "saves"

    def __init__(self, *arguments: Any) -> None:
        # Sealed objects that wait in staging for room in the pool. They hold no KV blocks.
        self._refused: dict[str, _Staged] = {}
        self._incomplete_prefixes: list[list[str]] = []
        super().__init__(*arguments)

    def _open_session(self) -> PinnedSession:
        self._give_up(list(self._refused))  # They were in the last session's staging.
        return super()._open_session()

    def submit(self, spans: Sequence[Span], after: object, is_urgent: bool = False) -> Future[None]:
        """Save spans that begin on chunk boundaries. Their blocks are read until it is done."""
        if not self._link.is_up:
            self._counters.add(dropped_save_tokens=count_tokens(spans))
            return skipped()
        return self.lane.submit(lambda: self._save(spans, after), is_urgent)

    def _save(self, spans: Sequence[Span], after: object) -> None:
        size, positions = self._format.chunk_size, itertools.count()
        unsaved = {
            key: _Unsaved(next(positions), min(size, span.end - start))
            for span in spans
            for key, start in zip(span.keys, range(span.start, span.end, size), strict=True)
        }
        try:
            with suppress(PoolError), self._link.session() as session:
                keys = list(unsaved)
                for key, is_stored in zip(keys, session.exists(keys), strict=True):
                    if is_stored or key in self._refused:
                        del unsaved[key]
                if unsaved and self._await_model(after):
                    self._copy_out(session, self._format.pages(spans), unsaved)
        finally:
            self._counters.add(dropped_save_tokens=sum(each.tokens for each in unsaved.values()))

    def _copy_out(self, session: PinnedSession, pages: Words, unsaved: dict[str, _Unsaved]) -> None:
        """Put the chunks, removing each from `unsaved` as it lands or is left to wait."""
        objects = self._format.slots(session.staging_address, self._format.batch_chunks)
        while unsaved:
            taken = {staged.slot for staged in self._refused.values()}
            free = [slot for slot in range(len(objects)) if slot not in taken][: len(unsaved)]
            batch = dict(itertools.islice(unsaved.items(), len(free)))
            self._stage(batch, objects[free], pages)
            give_up_at = time.monotonic() + _RETRY_SECONDS
            staged = {
                key: _Staged(slot, chunk.tokens, give_up_at)
                for (key, chunk), slot in zip(batch.items(), free, strict=True)
            }
            refused = self._put(session, staged)
            room = len(objects) // 2 - len(self._refused)
            self._refused.update(itertools.islice(refused.items(), room))
            for key in batch.keys() - list(refused)[room:]:
                del unsaved[key]
            if len(refused) > room:
                return  # Chunks behind a hole are of no use.

    def _stage(self, batch: dict[str, _Unsaved], objects: Words, pages: Words) -> None:
        chunk_format, keys = self._format, list(batch)
        table = chunk_format.plan_save(keys, objects, pages[[c.position for c in batch.values()]])
        self.lane.check_open()
        chunk_format.seal(objects, self._stream.start(table)())
        for index, (key, chunk) in enumerate(batch.items()):
            if chunk.tokens < chunk_format.chunk_size:
                chunk_format.blank(int(objects[index]), chunk.tokens)
                blanked = objects[index : index + 1]
                sums = self._stream.start(chunk_format.plan_sum([key], blanked))()
                chunk_format.seal(blanked, sums)
        self.lane.check_open()  # Had the cache been freed meanwhile, that sealed garbage.

    def _put(self, session: PinnedSession, staged: dict[str, _Staged]) -> dict[str, _Staged]:
        """Returns those that the pool refused."""
        chunks = list(staged.values())
        landed = session.put(list(staged), self._format.object_bytes, [c.slot for c in chunks])
        self._counters.add(saved_tokens=sum(c.tokens for c in itertools.compress(chunks, landed)))
        return {key: staged[key] for key, ok in zip(staged, landed, strict=True) if not ok}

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
            self._give_up([key for key, each in self._refused.items() if each.give_up_at < now])
        return False

    def _give_up(self, keys: list[str]) -> None:
        self._counters.add(dropped_save_tokens=sum(self._refused.pop(key).tokens for key in keys))
