"""The copy on CUDA: the Triton kernel, helped by the copy engines while the model is idle.

The constants were measured on H100s whose link carries 55 GB/s.
"""

import ctypes
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_kvpool.device import COLUMNS, SIZE, SOURCE, SUM, TARGET, Words, triton_kernel

# Each program keeps a multiprocessor from the model, so beside it a copy runs just enough of them
# to have this much in flight, which fills the link.
_BYTES_IN_FLIGHT = 128 << 10
_MAX_PROGRAMS_BESIDE_MODEL = 16
_PROGRAMS_ALONE = 128
# The copy engines move large pages 4 to 12% faster than the kernel, but the model's own small
# copies would queue behind them for 10 ms and more.
_MIN_DMA_BYTES = 128 << 10

# In drivers for CUDA 12.8 and later.
_memcpy_batch = getattr(ctypes.CDLL("libcuda.so.1"), "cuMemcpyBatchAsync", None)
_IN_STREAM_ORDER = np.array([1, 0, 0, 0, 0, 0], np.int32)  # A CUmemcpyAttributes.


def _start_dma(rows: Words, stream: torch.cuda.Stream) -> None:
    assert _memcpy_batch is not None
    columns = np.ascontiguousarray(rows[:, [TARGET, SOURCE, SIZE]].T)
    first_row, failed_row = ctypes.c_size_t(0), ctypes.c_size_t()
    status = _memcpy_batch(
        *(column.ctypes for column in columns),
        ctypes.c_size_t(len(rows)),
        *(_IN_STREAM_ORDER.ctypes, ctypes.byref(first_row), ctypes.c_size_t(1)),
        ctypes.byref(failed_row),
        ctypes.c_void_p(stream.cuda_stream),
    )
    if status:
        raise RuntimeError(f"cuMemcpyBatchAsync failed with status {status}")


class _Slot(NamedTuple):
    stream: torch.cuda.Stream
    host_table: torch.Tensor
    device_table: torch.Tensor


class CudaStream:
    """Two CUDA streams take turns, so that one copy is summed while the next crosses the link."""

    def __init__(self, gpu: torch.device, max_pages: int, pinned_starts: set[int]) -> None:
        self._pinned_starts = pinned_starts
        shape = (max_pages, COLUMNS)
        self._slots = [
            _Slot(
                torch.cuda.Stream(gpu, priority=-1),  # Or it would queue behind a prefill.
                torch.empty(shape, dtype=torch.uint64, device="cpu", pin_memory=True),
                torch.empty(shape, dtype=torch.uint64, device=gpu),
            )
            for _ in range(2)
        ]
        self._turns = itertools.cycle(self._slots)
        # PyTorch may have handed over memory that the model's queued kernels still use.
        for slot in self._slots:
            slot.stream.wait_stream(torch.cuda.current_stream(gpu))

    def start(self, table: Words, model_is_idle: bool = False) -> Callable[[], Words]:
        stream, *tables = next(self._turns)
        torch.cuda.set_device(stream.device)  # A new thread would open a context on GPU 0.
        on_host, on_device = (each[: len(table)] for each in tables)
        rows: Words = on_host.numpy()
        rows[:] = table
        largest, programs, by_dma = int(table[:, SIZE].max()), _PROGRAMS_ALONE, table[:0]
        if not model_is_idle:
            tile_bytes = min(largest, triton_kernel.TILE_BYTES)
            programs = min(_BYTES_IN_FLIGHT // tile_bytes, _MAX_PROGRAMS_BESIDE_MODEL)
        elif largest >= _MIN_DMA_BYTES:
            by_dma = table[chosen := self._suits_dma(table)]
            # The kernel only sums those pages, where they have arrived.
            rows[chosen, SOURCE], rows[chosen, TARGET] = by_dma[:, TARGET], 0
        done = torch.cuda.Event(blocking=not model_is_idle)  # Spinning notices sooner.
        # Inference mode, because vLLM may have been in it when the tables were made.
        with torch.inference_mode(), torch.cuda.stream(stream):
            on_device.copy_(on_host, non_blocking=True)
            if len(by_dma):
                _start_dma(by_dma, stream)
            triton_kernel.launch(on_device, programs)
            on_host.copy_(on_device, non_blocking=True)
            done.record()

        def finish() -> Words:
            done.synchronize()
            return rows[:, SUM].copy()

        return finish

    def _suits_dma(self, table: Words) -> NDArray[np.bool_]:
        # The driver refuses a page that lies across two separately pinned ranges.
        starts = np.sort(np.array(list(self._pinned_starts), np.uint64))
        first, size = table[:, SOURCE], table[:, SIZE]
        suits = starts.searchsorted(first, "right") == starts.searchsorted(first + size)
        suits &= (size >= _MIN_DMA_BYTES) & (table[:, TARGET] != 0) & (_memcpy_batch is not None)
        return np.asarray(suits)

    def drain(self) -> None:
        for slot in self._slots:
            slot.stream.synchronize()


class CudaDevice:
    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._runtime = torch.cuda.cudart()
        self._pinned_starts: set[int] = set()
        # An empty page, to compile the kernel ahead of the first request.
        self.stream(1).start(np.zeros((1, COLUMNS), np.uint64), model_is_idle=True)()

    def mark(self) -> object:
        return torch.cuda.current_stream(self._gpu).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def has_reached(self, marker: Any) -> bool:
        torch.cuda.set_device(self._gpu)
        return bool(marker.query())

    def seconds_between(self, first: Any, second: Any) -> float | None:
        return first.elapsed_time(second) / 1000 if second.query() else None

    def stream(self, max_pages: int) -> CudaStream:
        return CudaStream(self._gpu, max_pages, self._pinned_starts)

    def zeros(self, size: int) -> torch.Tensor:
        # From the host, so that they are there when this returns.
        return torch.zeros(size, dtype=torch.uint8, device="cpu").to(self._gpu)

    def pin(self, address: int, size: int) -> bool:
        with torch.cuda.device(self._gpu):
            if pinned := int(self._runtime.cudaHostRegister(address, size, 0)) == 0:
                self._pinned_starts.add(address)
        return pinned

    def unpin(self, address: int) -> None:
        self._pinned_starts.remove(address)
        with torch.cuda.device(self._gpu):
            self._runtime.cudaHostUnregister(address)
