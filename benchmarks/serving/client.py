"""Sends requests to the engines, and times their streams."""

import asyncio
import json
import time
from collections.abc import Sequence
from typing import NamedTuple

import aiohttp

from benchmarks.serving.traffic import Request

_PROGRESS_SECONDS = 10


class Reply(NamedTuple):
    first_token_seconds: float
    last_token_seconds: float
    prompt_tokens: int
    cached_tokens: int
    answer_tokens: int


class Outcome(NamedTuple):
    replies: list[Reply]
    failures: list[str]
    seconds: float


class _BadReplyError(Exception):
    pass


async def _complete(session: aiohttp.ClientSession, url: str, body: bytes) -> Reply:
    began, times, usage = time.perf_counter(), [], None
    async with session.post(f"{url}/v1/completions", data=body) as response:
        if not response.ok:
            raise _BadReplyError(f"{response.status} {await response.text()}")
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise _BadReplyError(event["error"])
            if event["choices"]:
                times.append(time.perf_counter() - began)
            usage = event.get("usage") or usage
    if not times or not usage:
        raise _BadReplyError("the stream ended early")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Reply(times[0], times[-1], usage["prompt_tokens"], cached, usage["completion_tokens"])


class _Run:
    def __init__(
        self, session: aiohttp.ClientSession, urls: Sequence[str], requests: Sequence[Request]
    ) -> None:
        self._session, self._urls, self._requests = session, urls, requests
        self._waiting, self._speaking = list(requests), set[int]()
        self.replies: list[Reply] = []
        self.failures: list[str] = []

    async def _send(self, request: Request) -> None:
        try:
            url = self._urls[request.engine]
            self.replies.append(await _complete(self._session, url, request.body))
        except (aiohttp.ClientError, ValueError, _BadReplyError) as error:
            self.failures.append(f"{type(error).__name__}: {error}"[:300])

    async def send_on_arrival(self, request: Request) -> None:
        await asyncio.sleep(request.arrival_seconds)
        await self._send(request)

    async def send_in_turn(self) -> None:
        """Be one client, which never overtakes a conversation's last turn."""
        while request := next(
            (each for each in self._waiting if each.conversation not in self._speaking), None
        ):
            self._waiting.remove(request)
            self._speaking.add(request.conversation)
            await self._send(request)
            self._speaking.remove(request.conversation)

    @property
    def unfinished(self) -> int:
        return len(self._requests) - len(self.replies) - len(self.failures)

    async def print_progress(self) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            done = f"{len(self.replies)} answered, {len(self.failures)} failed"
            print(f"    {done}, {self.unfinished} to go", flush=True)


async def send(
    urls: Sequence[str], requests: Sequence[Request], clients: int | None, limit_seconds: float
) -> Outcome:
    """Whatever is unanswered `limit_seconds` after the last arrival has failed."""
    async with aiohttp.ClientSession(
        # A kept connection would race with the server's closing of it, and fail a request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        run = _Run(session, urls, requests)
        progress, began = asyncio.create_task(run.print_progress()), time.perf_counter()
        if clients is None:
            senders = [run.send_on_arrival(request) for request in requests]
        else:
            senders = [run.send_in_turn() for _ in range(clients)]
        last_arrival = max(request.arrival_seconds for request in requests)
        try:
            async with asyncio.timeout(last_arrival + limit_seconds), asyncio.TaskGroup() as tasks:
                for sender in senders:
                    tasks.create_task(sender)
        except TimeoutError:
            run.failures += ["unanswered at the time limit"] * run.unfinished
        progress.cancel()
        return Outcome(run.replies, run.failures, time.perf_counter() - began)
