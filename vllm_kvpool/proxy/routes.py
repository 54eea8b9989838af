"""A request's way through a prefill server and a decode server."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from vllm_kvpool.log import logger
from vllm_kvpool.proxy.bodies import Body, read_hand_off
from vllm_kvpool.proxy.messages import VIA, Refusal, end_to_end, read_body
from vllm_kvpool.proxy.servers import FAILURES, Server, describe, in_turn
from vllm_kvpool.proxy.settings import ProxySettings


class Routes:
    def __init__(self, settings: ProxySettings, session: aiohttp.ClientSession) -> None:
        self._settings, self._session = settings, session
        self.prefill = [Server("prefill", url) for url in dict.fromkeys(settings.prefill)]
        self.decode = [Server("decode", url) for url in dict.fromkeys(settings.decode)]

    async def health(self, request: web.Request) -> web.Response:
        counts = {
            role: {"up": sum(bool(server.up) for server in servers), "total": len(servers)}
            for role, servers in (("prefill", self.prefill), ("decode", self.decode))
        }
        if not counts["decode"]["up"]:
            raise Refusal(503, "no decode server is up")
        return web.json_response(counts)

    async def models(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, None)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, self._settings.max_body_size)
        gains = body.can_use_hand_off and body.prompt_chars >= self._settings.min_prompt_chars
        data = body.for_decode(await self._prefill(request, body) if gains else None)
        del body  # A stream may stay open for long, and one copy of its prompt is enough.
        return await self._answer(request, data)

    async def _prefill(self, request: web.Request, body: Body) -> dict[str, Any] | None:
        """The hand-off, or None if decode has to compute the prompt."""
        data = body.for_prefill()
        for server in in_turn(self.prefill, even_if_down=False):
            try:
                async with (
                    server.working(max(body.prompt_chars, 1)),
                    self._send(server, request, data, "accept-encoding") as reply,
                ):
                    content = await reply.read()
                if reply.status == 200:
                    return read_hand_off(content)
            except (*FAILURES, msgspec.DecodeError, UnicodeError) as error:
                logger.warning("The %s failed: %s", server.name, describe(error))
                continue
            logger.warning("The %s answered %d %s", server.name, reply.status, reply.reason)
            if reply.status < 500:
                break  # The rewriting may be the cause, so decode judges the client's own body.
        return None

    async def _answer(self, request: web.Request, data: bytes | None) -> web.StreamResponse:
        answer = Refusal(503, "no decode server answers; the proxy's log says why").response()
        # A server may be back since its last check, and there is nothing else to fall back on.
        for server in in_turn(self.decode, even_if_down=True):
            stream = web.StreamResponse()
            try:
                async with server.working(1), self._send(server, request, data) as reply:
                    if reply.status == 200 and reply.content_type == "text/event-stream":
                        await _relay(server, reply, request, stream)
                        return stream
                    content, headers = await reply.read(), end_to_end(reply.headers)
            except FAILURES as error:
                if request.transport is None or request.transport.is_closing():
                    break  # It is the client that left.
                logger.warning("The %s failed: %s", server.name, describe(error))
                if stream.prepared:
                    await _break_off(request, stream)
                    return stream
                continue
            answer = web.Response(status=reply.status, body=content, headers=headers)
            if reply.status < 500:
                break
            logger.warning("The %s answered %d %s", server.name, reply.status, reply.reason)
        return answer

    @asynccontextmanager
    async def _send(
        self, server: Server, request: web.Request, data: bytes | None, *without: str
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = end_to_end(request.headers, "content-encoding", *without)  # It was inflated.
        headers.add("Via", VIA)
        url = URL(server.url + request.rel_url.raw_path_qs, encoded=True)
        async with self._session.request(
            request.method, url, data=data, headers=headers, allow_redirects=False
        ) as reply:
            server.heard_at = time.monotonic()
            yield reply


async def _relay(
    server: Server, reply: aiohttp.ClientResponse, request: web.Request, stream: web.StreamResponse
) -> None:
    # vLLM sends headers at once. Holding them until a token comes leaves another server possible.
    chunk = await reply.content.readany()
    stream.headers.extend(end_to_end(reply.headers))
    await stream.prepare(request)
    while chunk:
        server.heard_at = time.monotonic()
        await stream.write(chunk)  # Waits for a slow client, and so in turn does the server.
        chunk = await reply.content.readany()


async def _break_off(request: web.Request, stream: web.StreamResponse) -> None:
    """Fail in both layers: HTTP/1.0 cannot show a cut, and not all clients read error events."""
    error = Refusal(502, "the decode server failed in mid-stream")
    with suppress(ConnectionError):
        await stream.write(b"\n\ndata: %b\n\n" % error.json)
    if request.transport is not None:
        request.transport.close()
