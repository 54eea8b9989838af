"""Sharing out work among Mooncake clients."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from vllm_kvpool.pool.server.mooncake_client import MooncakeClient


class Crew:
    def __init__(self, clients: list[MooncakeClient]) -> None:
        self.clients = clients
        self._turns = itertools.count()
        self._jobs = Counter[MooncakeClient]()
        self._lock = threading.Lock()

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
