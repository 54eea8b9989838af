"""Shared memory, and how much of it a host can spare."""

import ctypes
import fcntl
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import psutil

from vllm_kvpool.config import MIN_POOL_BYTES
from vllm_kvpool.errors import SetupError

# The GPU's page tables for a pinned pool grow with it, so a default pool stays modest.
MAX_DEFAULT_POOL_BYTES = 16 << 30
_MADV_POPULATE_WRITE = 23
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
# conda's Pythons are built against an old libc, so they lack these and os.memfd_create.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def create_memory_file(name: str, size: int) -> int:
    """Return a file in memory that has no path, ignores /dev/shm's limit and dies with its users.

    Its size is sealed, so a mapping of it stays valid whatever other processes do.
    """
    file: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if file == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    os.ftruncate(file, size)
    fcntl.fcntl(file, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    return file


def populate(address: int, size: int) -> None:
    """Fault pages in ahead of use. Only a hint: kernels before 5.14 refuse it."""
    _libc.madvise(address, size, _MADV_POPULATE_WRITE)


def drop_pages(address: int, size: int) -> None:
    """Free what was written to a mapping that is set aside. A file's contents stay."""
    _libc.madvise(address, size, mmap.MADV_DONTNEED)


def slots_under(offset: int, size: int, slot_size: int) -> range:
    """The slots that an object overlaps, in memory that is divided into such slots."""
    return range(offset // slot_size, -(-(offset + size) // slot_size))


class Mapping:
    """A memory file from `offset` on, mapped until `close` and, unlike `mmap.mmap`, no sooner."""

    def __init__(self, file: int, offset: int = 0) -> None:
        self.size = os.fstat(file).st_size - offset
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc.mmap(None, self.size, access, mmap.MAP_SHARED, file, offset)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), "cannot map shared memory")

    @classmethod
    def adopt(cls, file: int) -> Self:
        """Map `file` and close it."""
        try:
            return cls(file)
        finally:
            os.close(file)

    def close(self) -> None:
        _libc.munmap(self.address, self.size)

    def set_aside(self) -> None:
        """Let go of the file but keep the addresses for good, so a late write harms nothing."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE
        _libc.mmap(self.address, self.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    """Bytes left under each memory limit on this process; page cache counts as free."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "":
            mount, limit_name, used = "", "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):
            mount, limit_name, used = (
                "memory",
                "memory.limit_in_bytes",
                ("total_rss", "total_shmem"),
            )
        else:
            continue
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            try:
                limit = int((folder / limit_name).read_text())
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):
                continue  # No limit at this level, or a level outside the container.
            yield limit - sum(int(usage.get(name, 0)) for name in used)


def available_bytes(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().available, *_cgroup_headrooms(root)])


def choose_pool_bytes(requested: int | None, available: int) -> int:
    size = requested
    if size is None:
        size = max(MIN_POOL_BYTES, min(available // 4, MAX_DEFAULT_POOL_BYTES))
    if size > available:
        raise SetupError(
            f"pool_size is {size / 2**30:.2f} GiB, but only {available / 2**30:.2f} GiB "
            "of memory is available"
        )
    return size
