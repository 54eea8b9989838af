"""Saving: gather pages into staging, then have the pool server put them."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

from vllm_kvpool.errors import PoolError
from vllm_kvpool.jobs import Span
from vllm_kvpool.worker.mover import Mover
from vllm_kvpool.worker.pinned import PinnedSession


class Saver(Mover):
    purpose = "saves"

    def submit(self, spans: Sequence[Span], after: object) -> Future[None]:
        """Save whole chunks. Their blocks may be read until the future is done."""
        return self.lane.submit(lambda: self._save(spans, after))

    def _save(self, spans: Sequence[Span], after: object) -> None:
        keys = [key for span in spans for key in span.keys]
        unsaved = {key: chunk for chunk, key in enumerate(keys)}
        try:
            with suppress(PoolError), self._link.session() as session:
                for key, is_stored in zip(
                    list(unsaved), session.exists(list(unsaved)), strict=True
                ):
                    if is_stored:
                        del unsaved[key]
                if unsaved:
                    self._copy_out(session, spans, unsaved, after)
        finally:
            self._counters.add(dropped_save_tokens=len(unsaved) * self._format.chunk_size)

    def _copy_out(
        self, session: PinnedSession, spans: Sequence[Span], unsaved: dict[str, int], after: object
    ) -> None:
        """Put the chunks, removing each from `unsaved` as it lands."""
        chunk_format, keys = self._format, list(unsaved)
        pages = chunk_format.pages(spans)
        self._stream.wait_for(after)
        for first in range(0, len(keys), chunk_format.batch_chunks):
            batch = keys[first : first + chunk_format.batch_chunks]
            slots = chunk_format.slots(session.staging_address, len(batch))
            table = chunk_format.plan_save(batch, slots, pages[[unsaved[key] for key in batch]])
            self.lane.check_open()
            chunk_format.seal(slots, self._stream.start(table)())
            self.lane.check_open()  # Had the cache been freed meanwhile, that sealed garbage.
            landed = session.put(batch, chunk_format.object_bytes)
            self._counters.add(saved_tokens=sum(landed) * chunk_format.chunk_size)
            for key, has_landed in zip(batch, landed, strict=True):
                if has_landed:
                    del unsaved[key]
            if not all(landed):
                return  # The pool is full, and chunks behind a hole are of no use.
