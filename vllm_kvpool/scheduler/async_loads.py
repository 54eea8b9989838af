"""Requests that hold blocks for an asynchronous load and have yet to run."""

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from vllm_kvpool.scheduler.pins import BlockPins
from vllm_kvpool.scheduler.stall import Stall

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request


class AsyncLoads:
    """vLLM cannot preempt these, and raises if it meets one in a forced reset of its cache."""

    def __init__(self, manager: "KVCacheManager", pins: BlockPins) -> None:
        self._manager = manager
        self._pins = pins
        self._holders: dict[str, Request] = {}
        self._in_flight: set[str] = set()
        self._pin_jobs: dict[str, int] = {}
        self._stall = Stall()

    @property
    def any_in_flight(self) -> bool:
        return bool(self._in_flight)

    def cover(self, request_ids: Iterable[str]) -> bool:
        return all(request_id in self._in_flight for request_id in request_ids)

    def begin(self, request: "Request") -> None:
        self._holders[request.request_id] = request
        self._in_flight.add(request.request_id)

    def arrive(self, request_ids: Iterable[str]) -> None:
        for request_id in self._in_flight.intersection(request_ids):
            self._in_flight.remove(request_id)
            if request_id in self._pin_jobs:
                self._pins.release(self._pin_jobs.pop(request_id))
            if request_id in self._holders and self._holders[request_id].is_finished():
                del self._holders[request_id]

    def leave(self, request: "Request") -> None:
        """The request runs or has ended. If its load still writes, vLLM keeps its blocks."""
        if request.request_id not in self._in_flight:
            self._holders.pop(request.request_id, None)

    def end_step(self, is_busy: bool, patience_steps: int) -> list[str]:
        """Undo the loads that an idle engine does not use, and return their requests.

        One that starts over can need more blocks than its load did, and vLLM then waits for ever
        for those of the loaded requests behind it.
        """
        if not self._stall.has_lasted(patience_steps, bool(self._holders) and not is_busy):
            return []
        request_ids = list(self._holders)
        self.undo_all()
        return request_ids

    def undo_all(self) -> None:
        """Leave each request as vLLM leaves one whose load brought nothing."""
        for request_id, request in self._holders.items():
            if request_id in self._in_flight:
                blocks = itertools.chain(*self._manager.get_block_ids(request_id))
                self._pin_jobs[request_id] = self._pins.pin(list(filter(None, blocks)))
            self._manager.free(request)
            request.num_computed_tokens = 0
        self._holders.clear()
