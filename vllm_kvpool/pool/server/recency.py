"""Steering Mooncake's eviction, so that a prefix loses its tail before its head.

Mooncake evicts what was looked up least recently, and knows nothing of prefixes.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from vllm_kvpool.background import Lane
from vllm_kvpool.errors import PoolError

# Within one lookup the order is arbitrary, so a prefix is looked up in this many parts.
_WAVES = 8
# Mooncake 0.3.14 takes lookups within about an eighth of a second to be simultaneous.
_WAVE_SECONDS = 0.135
_MAX_WAITING_PREFIXES = 1024


class Recency:
    def __init__(self, look_up: Callable[[list[str]], object]) -> None:
        self._look_up = look_up
        self._prefixes = deque[list[str]](maxlen=_MAX_WAITING_PREFIXES)
        self._closed = threading.Event()
        self._lane = Lane("kvpool-recency")

    def refresh(self, prefixes: list[list[str]]) -> None:
        """Mark each prefix as just used, its head last. Returns at once."""
        self._prefixes.extend(prefixes)
        self._lane.submit(self._refresh_all)

    def _refresh_all(self) -> None:
        prefixes = [self._prefixes.popleft() for _ in range(len(self._prefixes))]
        with suppress(PoolError):
            for wave in _waves(prefixes):
                self._look_up(wave)
                self._closed.wait(_WAVE_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._lane.close()


def _waves(prefixes: list[list[str]]) -> list[list[str]]:
    """No chunk comes in an earlier wave than one that follows it in any prefix."""
    last_wave: dict[str, int] = {}
    for keys in prefixes:
        for from_tail, key in enumerate(reversed(keys)):
            last_wave[key] = max(last_wave.get(key, 0), from_tail * _WAVES // len(keys))
    waves: list[list[str]] = [[] for _ in range(_WAVES)]
    for key, wave in last_wave.items():
        waves[wave].append(key)
    return [wave for wave in waves if wave]
