"""HTTP on the client's side: reading bodies, passing headers on and reporting errors."""

import secrets

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from multidict import CIMultiDict, CIMultiDictProxy

from vllm_kvpool.proxy.bodies import Body

# Marks this process's own requests, so that a proxy given its own address does not loop.
VIA = f"1.1 kvpool-{secrets.token_hex(4)}"
_PER_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade", "host", "content-length", "expect"}
)


class Refusal(Exception):
    """An error of the proxy's own, as opposed to one that it passes on."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        error = {"message": message, "type": kind, "param": None, "code": status}
        self.json = msgspec.json.encode({"error": error})

    def response(self) -> web.Response:
        return web.Response(status=self.status, body=self.json, content_type="application/json")


@web.middleware
async def report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    if any(VIA in hops for hops in request.headers.getall("Via", ())):
        return Refusal(508, "the proxy is listed as one of its own servers").response()
    try:
        return await handler(request)
    except Refusal as refusal:
        return refusal.response()
    except web.HTTPClientError as error:  # From the router.
        message = f"the proxy does not serve {request.method} {request.rel_url.raw_path}"
        response = Refusal(error.status, message).response()
        response.headers.extend(("Allow", each) for each in error.headers.getall("Allow", ()))
        return response


def end_to_end(headers: CIMultiDictProxy[str], *without: str) -> CIMultiDict[str]:
    named = ",".join(headers.getall("Connection", ())).lower().replace(" ", "").split(",")
    dropped = _PER_HOP.union(named, without)
    return CIMultiDict([item for item in headers.items() if item[0].lower() not in dropped])


async def read_body(request: web.Request, limit: int) -> Body:
    # Not `request.read()`, which keeps its copy for as long as the answer streams.
    data, declared = bytearray(), request.content_length or 0
    try:
        while max(declared, len(data)) <= limit:
            if not (chunk := await request.content.readany()):
                return Body(data)
            data += chunk
    except web.RequestPayloadError as error:
        raise Refusal(400, f"the body cannot be read: {error}") from None
    except RecursionError:
        raise Refusal(400, "the body's JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refusal(400, f"the body must be a JSON object: {error}") from None
    raise Refusal(413, f"the body is over the proxy's --max-body-size of {limit} bytes")
