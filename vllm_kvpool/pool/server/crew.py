"""Sharing out transfers among Mooncake clients, as boldly as the link allows."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.server.mooncake_client import OK, MooncakeClient
from vllm_kvpool.pool.server.transfer import PIECE_BYTES, Transfer

_QUICK_BYTES_PER_SECOND = 500e6
_LEAST_TIMED_BYTES = 4 << 20
# A link may be quick to one host and slow to another, which only a stall shows.
_WARY_SECONDS = 300.0


class Crew:
    def __init__(self, clients: list[MooncakeClient]) -> None:
        self.clients = clients
        self._turns = itertools.count()
        self._jobs = Counter[MooncakeClient]()
        self._lock = threading.Lock()
        self._was_quick = False
        self._wary_until = 0.0

    @property
    def is_quick(self) -> bool:
        """If not, large pieces and transfers side by side would all look stalled."""
        return self._was_quick and time.monotonic() > self._wary_until

    def in_turn(self) -> list[MooncakeClient]:
        first = next(self._turns) % len(self.clients)
        return self.clients[first:] + self.clients[:first]

    @contextmanager
    def idle(self) -> Iterator[list[MooncakeClient]]:
        """Or else the least busy one. Each call spins on a core, so few and large ones are best."""
        with self._lock:
            clients = sorted(self.in_turn(), key=self._jobs.__getitem__)
            chosen = [each for each in clients if not self._jobs[each]] or clients[:1]
            self._jobs.update(chosen)
        try:
            yield chosen
        finally:
            with self._lock:
                self._jobs.subtract(chosen)

    def run(
        self,
        transfer: Transfer,
        clients: list[MooncakeClient],
        beat: Callable[[], object],
        piece_bytes: int = PIECE_BYTES,
    ) -> dict[str, int]:
        began = time.monotonic()
        try:
            results = transfer.run(clients, beat, piece_bytes if self.is_quick else PIECE_BYTES)
        except PoolError:
            self._wary_until = time.monotonic() + _WARY_SECONDS
            raise
        moved = transfer.size * sum(result >= OK for result in results.values())
        if moved >= _LEAST_TIMED_BYTES:
            self._was_quick = moved > _QUICK_BYTES_PER_SECOND * (time.monotonic() - began)
        return results
