"""The proxy's process: its port, its connections and its end."""

import asyncio
import socket
from collections.abc import AsyncIterator

import aiohttp
import uvloop
from aiohttp import web

from vllm_kvpool.errors import SetupError
from vllm_kvpool.log import logger
from vllm_kvpool.proxy.messages import VIA, report_errors
from vllm_kvpool.proxy.routes import Routes
from vllm_kvpool.proxy.settings import ProxySettings


async def _application(settings: ProxySettings) -> web.Application:
    session = aiohttp.ClientSession(
        # vLLM closes a connection after five idle seconds, and a request must not race with that.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(),  # None: the health checks tell slow from dead.
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Via": VIA},
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        read_bufsize=64 << 10,
    )
    routes = Routes(settings, session)

    async def watch_servers(_: web.Application) -> AsyncIterator[None]:
        async with session:
            watches = [
                asyncio.create_task(server.watch(session, settings.health_timeout))
                for server in routes.prefill + routes.decode
            ]
            yield
            for watch in watches:
                watch.cancel()

    app = web.Application(middlewares=[report_errors])
    app.cleanup_ctx.append(watch_servers)
    app.router.add_post("/v1/completions", routes.complete)
    app.router.add_post("/v1/chat/completions", routes.complete)
    app.router.add_get("/v1/models", routes.models, allow_head=False)
    app.router.add_get("/health", routes.health)
    return app


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise SetupError(f"cannot listen on --host {host} --port {port}: {error}") from None


def run(settings: ProxySettings) -> None:
    """Serve until SIGINT or SIGTERM."""
    listener = _listen(settings.host, settings.port)
    logger.info("The proxy listens on %s port %d", settings.host, settings.port)
    web.run_app(
        _application(settings),
        sock=listener,
        backlog=socket.SOMAXCONN,
        loop=uvloop.new_event_loop(),
        handler_cancellation=True,  # Closes the upstream connection, which makes vLLM abort.
        shutdown_timeout=settings.drain_timeout / 2,  # aiohttp waits this long twice.
        access_log=None,
        print=None,
    )
