"""The circuit breaker between one of an engine's threads and the pool server."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm_kvpool.errors import PoolError, SetupError
from vllm_kvpool.log import logger
from vllm_kvpool.pool.client import Session
from vllm_kvpool.pool.key_filter import KeyFilter

# A pool that answers probes may still fail real work. Each such failure doubles the rest.
FIRST_REST_SECONDS = 0.5
LONGEST_REST_SECONDS = 8.0
_HEALTHY_AFTER_SECONDS = 10.0


class Link[SessionT: Session]:
    """After a fault, work fails at once until `tend` has a session again.

    Only `tend` connects, so no request pays for finding out whether the pool is back.
    """

    def __init__(self, purpose: str, open_session: Callable[[], SessionT]) -> None:
        self._purpose = purpose
        self._open_session = open_session
        self._session: SessionT | None = None
        self._retry_at = self._healthy_at = self._rest_seconds = 0.0
        self._has_warned = False

    @property
    def is_up(self) -> bool:
        """Safe to read from any thread."""
        return self._session is not None

    @property
    def key_filter(self) -> KeyFilter | None:
        """Safe to use from any thread."""
        session = self._session
        return session.key_filter if session else None

    @contextmanager
    def session(self, seconds: float = math.inf) -> Iterator[SessionT]:
        """Work that fails, or takes longer than `seconds`, trips the breaker."""
        if self._session is None:
            raise PoolError("the pool is down")
        self._session.deadline = time.monotonic() + seconds
        try:
            yield self._session
        except PoolError as error:
            if self._session is None:
                raise  # Work within this work has tripped it already.
            doubled = 2 * self._rest_seconds if time.monotonic() < self._healthy_at else 0
            self._rest_seconds = min(max(doubled, FIRST_REST_SECONDS), LONGEST_REST_SECONDS)
            self._trip(error, self._rest_seconds)
            raise
        finally:
            if self._session is not None and self._session.transfers:
                self._trip("a transfer was left unfinished", 0)

    def tend(self) -> None:
        """Let go of a dead server's memory, or connect if it is time to."""
        if self._session is not None:
            if self._session.server_has_left():
                self._trip("the pool server has gone", 0)
        elif time.monotonic() >= self._retry_at:
            try:
                self._session = self._open_session()
            except PoolError as error:
                self._trip(error, FIRST_REST_SECONDS)
                return
            except SetupError as error:
                logger.error("KV pool: %s", error)
                self._trip(error, LONGEST_REST_SECONDS)
                return
            self._healthy_at = time.monotonic() + _HEALTHY_AFTER_SECONDS
            if self._has_warned:
                logger.info("KV pool: %s go on.", self._purpose)
            self._has_warned = False

    def _trip(self, reason: object, rest_seconds: float) -> None:
        self.close()
        self._retry_at = time.monotonic() + rest_seconds
        if not self._has_warned:
            logger.warning("KV pool: %s pause until it answers (%s).", self._purpose, reason)
        self._has_warned = True

    def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()
