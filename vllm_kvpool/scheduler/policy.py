"""Declining loads while the pool is slower than computing."""

import time

from vllm_kvpool.jobs import SlowRates

# One short load now and then shows whether it still is.
_TRIAL_EVERY_SECONDS = 5.0
_TRIAL_SECONDS = 0.25


class LoadPolicy:
    def __init__(self, always_loads: bool) -> None:
        self._always_loads = always_loads
        self._rates = SlowRates()
        self._next_trial_at = 0.0

    def take_rates(self, rates: SlowRates) -> None:
        if not any(self._rates):
            self._next_trial_at = time.monotonic() + _TRIAL_EVERY_SECONDS
        self._rates = SlowRates() if self._always_loads else rates

    @property
    def wants_only_near_chunks(self) -> bool:
        return bool(self._rates.far and not self._rates.near)

    def note_load(self, tokens: int, near_tokens: int) -> None:
        if tokens > (0 if self._rates.near else near_tokens):
            self._next_trial_at = time.monotonic() + _TRIAL_EVERY_SECONDS

    def worth_loading(self, tokens: int, near_tokens: int, unit: int) -> int:
        """How many of the tokens that the pool may have. A trial adds whole units."""
        if (rate := self._rates.near or self._rates.far) is None:
            return tokens
        worth = 0 if self._rates.near else near_tokens
        if time.monotonic() >= self._next_trial_at:
            worth += max(1, int(rate * _TRIAL_SECONDS) // unit) * unit
        return min(tokens, worth)
