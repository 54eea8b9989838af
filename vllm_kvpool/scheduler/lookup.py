"""Asking the pool how much of a prompt it has, off the scheduler's thread."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass

from vllm_kvpool.background import Lane
from vllm_kvpool.config import PoolSettings
from vllm_kvpool.errors import PoolError
from vllm_kvpool.keys import Chunk
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.launch import join_or_start
from vllm_kvpool.pool.link import Link

# Most lookups take less than this, and waiting for one spares its request a whole step.
_WAIT_SECONDS_PER_STEP = 0.003
_DEADLINE_SECONDS = 0.6
# A miss usually shows in the first batch, and then the other keys are never built.
_FIRST_BATCH_CHUNKS = 512
_BATCH_CHUNKS = 4096

ChunksOf = Callable[[int, int], list[Chunk]]


@dataclass(frozen=True)
class Lookup:
    start: int
    stored_until: Future[int | None]
    began: float


class Lookups:
    """Every engine has this, loading or not, so it is also what restarts a dead local pool."""

    def __init__(self, settings: PoolSettings) -> None:
        self._settings = settings
        self._may_start_server = True
        self._wait_seconds = _WAIT_SECONDS_PER_STEP
        self._link = Link("lookups", self._open_session)
        self._lane = Lane("kvpool-lookup", self._link.tend, self._link.close)
        self._lane.submit(self._link.tend).result()

    @property
    def is_up(self) -> bool:
        return self._link.is_up

    def _open_session(self) -> Session:
        if self._may_start_server:
            session = join_or_start(self._settings)
            # Starting a server in place of the operator's would keep theirs from coming back.
            self._may_start_server = session.greeting.on_demand
        else:
            session = Session(ServerFiles(self._settings.master_server_address))
        session.probe()
        return session

    def begin(self, chunks_of: ChunksOf, chunk_size: int, start: int, end: int) -> Lookup | None:
        """None while the pool is down. `chunks_of` is called on another thread."""
        if not self._link.is_up:
            return None
        future = self._lane.submit(lambda: self._stored_until(chunks_of, chunk_size, start, end))
        lookup = Lookup(start, future, time.monotonic())
        # The only wait, so that a slow pool does not lengthen every step until it answers.
        if self._wait_seconds > 0:
            wait([future], self._wait_seconds)
            self._wait_seconds -= time.monotonic() - lookup.began
        return lookup

    def result(self, lookup: Lookup) -> int | None:
        """The token up to which the pool has every chunk, or None if it is yet to answer."""
        future = lookup.stored_until
        if future.done():
            return 0 if future.cancelled() else future.result() or 0
        if time.monotonic() < lookup.began + _DEADLINE_SECONDS and self._link.is_up:
            return None
        future.cancel()
        return 0

    def end_step(self) -> None:
        self._wait_seconds = _WAIT_SECONDS_PER_STEP

    def _stored_until(self, chunks_of: ChunksOf, chunk_size: int, start: int, end: int) -> int:
        batch_tokens = _FIRST_BATCH_CHUNKS * chunk_size
        with suppress(PoolError), self._link.session(_DEADLINE_SECONDS) as session:
            while chunks := chunks_of(start, min(end, start + batch_tokens)):
                found = session.exists([chunk.key for chunk in chunks])
                if not all(found):
                    return chunks[found.index(False)].start
                start, batch_tokens = chunks[-1].end, _BATCH_CHUNKS * chunk_size
        return start

    def close(self) -> None:
        self._lane.close()
