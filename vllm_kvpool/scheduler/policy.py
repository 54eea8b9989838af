"""Declining loads while the pool is slower than computing."""

import time

# One short load now and then shows whether it still is.
_TRIAL_EVERY_SECONDS = 5.0
_TRIAL_SECONDS = 0.25


class LoadPolicy:
    def __init__(self, always_loads: bool) -> None:
        self._always_loads = always_loads
        self._slow_rate: float | None = None
        self._next_trial_at = 0.0

    def take_rate(self, slow_rate: float | None) -> None:
        if self._slow_rate is None:
            self.note_load()
        self._slow_rate = None if self._always_loads else slow_rate

    def note_load(self) -> None:
        self._next_trial_at = time.monotonic() + _TRIAL_EVERY_SECONDS

    def worth_loading(self, tokens: int, unit: int) -> int:
        """How many of the tokens that the pool may have, in whole units."""
        if self._slow_rate is None:
            return tokens
        if time.monotonic() < self._next_trial_at:
            return 0
        return min(tokens, max(1, int(self._slow_rate * _TRIAL_SECONDS) // unit) * unit)
