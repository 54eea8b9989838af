"""Moving large pages with the GPU's copy engines."""

import ctypes
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from vllm_kvpool.device import FIRST_PAGE, HOST, PAGE_BYTES, PAGE_COUNT, Copy, Words, driver

# From this size on they are 4 to 12% faster than the kernel, on H100s whose link carries 55 GB/s.
_MIN_LOADED_PAGE_BYTES = 128 << 10
# A save need only outrun the pool, and they take nothing from the model.
_MIN_SAVED_PAGE_BYTES = 64 << 10

# In drivers for CUDA 12.8 and later.
_MEMCPY_BATCH = "cuMemcpyBatchAsync"
_IN_STREAM_ORDER = np.array([1, 0, 0, 0, 0, 0], np.int32)  # A CUmemcpyAttributes.


def suits(copy: Copy) -> NDArray[np.bool_]:
    """Which runs they should move."""
    least = _MIN_SAVED_PAGE_BYTES if copy.is_save else _MIN_LOADED_PAGE_BYTES
    first, count, size = copy.runs[:, [FIRST_PAGE, PAGE_COUNT, PAGE_BYTES]].T
    chosen: NDArray[np.bool_] = (size >= least) & hasattr(driver.LIBRARY, _MEMCPY_BATCH)
    if chosen.any():
        unwanted = np.flatnonzero(copy.pages == 0).astype(np.uint64)
        chosen &= unwanted.searchsorted(first) == unwanted.searchsorted(first + count)
    return chosen


def edges(pinned_starts: Collection[int]) -> Words:
    """Where pages are cut, since the driver refuses a piece in two pinned ranges."""
    return np.sort(np.array([*pinned_starts, 2**64 - 1], np.uint64))


def _pieces(copy: Copy, cuts: Words) -> Words:
    """Rows of device addresses, host addresses and sizes."""
    counts = copy.runs[:, PAGE_COUNT].astype(np.intp)
    runs = copy.runs.repeat(counts, axis=0)
    in_run = (np.arange(len(runs)) - (counts.cumsum() - counts).repeat(counts)).astype(np.uint64)
    sizes = runs[:, PAGE_BYTES]
    pages, hosts = copy.pages[runs[:, FIRST_PAGE] + in_run], runs[:, HOST] + in_run * sizes
    rest, pieces = np.array([pages, hosts, sizes]), []
    while rest.size:
        pages, hosts, sizes = rest
        fitting = np.minimum(sizes, cuts[cuts.searchsorted(hosts, "right")] - hosts)
        pieces.append(np.array([pages, hosts, fitting]))
        rest = np.array([pages + fitting, hosts + fitting, sizes - fitting])[:, sizes > fitting]
    return np.hstack(pieces)


def start(copy: Copy, cuts: Words, stream_handle: int) -> None:
    pages, hosts, sizes = np.ascontiguousarray(_pieces(copy, cuts))
    targets, sources = (hosts, pages) if copy.is_save else (pages, hosts)
    first_row, failed_row = ctypes.c_size_t(0), ctypes.c_size_t()
    driver.call(
        _MEMCPY_BATCH,
        *(targets.ctypes, sources.ctypes, sizes.ctypes, ctypes.c_size_t(len(sizes))),
        *(_IN_STREAM_ORDER.ctypes, ctypes.byref(first_row), ctypes.c_size_t(1)),
        ctypes.byref(failed_row),
        ctypes.c_void_p(stream_handle),
    )
