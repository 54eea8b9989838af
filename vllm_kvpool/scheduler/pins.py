"""Holding the blocks that a save has yet to read, whatever becomes of their request."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vllm_kvpool.scheduler.workers import Workers

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool


class BlockPins:
    def __init__(self, pool: "BlockPool", workers: Workers) -> None:
        self._pool = pool
        self._workers = workers
        self._reports: Counter[int] = Counter()
        self._job_ids = itertools.count()
        self._jobs: dict[int, list[int]] = {}
        self._pins: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def has_room(self, is_urgent: bool) -> bool:
        """A slow pool may hold back only about half of the cache.

        A quick one may need more: a release is heard of some five steps after its pin.
        """
        usual, urgent = (0.85, 0.95) if self._workers.saves_keep_up else (0.5, 0.75)
        return bool(len(self._pins) < (urgent if is_urgent else usual) * self._pool.num_gpu_blocks)

    def pin(self, block_ids: list[int]) -> int:
        job_id = next(self._job_ids)
        self._jobs[job_id] = block_ids
        self._pins.update(block_ids)
        self._hold(block_ids)
        return job_id

    def take_report(self, job_id: int) -> None:
        """One worker is done with the job's blocks."""
        self._reports[job_id] += 1
        if self._reports[job_id] == self._workers.count:
            del self._reports[job_id]
            self.release(job_id)

    def release(self, job_id: int) -> None:
        block_ids = self._jobs.pop(job_id)
        self._pins.subtract(block_ids)
        for block_id in {block_id for block_id in block_ids if not self._pins[block_id]}:
            del self._pins[block_id]
        self._let_go(block_ids)

    def _hold(self, block_ids: list[int]) -> None:
        self._pool.touch([self._pool.blocks[block_id] for block_id in block_ids])

    def _let_go(self, block_ids: list[int]) -> None:
        # Tail first, so that vLLM evicts a prefix from its end.
        self._pool.free_blocks(self._pool.blocks[block_id] for block_id in reversed(block_ids))

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """vLLM refuses a reset while any block is held, but a reset only forgets hashes."""
        block_ids = list(self._pins.elements())
        self._let_go(block_ids)
        try:
            yield
        finally:
            self._hold(block_ids)
