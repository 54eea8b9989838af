"""The options of `kvpool proxy`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from yarl import URL

from vllm_kvpool.config import Size
from vllm_kvpool.errors import SetupError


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


class ProxySettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    prefill: Urls = ()
    decode: Urls
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"  # Empty would mean every interface.
    port: Annotated[int, Field(gt=0, lt=65536)] = 8000
    min_prompt_chars: Annotated[int, Field(ge=0)] = 2048
    max_body_size: Annotated[Size, Field(gt=0)] = Size(64 << 20)
    health_timeout: Seconds = 10
    drain_timeout: Seconds = 25

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Validate `options`; the error names each bad one and says what would be right."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise SetupError("; ".join(map(_explain, error.errors()))) from None


def _explain(problem: Mapping[str, Any]) -> str:
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"].startswith("byte_size"):
        reason = 'expected a size, such as "64MiB"'
    return f"option --{problem['loc'][0].replace('_', '-')} {problem['input']!r}: {reason}"
