"""The copy on CUDA: the Triton kernel, helped by the copy engines where the model can spare them.

The constants were measured on H100s whose link carries 55 GB/s.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from vllm_kvpool import device
from vllm_kvpool.device import Copy, Stage, Words, dma, driver, triton_kernel

# Each program keeps a multiprocessor from the model, so beside it a copy runs just enough of them
# to have this much in flight, which fills the link.
_BYTES_IN_FLIGHT = 128 << 10
_MAX_PROGRAMS_BESIDE_MODEL = 16
_PROGRAMS_ALONE = 128
_USUAL_LAUNCH_WORDS = 32 * triton_kernel.LAUNCH_WORDS


def _gains_from_dma(has_several_stages: bool, model_is_idle: bool, link_is_busy: bool) -> bool:
    """It is faster than the kernel, but slow to queue, so a load's first batch does without.

    A running model's own small copies would queue behind it for 10 ms and more. One that waits for
    stages has made them already.
    """
    return has_several_stages or (model_is_idle and link_is_busy)


def _programs_beside_model(runs: Words) -> int:
    tile_bytes = min(int(runs[:, device.PAGE_BYTES].max()), triton_kernel.TILE_BYTES)
    return min(_BYTES_IN_FLIGHT // tile_bytes, _MAX_PROGRAMS_BESIDE_MODEL)


class _Slot:
    """A CUDA stream, and room for the table of its copy.

    Its kernels run as CUDA graphs. A dozen plain launches on a second stream widen the gaps in the
    model's own graphs for good, which costs a lone request on an H200 5% of its decoding speed.
    """

    def __init__(self, gpu: torch.device, words: int) -> None:
        self.stream = torch.cuda.Stream(gpu, priority=-1)  # Or it would queue behind a prefill.
        self._on_host, self._on_device = self._allocate(words, torch.uint64)
        self._cursor_on_host, self._cursor = self._allocate(2, torch.int64)
        self._few, self._many = (
            driver.Graph(self.stream, partial(triton_kernel.launch, self._cursor, programs))
            for programs in (_MAX_PROGRAMS_BESIDE_MODEL, _PROGRAMS_ALONE)
        )

    def _allocate(self, words: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        on_host = torch.empty(words, dtype=dtype, device="cpu", pin_memory=True)
        with torch.cuda.stream(self.stream):  # So it is no memory that the model has yet to leave.
            return on_host, torch.empty(words, dtype=dtype, device=self.stream.device)

    def table(self, words: int) -> Words:
        if words > len(self._on_host):
            self._on_host, self._on_device = self._allocate(words + words // 2, torch.uint64)
        return self._on_host.numpy()[:words]

    def upload(self, words: int, first_launch: int) -> None:
        self._cursor_on_host.numpy()[:] = self._on_device.data_ptr(), first_launch
        self._cursor.copy_(self._cursor_on_host, non_blocking=True)
        self._on_device[:words].copy_(self._on_host[:words], non_blocking=True)

    def launch_next(self, programs: int) -> None:
        (self._few if programs <= _MAX_PROGRAMS_BESIDE_MODEL else self._many).launch()

    def download(self, words: int) -> None:
        self._on_host[:words].copy_(self._on_device[:words], non_blocking=True)


class CudaStream:
    """Two CUDA streams take turns, so that one copy is summed while the next crosses the link."""

    def __init__(self, gpu: torch.device, usual_words: int, pinned_starts: set[int]) -> None:
        self._pinned_starts = pinned_starts
        self._slots = [_Slot(gpu, usual_words + _USUAL_LAUNCH_WORDS) for _ in range(2)]
        self._turns = itertools.pairwise(itertools.cycle(self._slots))
        # The stages of one copy overlap in the same way, by having their DMA here.
        self._stage_link = torch.cuda.Stream(gpu, priority=-1)

    def start(
        self, copy: Copy, model_is_idle: bool = False, stages: Sequence[Stage] = ()
    ) -> Callable[[], Words]:
        (last, slot), run_words = next(self._turns), copy.runs.size
        torch.cuda.set_device(slot.stream.device)  # A new thread would open a context on GPU 0.
        parts = [stage.runs for stage in stages] or [slice(0, len(copy.runs))]
        first_launch = run_words + copy.pages.size
        table = slot.table(first_launch + len(parts) * triton_kernel.LAUNCH_WORDS)
        runs = table[:run_words].reshape(copy.runs.shape)
        runs[:], table[run_words:first_launch] = copy.runs, copy.pages
        runs[:, device.FIRST_PAGE] += np.uint64(run_words)
        link_is_busy = not last.stream.query()
        by_dma = np.zeros(len(runs), bool)
        if copy.is_save or _gains_from_dma(len(stages) > 1, model_is_idle, link_is_busy):
            by_dma = dma.suits(copy)
            runs[by_dma, device.MODE] = device.TALLY if copy.is_save else device.CHECK
        edges = dma.edges(self._pinned_starts if by_dma.any() else ())

        def programs_for(part: slice) -> int:
            # Sums of what has arrived are over too soon to keep anything from the model.
            is_alone = (model_is_idle and not stages) or 2 * by_dma[part].sum() >= len(runs[part])
            return _PROGRAMS_ALONE if is_alone else _programs_beside_model(runs[part])

        link = self._stage_link if stages else slot.stream
        launches = [(part.start, part.stop, programs_for(part)) for part in parts]
        table[first_launch:] = np.ravel(launches)
        done = torch.cuda.Event(blocking=not (model_is_idle or stages))  # Spinning notices sooner.
        # Inference mode, because vLLM may have been in it when the tables were made.
        with torch.inference_mode(), torch.cuda.stream(slot.stream):
            slot.upload(len(table), first_launch)
            if stages and link_is_busy:
                slot.stream.wait_stream(last.stream)
                link.wait_stream(last.stream)
            for index, (first, end, programs) in enumerate(launches):
                if len(large := copy.runs[first:end][by_dma[first:end]]):
                    dma.start(Copy(large, copy.pages), edges, link.cuda_stream)
                    if link is not slot.stream:
                        slot.stream.wait_stream(link)
                slot.launch_next(programs)
                if stages:
                    stages[index].on_queued(slot.stream.record_event())
            slot.download(run_words)
            done.record()

        def finish() -> Words:
            done.synchronize()
            return runs[:, device.SUM].copy()

        return finish

    def drain(self) -> None:
        for stream in (self._stage_link, *(slot.stream for slot in self._slots)):
            stream.synchronize()


class CudaDevice:
    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._runtime = torch.cuda.cudart()
        self._pinned_starts: set[int] = set()
        triton_kernel.compile_for(gpu)  # Which a capture could not do.

    def mark(self) -> object:
        return torch.cuda.current_stream(self._gpu).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def has_reached(self, marker: Any) -> bool:
        torch.cuda.set_device(self._gpu)
        return bool(marker.query())

    def seconds_between(self, first: Any, second: Any) -> float | None:
        return first.elapsed_time(second) / 1000 if second.query() else None

    def hold_model_until(self, marker: Any) -> None:
        torch.cuda.current_stream(self._gpu).wait_event(marker)

    def stream(self, usual_words: int) -> CudaStream:
        return CudaStream(self._gpu, usual_words, self._pinned_starts)

    def pin(self, address: int, size: int) -> bool:
        with torch.cuda.device(self._gpu):
            if pinned := int(self._runtime.cudaHostRegister(address, size, 0)) == 0:
                self._pinned_starts.add(address)
        return pinned

    def unpin(self, address: int) -> None:
        self._pinned_starts.remove(address)
        with torch.cuda.device(self._gpu):
            self._runtime.cudaHostUnregister(address)
