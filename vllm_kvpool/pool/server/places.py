"""Where objects lie, found out ahead of the load that will ask."""

import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from vllm_kvpool.background import Lane
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.server.mooncake_client import MooncakeClient, Replica
from vllm_kvpool.pool.server.segment import Segment

# Enough for a load's first batch. Later ones are located while the link is busy.
_FORESEEN_KEYS = 128
_FORESEEN_LOOKUPS = 8
# Far less than the lease that holds an object in its place.
_FRESH_SECONDS = 0.1


class Place(NamedTuple):
    offset: int
    """In the segment, or `wire.ELSEWHERE` or `wire.ON_DISK`."""
    sizes: set[int]
    """Of its copies in memory."""


class Places:
    def __init__(self, client: MooncakeClient, segment: Segment | None, has_disk: bool) -> None:
        self._client = client
        self._segment = segment
        self._lane = Lane("kvpool-places")
        self.may_be_on_disk = has_disk
        """Another host's disk shows when a key is first found there."""
        self.outdate()

    def outdate(self) -> None:
        """Call after a removal. An answer that is still on its way then goes nowhere."""
        self._foreseen = deque[tuple[float, dict[str, Place]]](maxlen=_FORESEEN_LOOKUPS)

    def foresee(self, keys: list[str]) -> None:
        """Returns at once."""
        foreseen, fresh_until = self._foreseen, time.monotonic() + _FRESH_SECONDS

        def ask() -> None:
            # A hand-off looks the same keys up many times over.
            known = self._known(keys, fresh_until - _FRESH_SECONDS / 2)
            unknown = [key for key in keys if key not in known]
            if unknown and time.monotonic() < fresh_until:
                with suppress(PoolError):
                    foreseen.append((fresh_until, self._ask(unknown)))

        if keys := keys[:_FORESEEN_KEYS]:
            self._lane.submit(ask)

    def of(self, keys: list[str]) -> dict[str, Place]:
        """Those of the keys that exist."""
        places = self._known(keys, time.monotonic())
        unknown = [key for key in keys if key not in places]
        return places | self._ask(unknown) if unknown else places

    def _known(self, keys: list[str], at: float) -> dict[str, Place]:
        places: dict[str, Place] = {}
        for fresh_until, known in self._foreseen.copy():
            if at < fresh_until:
                places |= {key: known[key] for key in known.keys() & keys}
        return places

    def _ask(self, keys: list[str]) -> dict[str, Place]:
        return {key: self._place(found) for key, found in self._client.replicas(keys).items()}

    def _place(self, replicas: list[Replica]) -> Place:
        if not replicas:
            self.may_be_on_disk = True
            return Place(wire.ON_DISK, set())
        sizes = {replica.size for replica in replicas}
        for replica in replicas:
            if self._segment and (offset := self._segment.offset_of(replica)) is not None:
                return Place(offset, sizes)
        return Place(wire.ELSEWHERE, sizes)

    def close(self) -> None:
        self._lane.close()
