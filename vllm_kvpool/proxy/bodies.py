"""What a client's request becomes for the prefill server and for the decode server."""

import re
from typing import Any

import msgspec

from vllm_kvpool.controls import read_controls

_HAND_OFF = "kv_transfer_params"
_CHARS_PER_TOKEN = 4
_PROMPT_FIELDS = ("prompt", "prompt_embeds", "messages", "tools", "documents")
_FOR_PREFILL = {"max_tokens": 1, "stream": False}
_TO_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}
# These shape only the output. `response_format` and `tool_choice` stay: chat templates read them.
_NOT_FOR_PREFILL = frozenset(
    {"max_completion_tokens", "min_tokens", "n", "stream_options", "stop", "stop_token_ids"}
    | {"echo", "logprobs", "top_logprobs", "logprob_token_ids", "structured_outputs"}
    | {"return_token_ids", "return_prompt_text"}
)


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None


def read_hand_off(reply: bytes) -> dict[str, Any] | None:
    return msgspec.json.decode(reply, type=_PrefillReply).kv_transfer_params


def _chars(value: object) -> int:
    match value:
        case str():
            return len(value)
        case list():
            return sum(map(_chars, value))
        case dict():
            return sum(map(_chars, value.values()))
    return 0


def _prompt_chars(raw: msgspec.Raw) -> int:
    if re.match(rb"\[[\s\[]*\d", raw):  # Token ids, which take far longer to decode than to count.
        return _CHARS_PER_TOKEN * (bytes(raw).count(b",") + 1)
    return _chars(msgspec.json.decode(raw))


class Body:
    """A request's JSON object. Its values stay as the client's bytes, so none is altered."""

    def __init__(self, data: bytes | bytearray) -> None:
        self._fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        params = self._get(_HAND_OFF)
        self._fields.pop(_HAND_OFF, None)
        # vLLM merges these extra arguments with the hand-off, so a client's could come that way.
        if isinstance(extra := self._get("vllm_xargs"), dict) and _HAND_OFF in extra:
            del extra[_HAND_OFF]
            self._fields["vllm_xargs"] = msgspec.Raw(msgspec.json.encode(extra))
        controls = read_controls(params if isinstance(params, dict) else None)
        self._controls = controls.model_dump(exclude_none=True)
        self.prompt_chars = sum(
            _prompt_chars(raw) for name, raw in self._fields.items() if name in _PROMPT_FIELDS
        )
        self.can_use_hand_off = not (
            self._get("prompt_logprobs") is not None
            # For a chat, vLLM computes the prompt's logprobs on `echo` alone.
            or (self._get("echo") and (self._get("logprobs") is not None or self._get("messages")))
            or self._get("use_beam_search")  # Its engine requests carry no hand-off.
            or controls.skip_load
            or controls.most_saved_tokens == 0
        )

    def _get(self, name: str) -> Any:
        return msgspec.json.decode(self._fields.get(name, b"null"))

    def for_prefill(self) -> bytes:
        kept = {name: raw for name, raw in self._fields.items() if name not in _NOT_FOR_PREFILL}
        return msgspec.json.encode(kept | _FOR_PREFILL | {_HAND_OFF: self._controls | _TO_DECODE})

    def for_decode(self, hand_off: dict[str, Any] | None) -> bytes:
        params = self._controls | (hand_off or {})
        return msgspec.json.encode(self._fields | ({_HAND_OFF: params} if params else {}))
