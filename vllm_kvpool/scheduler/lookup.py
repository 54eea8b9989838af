"""Asking the pool how much of a prompt it has, off the scheduler's thread."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vllm_kvpool.background import Lane
from vllm_kvpool.config import PoolSettings
from vllm_kvpool.errors import PoolError
from vllm_kvpool.metrics import Counters
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.launch import join_or_start
from vllm_kvpool.pool.link import Link
from vllm_kvpool.scheduler.search import Found, Search

# Most lookups take less than this, and waiting for one spares its request a whole step.
_WAIT_SECONDS_PER_STEP = 0.003
_DEADLINE_SECONDS = 0.6
_NOTHING = Found(0, 0)


@dataclass
class Lookup:
    search: Search
    found: Future[Found | None]
    began: float
    asked_at: float | None = None
    """When the scheduler first wanted the answer. One that began on arrival is ahead of that."""
    meanwhile: Found | None = None
    """The answer that this one is to replace."""

    @property
    def answer(self) -> Found:
        """Once it is done."""
        return _NOTHING if self.found.cancelled() else self.found.result() or _NOTHING


class Lookups:
    """Every engine has this, loading or not, so it is also what restarts a dead local pool."""

    def __init__(self, settings: PoolSettings, counters: Counters) -> None:
        self._settings = settings
        self._counters = counters
        self._description: dict[str, Any] | None = None
        self._may_start_server = True
        self._wait_seconds = _WAIT_SECONDS_PER_STEP
        self._keys_ruled_out = self._keys_reported = 0
        self._link = Link("lookups", self._open_session)
        self._lane = Lane("kvpool-lookup", self._tend, self._close_link)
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
        if self._description is not None:
            self.introduce(self._description)
        return session

    def _tend(self) -> None:
        self._link.tend()
        self._report_misses()

    def _close_link(self) -> None:
        self._report_misses()
        self._link.close()

    def _report_misses(self) -> None:
        """Not at once, when this thread would take the GIL from the request's first step."""
        if keys := self._keys_ruled_out - self._keys_reported:
            self._keys_reported += keys
            with suppress(PoolError), self._link.session() as session:
                session.count_misses(keys)

    def _tell(self, call: Callable[[Session], object]) -> None:
        def tell() -> None:
            with suppress(PoolError), self._link.session() as session:
                call(session)

        self._lane.submit(tell)

    def introduce(self, description: dict[str, Any]) -> None:
        """For `kvpool status` and `kvpool clear`, to this server and to any later one."""
        self._description = description
        self._tell(lambda session: session.introduce(description))

    def prefetch(self, search: Search, start: int, hit: int) -> None:
        def ask(session: Session) -> None:
            if session.greeting.prefetches:
                session.prefetch(search.keys(start, hit))

        self._tell(ask)

    def begin(self, search: Search, is_urgent: bool, finds_near: bool = False) -> Lookup | None:
        """None while the pool is down."""
        if not self._link.is_up:
            return None
        if self._is_ruled_out(search):
            future = Future[Found | None]()
            future.set_result(_NOTHING)
        else:
            future = self._lane.submit(lambda: self._run(search, finds_near), is_urgent)
        return Lookup(search, future, time.monotonic())

    def _is_ruled_out(self, search: Search) -> bool:
        began, key_filter = time.perf_counter(), self._link.key_filter
        keys = search.keys_ruled_out(key_filter.may_have) if key_filter else 0
        if keys:
            self._keys_ruled_out += keys
            self._counters.sample(lookup_seconds=time.perf_counter() - began)
        return keys > 0

    def result(self, lookup: Lookup | None) -> Found | None:
        """None if the pool is yet to answer."""
        if lookup is None:
            return _NOTHING
        if lookup.asked_at is None:
            lookup.asked_at = time.monotonic()
            # The only wait, so that a slow pool does not lengthen every step until it answers.
            if self._wait_seconds > 0 and lookup.meanwhile is None:
                wait([lookup.found], self._wait_seconds)
                self._wait_seconds -= time.monotonic() - lookup.asked_at
        if lookup.found.done():
            return lookup.answer
        if time.monotonic() < lookup.asked_at + _DEADLINE_SECONDS and self._link.is_up:
            return lookup.meanwhile
        lookup.found.cancel()
        return _NOTHING

    def end_step(self) -> None:
        self._wait_seconds = _WAIT_SECONDS_PER_STEP

    def _run(self, search: Search, finds_near: bool) -> Found | None:
        began = time.perf_counter()
        with suppress(PoolError), self._link.session(_DEADLINE_SECONDS) as session:
            found = search.run(session.exists)
            if finds_near and found.hit > search.start:
                is_all_near = not (self._settings.in_cluster() or session.greeting.prefetches)
                found = found._replace(
                    near=(found if is_all_near else search.run(session.is_near)).hit
                )
            self._counters.sample(lookup_seconds=time.perf_counter() - began)
            return found
        return None

    def close(self) -> None:
        self._lane.close()
