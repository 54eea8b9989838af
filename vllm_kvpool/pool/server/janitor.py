"""Keeping the disk in step with removals, which Mooncake applies only to its master's index.

Left alone, a corrupt or cleared chunk would come back at every restart.
"""

import functools
import itertools
from collections import deque
from contextlib import suppress

from vllm_kvpool.background import Lane
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.server.buckets import Bucket, buckets_in
from vllm_kvpool.pool.server.mooncake_client import MAX_OFFLOAD_BYTES
from vllm_kvpool.pool.server.scratch import Scratch
from vllm_kvpool.pool.server.ssd import Ssd
from vllm_kvpool.pool.server.store import Removal, Store

_CHECK_SECONDS = 2
_MAX_VACANT = 8192


class Janitor:
    def __init__(self, ssd: Ssd, store: Store) -> None:
        self._ssd = ssd
        self._store = store
        self._removals: deque[Removal] = deque()
        self._vacant: dict[str, Bucket] = {}
        self._saved_again: list[Bucket] = []
        self._lane = Lane("kvpool-ssd", self._upkeep, seconds=_CHECK_SECONDS)

    def discard(self, removal: Removal) -> None:
        self._removals.append(removal)
        self._lane.submit(self._sweep)

    def drain(self) -> None:
        self._lane.drain()

    def _sweep(self) -> None:
        """One pass over the files serves all removals that wait."""
        removals = [self._removals.popleft() for _ in range(len(self._removals))]
        for bucket in buckets_in(self._ssd.folders) if removals else ():
            for removal in removals:
                with suppress(OSError):
                    if removal.covers(bucket.key) and bucket.meta_path.stat().st_mtime < removal.at:
                        bucket.delete()
                        self._vacant[bucket.key] = bucket
        self._vacant = dict(list(self._vacant.items())[-_MAX_VACANT:])

    def _upkeep(self) -> None:
        self._ssd.check()
        self._refill()

    def _refill(self) -> None:
        """Write the chunks that were saved afresh, and that Mooncake believes it still has.

        Each waits a round, in which Mooncake may write it after all.
        """
        with suppress(PoolError, OSError):
            while self._saved_again:
                bucket = self._saved_again.pop()
                if not self._store.is_on_disk(bucket.key) and (
                    data := self._scratch.read(bucket.key)
                ):
                    bucket.write(data)
            keys = list(self._vacant)
            found = self._store.exists(keys) if keys else []
            self._saved_again = [self._vacant.pop(key) for key in itertools.compress(keys, found)]

    @functools.cached_property
    def _scratch(self) -> Scratch:
        return Scratch(self._store, MAX_OFFLOAD_BYTES)

    def close(self) -> None:
        self._ssd.settle()
        for _ in ("find", "write"):
            self._lane.submit(self._refill)
        self._lane.close()
