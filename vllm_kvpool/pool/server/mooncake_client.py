"""The one module that calls Mooncake."""

import os
import re
import time
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from vllm_kvpool.config import PoolSettings
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.server.mooncake_wheel import import_store

OK = 0
POOL_FULL = -200
_OFFLOAD_BUFFER_FULL = -10
# From a master of another release, an older client gets the first, and one of 0.3.15 the second.
_NOT_UNDERSTOOD = (-900, -903)
# A chunk's file is gone or damaged.
UNREADABLE = frozenset({-400, -1100, -1101, -1102, -1200})
# Results after which Mooncake no longer touches the buffer: a full pool, a wrong size, an
# unfinished put, a missing key, an expired lease, a failed read from disk.
SETTLED_FAILURES = UNREADABLE | {POOL_FULL, -600, -702, -703, -704, -707, _OFFLOAD_BUFFER_FULL}

OFFLOAD_SECONDS = 1  # The least that Mooncake allows.
# Every read from disk passes through this much resident memory, which rounds sizes up.
_OFFLOAD_BUFFER_BYTES = 64 << 20
MAX_OFFLOAD_BYTES = 56 << 20
_BUFFER_WAIT_SECONDS = 0.5

# The user's own values win.
_ENVIRONMENT = {
    "GLOG_minloglevel": "2",
    "MC_LOG_LEVEL": "ERROR",
    "MC_RPC_TIMEOUT_MS": "1000",
    "MC_STORE_CLIENT_SETUP_RETRIES": "2",
    "MC_STORE_MEMCPY": "1",
    # Mooncake never closes these once a host has left. But without them 0.3.14 hangs and crashes.
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(4 << 20),
    # With 4, as many as a host has connections, every host's first would share one thread.
    "MC_NUM_TCP_IO_THREADS": "7",
    # A call to a host that has stopped spins on a core until it fails.
    "MC_TCP_STATUS_TIMEOUT_SEC": "2",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "2",
}


def import_mooncake() -> ModuleType:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    return import_store()


def expect_hosts_to_restart() -> None:
    """Call before the import."""
    # Mooncake names a peer by one of 2,000 ports, and would remember its data port for good. So a
    # host that restarts under a name that it had before could never be reached.
    os.environ.setdefault("MC_TE_METADATA_REFRESH_INTERVAL_SECONDS", "2")


class Offload(NamedTuple):
    """Where a client copies the chunks in its memory."""

    folder: Path
    size: int

    def configure(self) -> None:
        """Mooncake takes these from the environment alone, at each client's set-up."""
        settings = {
            "STORAGE_BACKEND_DESCRIPTOR": "bucket_storage_backend",
            # Only full buckets are written, and only whole ones can be deleted.
            "BUCKET_KEYS_LIMIT": 1,
            "BUCKET_SIZE_LIMIT_BYTES": min(MAX_OFFLOAD_BYTES, self.size // 2),
            "BUCKET_MAX_TOTAL_SIZE": self.size,
            "BUCKET_EVICTION_POLICY": "lru",
            "TOTAL_SIZE_LIMIT_BYTES": self.size,
            "DISK_EVICTION_HIGH_WATERMARK_RATIO": 0.99,
            "DISK_EVICTION_LOW_WATERMARK_RATIO": 0.95,
            "HEARTBEAT_INTERVAL_SECONDS": OFFLOAD_SECONDS,
            "LOCAL_BUFFER_SIZE_BYTES": _OFFLOAD_BUFFER_BYTES,
            "SCANMETA_ITERATOR_KEYS_LIMIT": 2000,  # Few enough for one call to the master.
        }
        os.environ.update({f"MOONCAKE_OFFLOAD_{name}": str(x) for name, x in settings.items()})


class Replica(NamedTuple):
    endpoint: str
    address: int
    size: int


def _count_removed(result: int) -> int:
    if result < OK:
        raise PoolError(f"Mooncake's master did not confirm the removal ({result})")
    return result


class MooncakeClient:
    """One Mooncake client, which has one copying thread. Calls may come from many threads."""

    def __init__(
        self,
        settings: PoolSettings,
        host: str,
        master: tuple[str, int],
        offload: Offload | None = None,
    ) -> None:
        mooncake = import_mooncake()
        if offload is not None:
            offload.configure()
        self._protocol = settings.protocol
        self._has_disk = offload is not None
        self._segment_ids: list[str] = []
        self._store = mooncake.MooncakeDistributedStore()
        master_address = "{}:{}".format(*master)
        status = self._store.setup(
            host,
            settings.metadata_server,
            0,
            0,
            settings.protocol,
            settings.device_name,
            master_address,
            enable_ssd_offload=offload is not None,
            ssd_offload_path=str(offload.folder) if offload else "",
        )
        if status != OK:
            raise PoolError(f"cannot join the Mooncake master at {master_address} ({status})")
        # Such a master lets anyone join, and then fails every put and get.
        if (status := self._store.get_size("kvpool-probe/absent")) in _NOT_UNDERSTOOD:
            self._store.close()
            raise PoolError(
                f"the Mooncake master at {master_address} does not understand this host "
                f"({status}): install the same release of Mooncake on both"
            )
        self._placement = mooncake.ReplicateConfig()
        self._placement.preferred_segments = [self._store.get_hostname()]

    def mount(self, file: int, offset: int, size: int) -> None:
        result = self._store.mount_segment(f"/proc/self/fd/{file}", size, offset, self._protocol)
        if result["ret"] != OK:
            raise PoolError(f"Mooncake did not mount the segment ({result['ret']})")
        self._segment_ids += result["segment_ids"]

    def register(self, address: int, size: int) -> None:
        # TCP needs no registration, and would serve a registered buffer to any caller.
        if self._protocol != "tcp" and (status := self._store.register_buffer(address, size)):
            raise PoolError(f"Mooncake did not register staging memory ({status})")

    def unregister(self, address: int) -> None:
        if self._protocol != "tcp":
            self._store.unregister_buffer(address)

    def exists(self, keys: list[str]) -> list[bool]:
        results = self._store.batch_is_exist(keys)
        if (worst := min(results, default=OK)) < OK:
            raise PoolError(f"Mooncake's master failed a lookup ({worst})")
        return [result == 1 for result in results]

    def replicas(self, keys: list[str]) -> dict[str, list[Replica]]:
        """The copies in memory of each key that exists; a key on disk alone has none."""
        found: dict[str, list[Replica]] = {}
        for key, descriptors in self._store.batch_get_replica_desc(keys).items():
            buffers = [
                descriptor.get_memory_descriptor().buffer_descriptor
                for descriptor in descriptors
                if descriptor.is_memory_replica()
            ]
            found[key] = [Replica(b.transport_endpoint, b.buffer_address, b.size) for b in buffers]
        return found

    def is_on_disk(self, key: str) -> bool:
        descriptors = self._store.batch_get_replica_desc([key]).get(key, ())
        return any(each.is_local_disk_replica() for each in descriptors)

    def size_of(self, key: str) -> int:
        """0 for a key that is missing."""
        return max(0, int(self._store.get_size(key)))

    def get(self, keys: list[str], addresses: list[int], size: int) -> list[int]:
        """Per key, the bytes read or a negative code. Keys must be distinct."""
        deadline = time.monotonic() + _BUFFER_WAIT_SECONDS
        results = list(self._store.batch_get_into(keys, addresses, [size] * len(keys)))
        for index, key in enumerate(keys):
            # One bad file fails all reads from its disk, so each is tried alone.
            again = results[index] in UNREADABLE or results[index] == _OFFLOAD_BUFFER_FULL
            while again:
                (results[index],) = self._store.batch_get_into([key], [addresses[index]], [size])
                if again := results[index] == _OFFLOAD_BUFFER_FULL and time.monotonic() < deadline:
                    time.sleep(0.002)
        return results

    def put(self, keys: list[str], addresses: list[int], size: int) -> list[int]:
        """Per key, `OK` or a negative code. This client's own memory is tried first."""
        sizes = [size] * len(keys)
        return list(self._store.batch_put_from(keys, addresses, sizes, self._placement))

    def remove(self, keys: list[str]) -> None:
        self._store.batch_remove(keys, True)

    def remove_prefix(self, prefix: str) -> int:
        return _count_removed(self._store.remove_by_regex(f"^{re.escape(prefix)}", True))

    def remove_all(self) -> int:
        """Quicker than a pattern, and 0.3.13 then also empties each disk's own index."""
        return _count_removed(self._store.remove_all(True))

    def close(self) -> None:
        if self._has_disk:  # Closing would wait 4 s for its threads, with the GIL held.
            self._store.unmount_local_disk_segment()
            self._store.unmount_segment(self._segment_ids)
        else:
            self._store.close()
