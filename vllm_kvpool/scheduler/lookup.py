"""Asking the pool how much of a prompt it has, off the scheduler's thread."""

import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass

from vllm_kvpool.background import Lane
from vllm_kvpool.config import PoolSettings
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.launch import join_or_start
from vllm_kvpool.pool.link import Link
from vllm_kvpool.scheduler.search import Found, Search

# Most lookups take less than this, and waiting for one spares its request a whole step.
_WAIT_SECONDS_PER_STEP = 0.003
_DEADLINE_SECONDS = 0.6
_NOTHING = Found(0, 0)


@dataclass(frozen=True)
class Lookup:
    start: int
    found: Future[Found | None]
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

    def begin(self, search: Search) -> Lookup | None:
        """None while the pool is down."""
        if not self._link.is_up:
            return None
        future = self._lane.submit(lambda: self._run(search))
        lookup = Lookup(search.start, future, time.monotonic())
        # The only wait, so that a slow pool does not lengthen every step until it answers.
        if self._wait_seconds > 0:
            wait([future], self._wait_seconds)
            self._wait_seconds -= time.monotonic() - lookup.began
        return lookup

    def result(self, lookup: Lookup | None) -> Found | None:
        """None if the pool is yet to answer."""
        if lookup is None or lookup.found.cancelled():
            return _NOTHING
        if lookup.found.done():
            return lookup.found.result() or _NOTHING
        if time.monotonic() < lookup.began + _DEADLINE_SECONDS and self._link.is_up:
            return None
        lookup.found.cancel()
        return _NOTHING

    def end_step(self) -> None:
        self._wait_seconds = _WAIT_SECONDS_PER_STEP

    def _run(self, search: Search) -> Found | None:
        with suppress(PoolError), self._link.session(_DEADLINE_SECONDS) as session:
            return search.run(session.exists)
        return None

    def close(self) -> None:
        self._lane.close()
