"""Whether loading and saving are in fact quicker than computing, from the times of each."""

import math
from collections import Counter, deque

from vllm_kvpool.device import Device
from vllm_kvpool.jobs import SlowRates

# By tokens and not by steps, since short steps are mostly overhead and make prefill look slow.
_HALF_LIFE_TOKENS = 16384
# A load that loses less than this is noise, and so are one or two that lose more.
_TOLERATED_LOSS_SECONDS = 0.02
_SLOW_LOADS_IN_A_ROW = 3


class Pace:
    def __init__(self, device: Device, tells_far_from_near: bool) -> None:
        self._tells_far_from_near = tells_far_from_near
        self._device = device
        self._unfinished_steps: deque[tuple[int, object, object]] = deque(maxlen=4)
        self._prefill_tokens = self._prefill_seconds = 0.0
        self._slow_loads = Counter[str]()
        self.slow_rates = SlowRates()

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

    def outruns_prefill(self, tokens_per_second: float) -> bool:
        return 1 < self.compute_seconds(1) * tokens_per_second < math.inf

    def add_load(self, tokens: int, seconds: float, is_far: bool) -> None:
        is_far &= self._tells_far_from_near
        kind = "far" if is_far else "near"
        if seconds <= self.compute_seconds(tokens) + _TOLERATED_LOSS_SECONDS:
            # A quick load from afar clears this host's memory too, but not the other way round.
            self._slow_loads["near"] = self._slow_loads[kind] = 0
            self.slow_rates = SlowRates(far=None if is_far else self.slow_rates.far)
            return
        self._slow_loads[kind] += 1
        if self._slow_loads[kind] >= _SLOW_LOADS_IN_A_ROW:
            self.slow_rates = self.slow_rates._replace(**{kind: tokens / seconds})
