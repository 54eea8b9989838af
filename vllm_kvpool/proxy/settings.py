"""The options of `kvpool proxy`."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field
from yarl import URL

from vllm_kvpool.config import Settings, Size


def _base_url(text: str) -> str:
    """The URL that `/health` and `/v1/...` are appended to."""
    text = text.strip()
    if "," in text or " " in text:
        raise ValueError("give each URL as an argument of its own")
    url = URL(text if "://" in text else f"http://{text}")
    path = url.raw_path.rstrip("/").removesuffix("/v1")
    if url.scheme not in ("http", "https"):
        raise ValueError("the scheme must be http or https")
    if not re.fullmatch(r"(?!\d+$)[\w.:%-]+", url.raw_host or ""):
        raise ValueError("expected a host and port, such as http://10.0.0.1:8100")
    if url.user or url.password:
        raise ValueError("leave out the credentials: each client's Authorization is passed on")
    if url.query_string or url.fragment or "/v1/" in path:
        raise ValueError(f"expected the server's base URL, such as {url.origin()}")
    return f"{url.origin()}{path}"


Urls = tuple[Annotated[str, AfterValidator(_base_url)], ...]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ProxySettings(Settings):
    prefill: Urls = ()
    decode: Urls
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"  # Empty would mean every interface.
    port: Annotated[int, Field(gt=0, lt=65536)] = 8000
    min_prompt_chars: Annotated[int, Field(ge=0)] = 2048
    max_body_size: Annotated[Size, Field(gt=0)] = Size(64 << 20)
    health_timeout: Seconds = 10
    drain_timeout: Seconds = 25

    @staticmethod
    def _as_typed(name: str, value: object) -> str:
        return f"--{name.replace('_', '-')} {value!r}"
