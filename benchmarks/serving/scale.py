"""The model and the sizes of a run: in full on a GPU, and in proportion on the CPU."""

import random
from dataclasses import dataclass
from typing import Any

from benchmarks import geometry

ENGINES = 2
LONGEST_PROMPT = 16384
_CACHE_TOKENS = (4 << 30) // geometry.TOKEN_BYTES
# The stores evict before they are full, so the working set needs room to spare.
_HOST_MEMORY_PER_WORKING_SET = 1.5


@dataclass(frozen=True)
class Scale:
    has_gpu: bool
    working_set_gib: int

    @property
    def model(self) -> dict[str, Any]:
        return geometry.CONFIG if self.has_gpu else geometry.SMALL_CONFIG

    def tokens(self, on_gpu: int) -> int:
        return on_gpu if self.has_gpu else -(-on_gpu // 8)

    def text(self, on_gpu: int, seed: str) -> list[int]:
        vocabulary = range(100, self.model["vocab_size"])
        return random.Random(seed).choices(vocabulary, k=self.tokens(on_gpu))

    def kv_bytes(self, on_gpu: int) -> int:
        return self.tokens(on_gpu) * geometry.token_bytes(self.model)

    @property
    def working_set_tokens(self) -> int:
        """At full size."""
        return (self.working_set_gib << 30) // geometry.TOKEN_BYTES

    @property
    def cache_bytes(self) -> int:
        return self.kv_bytes(_CACHE_TOKENS)

    @property
    def host_bytes(self) -> int:
        return int(self.kv_bytes(self.working_set_tokens) * _HOST_MEMORY_PER_WORKING_SET)
