"""Whether loading is in fact quicker than computing, from the times of both."""

from collections import deque

from vllm_kvpool.device import Device

# Shorter steps are mostly overhead, and say little about a prefill.
MIN_STEP_TOKENS = 128
_DECAY_PER_STEP = 0.8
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
            self._prefill_tokens = self._prefill_tokens * _DECAY_PER_STEP + tokens
            self._prefill_seconds = self._prefill_seconds * _DECAY_PER_STEP + seconds

    def add_load(self, tokens: int, seconds: float) -> None:
        self._collect_steps()
        if not (tokens and self._prefill_tokens):
            return
        loss = seconds - tokens * self._prefill_seconds / self._prefill_tokens
        if loss > _TOLERATED_LOSS_SECONDS:
            self._slow_loads += 1
        elif loss <= 0 or self.slow_load_rate is not None:
            self._slow_loads = 0
        is_slow = self._slow_loads >= _SLOW_LOADS_IN_A_ROW
        self.slow_load_rate = tokens / seconds if is_slow else None
