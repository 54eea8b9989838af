"""Keeping the disk in step with removals, which Mooncake applies only to its master's index.

Left alone, a corrupt or cleared chunk would come back at every restart.
"""

import functools
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

from vllm_kvpool.background import Lane
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.buckets import Bucket, buckets_in
from vllm_kvpool.pool.mooncake_client import MAX_OFFLOAD_BYTES
from vllm_kvpool.pool.scratch import Scratch
from vllm_kvpool.pool.ssd import Ssd
from vllm_kvpool.pool.store import Removal, Store

_CHECK_SECONDS = 2
_MAX_VACANT = 1024


class Janitor:
    def __init__(self, ssd: Ssd, store: Store) -> None:
        self._ssd = ssd
        self._store = store
        self._removals: deque[Removal] = deque()
        self._vacant: deque[Bucket] = deque(maxlen=_MAX_VACANT)
        self._checked_at = 0.0
        self._lane = Lane("kvpool-ssd", self._upkeep, cleanup=self._refill)

    def discard(self, removal: Removal) -> Future[None]:
        self._removals.append(removal)
        return self._lane.submit(self._sweep)

    def _sweep(self) -> None:
        """One pass over the files serves all removals that wait."""
        removals = [self._removals.popleft() for _ in range(len(self._removals))]
        for bucket in buckets_in(self._ssd.folders) if removals else ():
            for removal in removals:
                with suppress(OSError):
                    if removal.covers(bucket.key) and bucket.meta_path.stat().st_mtime < removal.at:
                        bucket.delete()
                        if bucket.key in removal.keys:
                            self._vacant.append(bucket)

    def _upkeep(self) -> None:
        if time.monotonic() > self._checked_at + _CHECK_SECONDS:
            self._checked_at = time.monotonic()
            self._ssd.check()
            self._refill()

    def _refill(self) -> None:
        """Write the chunks that were saved afresh. Mooncake believes that it has them already."""
        with suppress(PoolError, OSError):
            for bucket in list(self._vacant):
                if (data := self._scratch.read(bucket.key)) is not None:
                    self._vacant.remove(bucket)
                    bucket.write(data)

    @functools.cached_property
    def _scratch(self) -> Scratch:
        return Scratch(self._store, MAX_OFFLOAD_BYTES)

    def close(self) -> None:
        self._ssd.settle()
        self._lane.close()
