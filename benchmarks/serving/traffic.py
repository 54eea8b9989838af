"""What a workload is made of. It is built once, so every contender gets the same requests."""

import json
from collections.abc import Sequence
from typing import NamedTuple

ANSWER_TOKENS = 32


class Request(NamedTuple):
    body: bytes
    engine: int
    conversation: int
    arrival_seconds: float = 0


class Load(NamedTuple):
    """One measurement. Without `clients`, each request is sent at its arrival time."""

    workload: str
    clients: int | None
    rounds: Sequence[Sequence[Request]]
    """Each begins on idle engines."""
    untimed: Sequence[Request] = ()


def completion(prompt: list[int], answer_tokens: int) -> bytes:
    """Encoded beforehand, since the client's one thread also reads the clocks."""
    body = {"prompt": prompt, "max_tokens": answer_tokens, "temperature": 0, "ignore_eos": True}
    return json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
