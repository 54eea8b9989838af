"""Containing a forward pass that read the blocks of a failed synchronous load."""

from collections import deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool


class SyncLoads:
    def __init__(self, pool: "BlockPool", steps_in_flight: int) -> None:
        self._pool = pool
        # The block tables of the prefills in each step that may still be in flight.
        self._recent_prefills: deque[list[list[int]]] = deque(maxlen=steps_in_flight)
        self._recent_loads: deque[bool] = deque(maxlen=steps_in_flight)

    @property
    def any_in_flight(self) -> bool:
        return any(self._recent_loads)

    def add_step(self, has_loads: bool, prefills: list[list[int]]) -> None:
        self._recent_loads.append(has_loads)
        self._recent_prefills.append(prefills)

    def repair(self, invalid_blocks: set[int]) -> None:
        """Evict those blocks and all computed from them.

        They are in vLLM's prefix cache already. It evicts them only for requests that still run,
        and on 0.32 not at all.
        """
        for prefills in self._recent_prefills:
            for table in prefills:
                first = next((i for i, block in enumerate(table) if block in invalid_blocks), None)
                if first is not None:
                    self._pool.evict_blocks(set(table[first:]))
