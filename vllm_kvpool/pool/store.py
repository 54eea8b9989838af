"""The pool's operations, spread over several Mooncake clients."""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from vllm_kvpool.config import PoolSettings
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.memory import Mapping
from vllm_kvpool.pool.mooncake_client import OK, POOL_FULL, SETTLED_FAILURES, MooncakeClient
from vllm_kvpool.pool.segment import Segment

_MAX_CLIENTS = 4
_MIN_PART_BYTES = 512 << 20
# A put into a full pool is refused at once, and the master evicts within tens of milliseconds.
_FULL_POOL_PAUSES = (0.015, 0.015, 0.03, 0.03, 0.06, 0.1, 0.1)

_Transfer = Callable[[MooncakeClient, list[str], list[int], int], list[int]]


class Store:
    """Shared by all connections. Readers are apart from writers so that no load waits on a save."""

    def __init__(self, settings: PoolSettings, host: str, master: tuple[str, int], size: int):
        count = min(_MAX_CLIENTS, max(1, len(os.sched_getaffinity(0)) // 4))
        parts = min(count, max(1, size // _MIN_PART_BYTES)) if size else count
        self._readers = [MooncakeClient(settings, host, master) for _ in range(count)]
        self._writers = [MooncakeClient(settings, host, master) for _ in range(parts)]
        self._clients = self._readers + self._writers
        self.segment = Segment(size, self._writers) if size else None
        self._turns = itertools.count()

    def attach(self, staging: Mapping) -> None:
        for client in self._clients:
            client.register(staging.address, staging.size)

    def detach(self, staging: Mapping) -> None:
        for client in self._clients:
            client.unregister(staging.address)

    def exists(self, keys: list[str]) -> list[bool]:
        return self._readers[0].exists(keys)

    def remove(self, keys: list[str]) -> None:
        self._readers[0].remove(keys)

    def locate(self, keys: list[str], size: int) -> list[int]:
        offsets, wrong_size = {}, []
        for key, replicas in self._readers[0].replicas(keys).items():
            if any(replica.size != size for replica in replicas):
                wrong_size.append(key)
                continue
            local = map(self.segment.offset_of, replicas) if self.segment else ()
            offsets[key] = next((at for at in local if at is not None), wire.ELSEWHERE)
        if wrong_size:
            self.remove(wrong_size)  # Or it would block the next save for ever.
        return [offsets.get(key, wire.MISSING) for key in keys]

    def get(self, staging: Mapping, keys: list[str], size: int) -> list[bool]:
        slots = _slots(staging, keys, size)
        results = self._spread(MooncakeClient.get, self._readers, slots, size)
        return [results[key] == size for key in keys]

    def put(self, staging: Mapping, keys: list[str], size: int) -> list[bool]:
        slots = _slots(staging, keys, size)
        results = self._spread(MooncakeClient.put, self._writers, slots, size)
        for pause in _FULL_POOL_PAUSES:
            if refused := {key: slots[key] for key in keys if results[key] == POOL_FULL}:
                time.sleep(pause)
                results |= self._spread(MooncakeClient.put, self._writers, refused, size)
        return [results[key] == OK for key in keys]

    def _spread(
        self,
        transfer: _Transfer,
        clients: Sequence[MooncakeClient],
        slots: dict[str, int],
        size: int,
    ) -> dict[str, int]:
        keys, turn = list(slots), next(self._turns)
        count = min(len(clients), len(keys))

        def run(index: int) -> dict[str, int]:
            client = clients[(turn + index) % len(clients)]
            share = keys[index::count]
            results = transfer(client, share, [slots[key] for key in share], size)
            return dict(zip(share, results, strict=True))

        # Threads of its own, so that a call stuck on a dead host holds up no other.
        with ThreadPoolExecutor(len(clients)) as threads:
            shares = list(threads.map(run, range(count)))
        results = {key: result for share in shares for key, result in share.items()}
        for result in results.values():
            if result < OK and result not in SETTLED_FAILURES:
                raise PoolError(f"a Mooncake transfer failed ({result})")
        return results

    def close(self) -> None:
        """Leave the cluster, so that this host's chunks stop looking present at once."""
        if self.segment is not None:
            self.segment.close()
        for client in self._writers:
            client.close()


def _slots(staging: Mapping, keys: list[str], size: int) -> dict[str, int]:
    slots = {key: staging.address + index * size for index, key in enumerate(keys)}
    if len(slots) != len(keys) or not 0 < size * len(keys) <= staging.size:
        raise PoolError("a batch must have distinct keys and fit in staging")
    return slots
