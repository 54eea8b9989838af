"""Saving: gather pages into staging, then have the pool server put them."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from vllm_kvpool.errors import PoolError
from vllm_kvpool.jobs import Span, count_tokens
from vllm_kvpool.worker.mover import Mover, skipped
from vllm_kvpool.worker.pinned import PinnedSession

# A full pool refuses puts while all that it holds is leased, by Mooncake's default for 10 s.
_RETRY_SECONDS = 12.0


class _Staged(NamedTuple):
    slot: int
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

    def submit(self, spans: Sequence[Span], after: object) -> Future[None]:
        """Save whole chunks. Their blocks may be read until the future is done."""
        if not self._link.is_up:
            self._counters.add(dropped_save_tokens=count_tokens(spans))
            return skipped()
        return self.lane.submit(lambda: self._save(spans, after))

    def _save(self, spans: Sequence[Span], after: object) -> None:
        keys = [key for span in spans for key in span.keys]
        unsaved = {key: chunk for chunk, key in enumerate(keys) if key not in self._refused}
        try:
            with suppress(PoolError), self._link.session() as session:
                for key, is_stored in zip(
                    list(unsaved), session.exists(list(unsaved)), strict=True
                ):
                    if is_stored:
                        del unsaved[key]
                if unsaved and self._await_model(after):
                    self._copy_out(session, spans, unsaved)
        finally:
            self._counters.add(dropped_save_tokens=len(unsaved) * self._format.chunk_size)

    def _copy_out(
        self, session: PinnedSession, spans: Sequence[Span], unsaved: dict[str, int]
    ) -> None:
        """Put the chunks, removing each from `unsaved` as it lands or is left to wait."""
        chunk_format = self._format
        pages = chunk_format.pages(spans)
        all_slots = chunk_format.slots(session.staging_address, chunk_format.batch_chunks)
        while unsaved:
            taken = {staged.slot for staged in self._refused.values()}
            free = [slot for slot in range(len(all_slots)) if slot not in taken][: len(unsaved)]
            batch, objects = list(itertools.islice(unsaved, len(free))), all_slots[free]
            table = chunk_format.plan_save(batch, objects, pages[[unsaved[key] for key in batch]])
            self.lane.check_open()
            chunk_format.seal(objects, self._stream.start(table)())
            self.lane.check_open()  # Had the cache been freed meanwhile, that sealed garbage.
            landed = self._put(session, batch, free)
            for key, slot, has_landed in zip(batch, free, landed, strict=True):
                if not has_landed and len(self._refused) < len(all_slots) // 2:
                    self._refused[key] = _Staged(slot, time.monotonic() + _RETRY_SECONDS)
                if has_landed or key in self._refused:
                    del unsaved[key]
            if not unsaved.keys().isdisjoint(batch):
                return  # Chunks behind a hole are of no use.

    def _put(self, session: PinnedSession, keys: list[str], slots: list[int]) -> list[bool]:
        landed = session.put(keys, self._format.object_bytes, slots)
        self._counters.add(saved_tokens=sum(landed) * self._format.chunk_size)
        return landed

    def _refresh(self, prefixes: list[list[str]]) -> None:
        super()._refresh(prefixes)
        # A chunk that lands later would count as more recent than its head.
        waiting = self._refused.keys()
        incomplete = [keys for keys in prefixes if not waiting.isdisjoint(keys)]
        self._incomplete_prefixes = (self._incomplete_prefixes + incomplete)[-len(waiting) :]

    def _upkeep(self) -> bool:
        super()._upkeep()
        if keys := list(self._refused):
            with suppress(PoolError), self._link.session() as session:
                landed = self._put(session, keys, [self._refused[key].slot for key in keys])
                for key in itertools.compress(keys, landed):
                    del self._refused[key]
                if any(landed):
                    prefixes, self._incomplete_prefixes = self._incomplete_prefixes, []
                    self._refresh(prefixes)
            now = time.monotonic()
            self._give_up([key for key, each in self._refused.items() if each.give_up_at < now])
        return False

    def _give_up(self, keys: list[str]) -> None:
        for key in keys:
            del self._refused[key]
        self._counters.add(dropped_save_tokens=len(keys) * self._format.chunk_size)
