"""Passing a prompt from a prefill engine to a decode engine, by `kv_transfer_params`.

The parameters are client input. They say only whether to wait; the keys come from the tokens.
"""

import time
from typing import TYPE_CHECKING, Any

from vllm_kvpool import compat
from vllm_kvpool.scheduler.catalog import Catalog

if TYPE_CHECKING:
    from vllm.v1.request import Request

_NAMES = "kvpool_names"
_POLL_SECONDS = 0.002
# Decode waits while chunks keep landing, but not for ever.
_PATIENCE_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 10.0


def is_outgoing(request: "Request") -> bool:
    return bool((request.kv_transfer_params or {}).get("do_remote_decode"))


def is_incoming(request: "Request") -> bool:
    return bool((request.kv_transfer_params or {}).get("do_remote_prefill"))


def receipt(catalog: Catalog) -> dict[str, Any]:
    """What prefill replies with, and a router passes on to decode."""
    names = compat.digest_of_names(catalog.namespace)
    return {"do_remote_prefill": True, "do_remote_decode": False, _NAMES: names}


def comes_from_a_stranger(request: "Request", catalog: Catalog) -> bool:
    """Whether prefill names its chunks otherwise, so that waiting for them would be in vain."""
    names = (request.kv_transfer_params or {}).get(_NAMES)
    return names is not None and names != receipt(catalog)[_NAMES]


class Wait:
    """Decode's wait for a save that prefill has begun."""

    def __init__(self) -> None:
        self._began = self._grew_at = self._polled_at = time.monotonic()
        self._stored_until = 0

    def goes_on(self, stored_until: int) -> bool:
        if stored_until > self._stored_until:
            self._stored_until, self._grew_at = stored_until, time.monotonic()
        deadline = min(self._grew_at + _PATIENCE_SECONDS, self._began + _LONGEST_WAIT_SECONDS)
        # A busy scheduler may not have asked for a long time, so only a late lookup ends the wait.
        return self._polled_at < deadline

    def take_turn(self) -> bool:
        """Whether it is time to ask the pool again."""
        if is_due := time.monotonic() > self._polled_at + _POLL_SECONDS:
            self._polled_at = time.monotonic()
        return is_due
