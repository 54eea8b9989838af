"""Noticing that vLLM waits for something that will never come."""


class Stall:
    def __init__(self) -> None:
        self._idle_steps = 0

    def has_lasted(self, steps: int, is_stuck: bool) -> bool:
        """Call once in each step."""
        self._idle_steps = self._idle_steps + 1 if is_stuck else 0
        return self._idle_steps > steps
