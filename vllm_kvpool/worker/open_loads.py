"""Loads, from their start until they are reported. Runs on the model's thread alone."""

from concurrent.futures import FIRST_COMPLETED, Future, wait

from vllm_kvpool import metrics
from vllm_kvpool.compat.cache_groups import CacheGroup, is_plain
from vllm_kvpool.jobs import Load, LoadEnd, count_tokens
from vllm_kvpool.worker.loader import Loaded
from vllm_kvpool.worker.pace import Pace


def refused(loads: list[Load], cause: str) -> Future[Loaded | None]:
    """The outcome of loads whose KV must not be used."""
    future: Future[Loaded | None] = Future()
    future.set_result(Loaded({x.id: LoadEnd(x.id, x.start, cause) for x in loads}, 0))
    return future


class OpenLoads:
    def __init__(self, groups: list[CacheGroup], pace: Pace) -> None:
        # Only a plain cache can keep the blocks before the first bad one.
        self._block_size = groups[0].block_size if is_plain(groups) else None
        self._pace = pace
        self._batches: list[tuple[list[Load], Future[Loaded | None]]] = []
        self._invalid_blocks: set[int] = set()
        self._ends: list[LoadEnd] = []

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, loads: list[Load], outcome: Future[Loaded | None]) -> None:
        self._batches.append((loads, outcome))

    def await_one(self, seconds: float | None = None) -> None:
        wait([outcome for _, outcome in self._batches], seconds, FIRST_COMPLETED)

    def void(self, cause: str) -> None:
        """Only once they have ended."""
        self._batches = [(loads, refused(loads, cause)) for loads, _ in self._batches]

    def settle(self) -> tuple[set[str], set[str]]:
        """The one exit of every load: the requests whose load has ended, and has fallen short."""
        finished, failed = set[str](), set[str]()
        for batch in [batch for batch in self._batches if batch[1].done()]:
            self._batches.remove(batch)
            loads, (found, seconds) = batch[0], batch[1].result() or ({}, 0)
            ends = [found.get(x.id, LoadEnd(x.id, x.start, metrics.UNAVAILABLE)) for x in loads]
            for load, end in zip(loads, ends, strict=True):
                finished.add(load.request_id)
                if end.cause:
                    failed.add(load.request_id)
                self._ends.append(self._salvage(load, end) if end.cause else end)
            if not any(end.cause for end in ends):
                is_far = any(end.far_shares for end in ends)
                self._pace.add_load(count_tokens(loads), seconds, is_far)
        return finished, failed

    def _salvage(self, load: Load, end: LoadEnd) -> LoadEnd:
        if self._block_size is None:
            return end._replace(good_until=load.start)
        good_blocks = (end.good_until - load.start) // self._block_size
        self._invalid_blocks.update(load.spans[0].block_ids[good_blocks:])
        return end

    def take_invalid_blocks(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def take_ends(self) -> list[LoadEnd]:
        ends, self._ends = self._ends, []
        return ends
