"""The upstream servers: which are alive, and which has the least to do."""

import asyncio
import errno
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager

import aiohttp

from vllm_kvpool.log import logger

CHECK_SECONDS = 1
FAILURES = (aiohttp.ClientError, TimeoutError)


def describe(error: Exception) -> str:
    return str(error) or ("no answer" if isinstance(error, TimeoutError) else type(error).__name__)


class Server:
    def __init__(self, role: str, url: str) -> None:
        self.url, self.name = url, f"{role} server {url}"
        self.up: bool | None = None  # Until the first check ends.
        self.silent = False
        self.heard_at = time.monotonic()
        self.work = 0
        self.chosen_at = 0.0
        self._deadlines: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def working(self, amount: int) -> AsyncIterator[None]:
        """Count a request's work. It has no time limit, unless the server falls silent."""
        async with asyncio.timeout(None) as deadline:
            self._deadlines.add(deadline)
            self.work += amount
            self.chosen_at = time.monotonic()
            try:
                yield
            except aiohttp.ClientConnectorError as error:
                self._mark(describe(error))
                raise
            finally:
                self.work -= amount
                self._deadlines.discard(deadline)

    async def watch(self, session: aiohttp.ClientSession, patience: float) -> None:
        while True:
            problem = await self._check(session, patience)
            self._mark(problem)
            self.silent = problem is not None and time.monotonic() - self.heard_at >= patience
            while self.silent and self._deadlines:
                self._deadlines.pop().reschedule(0)
            await asyncio.sleep(CHECK_SECONDS)

    async def _check(self, session: aiohttp.ClientSession, patience: float) -> str | None:
        try:
            async with (
                asyncio.timeout(patience),
                session.get(f"{self.url}/health", allow_redirects=False) as reply,
            ):
                await reply.read()
        except FAILURES as error:
            # A server that is shutting down refuses connections while it finishes its requests.
            if isinstance(error, OSError) and error.errno == errno.ECONNREFUSED:
                self.heard_at = time.monotonic()
            return describe(error)
        self.heard_at = time.monotonic()
        return None if reply.status == 200 else f"/health answers {reply.status} {reply.reason}"

    def _mark(self, problem: str | None) -> None:
        if problem is None and not self.up:
            logger.info("The %s is up", self.name)
        elif problem is not None and self.up is not False:
            logger.warning("The %s is down: %s", self.name, problem)
        self.up = problem is None


def in_turn(servers: Iterable[Server], *, even_if_down: bool) -> Iterator[Server]:
    """Each usable server once, choosing anew at each step. Equally busy ones take turns."""
    untried = list(servers)
    while usable := [s for s in untried if s.up is not False or (even_if_down and not s.silent)]:
        best = min(usable, key=lambda s: (not s.up, s.work, s.chosen_at))
        untried.remove(best)
        yield best
