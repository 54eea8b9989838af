"""One batch of gets or puts, spread over Mooncake clients and given up if it stalls.

A Mooncake call to a host that has stopped blocks for a minute, and cannot be cancelled.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.memory import drop_pages
from vllm_kvpool.pool.server.mooncake_client import OK, SETTLED_FAILURES, MooncakeClient

# A batch moves in pieces, so that a slow link can be told from a dead one. A piece's keys move
# in parallel, and this fits two of the usual 8 MiB with their trailers.
PIECE_BYTES = 17 << 20
_STALL_SECONDS = 0.7


class Transfer:
    def __init__(self, slots: dict[str, int], size: int, is_put: bool) -> None:
        self._slots = slots
        self.size = size
        self._is_put = is_put
        self._pieces: deque[list[str]] = deque()
        self._arrivals: queue.SimpleQueue[dict[str, int]] = queue.SimpleQueue()
        self._is_abandoned = False

    def run(
        self, clients: Sequence[MooncakeClient], beat: Callable[[], object], piece_bytes: int
    ) -> dict[str, int]:
        """Mooncake's result for each key. After an error, the slots may be touched at any time."""
        keys = list(self._slots)
        count = max(1, min(piece_bytes // self.size, -(-len(keys) // len(clients))))
        self._pieces.extend(keys[first : first + count] for first in range(0, len(keys), count))
        for client in clients[: len(self._pieces)]:
            threading.Thread(target=self._move_pieces, args=(client,), daemon=True).start()
        results: dict[str, int] = {}
        try:
            while len(results) < len(keys):
                results |= self._next_arrival(beat)
        finally:
            self._is_abandoned = len(results) < len(keys)
        return results

    def _next_arrival(self, beat: Callable[[], object]) -> dict[str, int]:
        deadline = time.monotonic() + _STALL_SECONDS * max(1, self.size / PIECE_BYTES)
        while (seconds := deadline - time.monotonic()) > 0:
            beat()
            with suppress(queue.Empty):
                results = self._arrivals.get(timeout=min(seconds, wire.BEAT_SECONDS))
                for result in results.values():
                    if result < OK and result not in SETTLED_FAILURES:
                        raise PoolError(f"a Mooncake transfer failed ({result})")
                return results
        raise PoolError("a Mooncake transfer stalled")

    def _move_pieces(self, client: MooncakeClient) -> None:
        move = client.put if self._is_put else client.get
        while not self._is_abandoned:
            try:
                keys = self._pieces.popleft()
            except IndexError:
                return
            results = move(keys, [self._slots[key] for key in keys], self.size)
            if self._is_abandoned and self._is_put:
                # Their staging may have been blanked under the put.
                client.remove([key for key, code in zip(keys, results, strict=True) if code == OK])
            elif self._is_abandoned:
                for key in keys:
                    drop_pages(self._slots[key], self.size)
            self._arrivals.put(dict(zip(keys, results, strict=True)))
