"""Whether loading is in fact quicker than computing, from the times of both."""

import math
from collections import deque

from vllm_kvpool.device import Device

# By tokens and not by steps, since short steps are mostly overhead and make prefill look slow.
_HALF_LIFE_TOKENS = 16384
# A load that loses less than this is noise, and so are one or two that lose more.
_TOLERATED_LOSS_SECONDS = 0.02
_SLOW_LOADS_IN_A_ROW = 3


class Pace:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._unfinished_steps: deque[tuple[int, object, object]] = deque(maxlen=4)
        self._prefill_tokens = self._prefill_seconds = 0.0
        self._slow_loads = 0
        self.slow_load_rate: float | None = None
        """The pool's tokens per second while it is slower than prefill, and otherwise None."""

    def add_step(self, tokens: int, began: object, ended: object) -> None:
        self._collect_steps()
        self._unfinished_steps.append((tokens, began, ended))

    def _collect_steps(self) -> None:
        while self._unfinished_steps:
            tokens, *markers = self._unfinished_steps[0]
            if (seconds := self._device.seconds_between(*markers)) is None:
                return
            self._unfinished_steps.popleft()
            decay = 0.5 ** (tokens / _HALF_LIFE_TOKENS)
            self._prefill_tokens = self._prefill_tokens * decay + tokens
            self._prefill_seconds = self._prefill_seconds * decay + seconds

    def compute_seconds(self, tokens: int) -> float:
        """Infinite until a step has been timed."""
        self._collect_steps()
        if not self._prefill_tokens:
            return math.inf
        return tokens * self._prefill_seconds / self._prefill_tokens

    def add_load(self, tokens: int, seconds: float) -> None:
        has_lost = seconds > self.compute_seconds(tokens) + _TOLERATED_LOSS_SECONDS
        self._slow_loads = self._slow_loads + 1 if has_lost else 0
        is_slow = self._slow_loads >= _SLOW_LOADS_IN_A_ROW
        self.slow_load_rate = tokens / seconds if is_slow else None
