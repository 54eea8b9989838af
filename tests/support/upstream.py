"""A stand-in for `vllm serve` that can be told to fail, and the real proxy to put before it."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import uvloop
from aiohttp import web

WORDS = ["one", " two", " three"]
http = httpx.Client(trust_env=False, timeout=20)


class StandIn:
    """Runs in the upstream's process. `how` says what it does with a request:

    - `status`, `text`, `headers`: give this reply.
    - `hold`, `hang_up`: wait until told otherwise, or close the connection, at the point named:
      "start", "headers" or "token".
    - `endless`, `pause`: stream events of that many bytes for ever, that many seconds apart.
    - `health`: the status of /health, or "silent".
    """

    def __init__(self):
        self.how, self.requests, self.open, self.sent = {}, [], 0, 0

    async def control(self, request):
        if request.method == "PUT":
            self.how = await request.json()
        elif request.method == "DELETE":
            self.how, self.requests, self.sent = {}, [], 0
        return web.json_response({"requests": self.requests, "open": self.open, "sent": self.sent})

    async def health(self, request):
        while self.how.get("health") == "silent":
            await asyncio.sleep(0.01)
        return web.Response(status=self.how.get("health", 200))

    async def models(self, request):
        return web.json_response({"object": "list", "data": [{"id": "model", "object": "model"}]})

    async def complete(self, request):
        text = await request.text()
        if self.how.get("record", True):
            headers = {name.lower(): value for name, value in request.headers.items()}
            self.requests.append({"path": request.path_qs, "headers": headers, "text": text})
        self.open += 1
        try:
            return await self._answer(request, json.loads(text))
        finally:
            self.open -= 1

    async def _pass(self, point, request):
        while self.how.get("hold") == point:
            await asyncio.sleep(0.02)
        if self.how.get("hang_up") == point:
            request.transport.close()
            raise asyncio.CancelledError

    async def _answer(self, request, body):
        await self._pass("start", request)
        if "status" in self.how:
            reply = {name: self.how.get(name) for name in ("status", "text", "headers")}
            return web.Response(**reply)
        if not body.get("stream"):
            hand_off = {"do_remote_prefill": True, "from": request.host}
            return web.json_response(_choice("".join(WORDS)) | {"kv_transfer_params": hand_off})
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Made": "here"})
        await stream.prepare(request)
        await self._pass("headers", request)
        for word in WORDS:
            await stream.write(_event(word))
            await self._pass("token", request)
        while size := self.how.get("endless"):
            await stream.write(_event("x" * size))
            self.sent += size
            await asyncio.sleep(self.how.get("pause", 0))
        await stream.write(b"data: [DONE]\n\n")
        return stream


def _choice(text):
    """One shape that reads as a completion, a chat completion and a chunk of either."""
    message = {"role": "assistant", "content": text}
    return {"choices": [{"index": 0, "text": text, "message": message, "delta": message}]}


def _event(text):
    return f"data: {json.dumps(_choice(text))}\n\n".encode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


class Process:
    def __init__(self, port, command, **options):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.process = subprocess.Popen([sys.executable, *command], **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def health(self):
        """The reply of /health, or None while nothing listens."""
        assert self.process.poll() is None, "the process has ended"
        with suppress(httpx.ConnectError):
            return http.get(f"{self.url}/health")


class Upstream(Process):
    def __init__(self, port=0):
        # The socket listens from now on, so callers need not wait for the process to start.
        with socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN) as listener:
            # By path, as importing the `tests` package takes seconds.
            command = ["-P", __file__, str(listener.fileno())]
            super().__init__(listener.getsockname()[1], command, pass_fds=[listener.fileno()])

    def behave(self, **how):
        http.put(f"{self.url}/control", json=how).raise_for_status()

    def reset(self):
        self.process.send_signal(signal.SIGCONT)
        http.delete(f"{self.url}/control").raise_for_status()

    def state(self):
        return http.get(f"{self.url}/control").json()

    def bodies(self):
        return [json.loads(request["text"]) for request in self.state()["requests"]]


class Proxy(Process):
    def __init__(self, *flags, port=None, environment=None):
        port = port or free_port()
        command = ["-m", "vllm_kvpool", "proxy", f"--port={port}", *flags]
        super().__init__(port, command, env=os.environ | (environment or {}))

    def up(self):
        """How many prefill and decode servers are up; None unless the proxy is healthy."""
        reply = self.health()
        if reply is None or not reply.is_success:
            return None
        return reply.json()["prefill"]["up"], reply.json()["decode"]["up"]


def main():
    stand_in = StandIn()
    app = web.Application(client_max_size=64 << 20)
    app.router.add_route("*", "/control", stand_in.control)
    app.router.add_get("/health", stand_in.health)
    app.router.add_get("/v1/models", stand_in.models)
    app.router.add_post("/v1/completions", stand_in.complete)
    app.router.add_post("/v1/chat/completions", stand_in.complete)
    web.run_app(
        app,
        sock=socket.socket(fileno=int(sys.argv[1])),
        backlog=socket.SOMAXCONN,
        loop=uvloop.new_event_loop(),
        handler_cancellation=True,
        print=None,
    )


if __name__ == "__main__":
    main()
