"""The copy on CUDA: one Triton kernel that reads and writes pinned host memory directly."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl

from vllm_kvpool import device
from vllm_kvpool.device import Words

# On an H100 with PCIe 5, 8 programs reach 51 GB/s of the link's 55. More add nothing, and each
# keeps a multiprocessor from the model.
_PROGRAMS = 8
_WARPS = 16
_TILE_WORDS = 4096

_SOURCE, _TARGET, _SIZE, _SALT, _SUM, _COLUMNS, _STEP, _MULTIPLIER_1, _MULTIPLIER_2 = (
    tl.constexpr(value)
    for value in (
        *(device.SOURCE, device.TARGET, device.SIZE, device.SALT, device.SUM, device.COLUMNS),
        *(device.STEP, device.MULTIPLIER_1, device.MULTIPLIER_2),
    )
)


@triton.jit(do_not_specialize=["pages"])
def _copy_pages(table: tl.tensor, pages: tl.tensor, tile_words: tl.constexpr) -> None:
    for page in range(tl.program_id(0), pages, tl.num_programs(0)):
        row = table + page * _COLUMNS
        # These promises of alignment are what makes the accesses 16 bytes wide.
        source = tl.multiple_of(tl.load(row + _SOURCE).to(tl.pointer_type(tl.uint64)), 16)
        target_address = tl.load(row + _TARGET)
        target = tl.multiple_of(target_address.to(tl.pointer_type(tl.uint64)), 16)
        words = (tl.load(row + _SIZE) // 16).to(tl.int32) * 2
        salt = tl.load(row + _SALT)
        totals = tl.zeros([tile_words], tl.uint64)
        for first in range(0, words, tile_words):
            index = first + tl.arange(0, tile_words)
            inside = index < words
            word = tl.load(source + index, inside)
            tl.store(target + index, word, inside & (target_address != 0))
            word ^= salt + index.to(tl.uint64) * _STEP
            word = (word ^ (word >> 30)) * _MULTIPLIER_1
            word = (word ^ (word >> 27)) * _MULTIPLIER_2
            totals += tl.where(inside, word ^ (word >> 31), 0)
        tl.store(row + _SUM, tl.sum(totals))


class CudaStream:
    def __init__(self, gpu: torch.device, max_pages: int) -> None:
        # High priority: a copy needs few multiprocessors, and should not queue behind a prefill.
        self._stream = torch.cuda.Stream(gpu, priority=-1)
        shape = (max_pages, device.COLUMNS)
        # One table on the device is enough, since the stream runs one copy at a time.
        self._table = torch.empty(shape, dtype=torch.uint64, device=gpu)
        self._host_tables = itertools.cycle(
            [torch.empty_like(self._table, device="cpu", pin_memory=True) for _ in range(2)]
        )
        # PyTorch may have handed over memory that the model's queued kernels still use.
        self._stream.wait_stream(torch.cuda.current_stream(gpu))

    def wait_for(self, marker: object) -> None:
        assert isinstance(marker, torch.cuda.Event)
        self._stream.wait_event(marker)

    def start(self, table: Words) -> Callable[[], Words]:
        on_host, on_device = next(self._host_tables)[: len(table)], self._table[: len(table)]
        rows: Words = on_host.numpy()
        rows[:] = table
        done = torch.cuda.Event(blocking=True)
        # Inference mode, because vLLM may have been in it when the tables were made.
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            on_device.copy_(on_host, non_blocking=True)
            _copy_pages[(_PROGRAMS,)](self._table, len(table), _TILE_WORDS, num_warps=_WARPS)
            on_host.copy_(on_device, non_blocking=True)
            done.record()

        def finish() -> Words:
            done.synchronize()
            return rows[:, device.SUM].copy()

        return finish

    def drain(self) -> None:
        self._stream.synchronize()


class CudaDevice:
    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._runtime = torch.cuda.cudart()
        self.stream(1).start(np.zeros((1, device.COLUMNS), np.uint64))()  # Compiles the kernel.

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self._gpu))
        return event

    def stream(self, max_pages: int) -> CudaStream:
        return CudaStream(self._gpu, max_pages)

    def pin(self, address: int, size: int) -> bool:
        with torch.cuda.device(self._gpu):
            return int(self._runtime.cudaHostRegister(address, size, 0)) == 0

    def unpin(self, address: int) -> None:
        with torch.cuda.device(self._gpu):
            self._runtime.cudaHostUnregister(address)
