"""The copy on CUDA: the Triton kernel, helped by the copy engines where the model can spare them.

The constants were measured on H100s whose link carries 55 GB/s.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from vllm_kvpool import device
from vllm_kvpool.device import Copy, Stage, Words, dma, triton_kernel

# Each program keeps a multiprocessor from the model, so beside it a copy runs just enough of them
# to have this much in flight, which fills the link.
_BYTES_IN_FLIGHT = 128 << 10
_MAX_PROGRAMS_BESIDE_MODEL = 16
_PROGRAMS_ALONE = 128


def _gains_from_dma(in_stages: bool, model_is_idle: bool, link_is_busy: bool) -> bool:
    """It is faster than the kernel, but slow to queue, so a load's first batch does without.

    A running model's own small copies would queue behind it for 10 ms and more. One that waits for
    stages has made them already.
    """
    return in_stages or (model_is_idle and link_is_busy)


def _programs_beside_model(runs: Words) -> int:
    tile_bytes = min(int(runs[:, device.PAGE_BYTES].max()), triton_kernel.TILE_BYTES)
    return min(_BYTES_IN_FLIGHT // tile_bytes, _MAX_PROGRAMS_BESIDE_MODEL)


class _Slot:
    """A CUDA stream, and room for the table of its copy."""

    def __init__(self, gpu: torch.device, words: int) -> None:
        self.stream = torch.cuda.Stream(gpu, priority=-1)  # Or it would queue behind a prefill.
        self._allocate(words)

    def _allocate(self, words: int) -> None:
        on_host = torch.empty(words, dtype=torch.uint64, device="cpu", pin_memory=True)
        with torch.cuda.stream(self.stream):  # So it is no memory that the model has yet to leave.
            on_device = torch.empty(words, dtype=torch.uint64, device=self.stream.device)
        self._on_host, self._on_device = on_host, on_device

    def tables(self, words: int) -> tuple[torch.Tensor, torch.Tensor]:
        if words > len(self._on_host):
            self._allocate(words + words // 2)
        return self._on_host[:words], self._on_device[:words]


class CudaStream:
    """Two CUDA streams take turns, so that one copy is summed while the next crosses the link."""

    def __init__(self, gpu: torch.device, usual_words: int, pinned_starts: set[int]) -> None:
        self._pinned_starts = pinned_starts
        self._slots = [_Slot(gpu, usual_words) for _ in range(2)]
        self._turns = itertools.pairwise(itertools.cycle(self._slots))
        # The stages of one copy overlap in the same way, by having their DMA here.
        self._stage_link = torch.cuda.Stream(gpu, priority=-1)

    def start(
        self, copy: Copy, model_is_idle: bool = False, stages: Sequence[Stage] = ()
    ) -> Callable[[], Words]:
        (last, slot), run_words = next(self._turns), copy.runs.size
        torch.cuda.set_device(slot.stream.device)  # A new thread would open a context on GPU 0.
        on_host, on_device = slot.tables(run_words + copy.pages.size)
        table: Words = on_host.numpy()
        runs = table[:run_words].reshape(copy.runs.shape)
        runs[:], table[run_words:] = copy.runs, copy.pages
        runs[:, device.FIRST_PAGE] += np.uint64(run_words)
        link_is_busy = not last.stream.query()
        by_dma = np.zeros(len(runs), bool)
        if copy.is_save or _gains_from_dma(len(stages) > 1, model_is_idle, link_is_busy):
            by_dma = dma.suits(copy)
            runs[by_dma, device.MODE] = device.TALLY if copy.is_save else device.CHECK
        edges = dma.edges(self._pinned_starts if by_dma.any() else ())

        def queue(part: slice, link: torch.cuda.Stream) -> None:
            if len(large := copy.runs[part][by_dma[part]]):
                dma.start(Copy(large, copy.pages), edges, link.cuda_stream)
                if link is not slot.stream:
                    slot.stream.wait_stream(link)
            # Sums of what has arrived are over too soon to keep anything from the model.
            is_alone = (model_is_idle and not stages) or 2 * len(large) >= len(by_dma[part])
            programs = _PROGRAMS_ALONE if is_alone else _programs_beside_model(runs[part])
            triton_kernel.launch(on_device, part, programs)

        done = torch.cuda.Event(blocking=not (model_is_idle or stages))  # Spinning notices sooner.
        # Inference mode, because vLLM may have been in it when the tables were made.
        with torch.inference_mode(), torch.cuda.stream(slot.stream):
            on_device.copy_(on_host, non_blocking=True)
            if stages and link_is_busy:
                slot.stream.wait_stream(last.stream)
                self._stage_link.wait_stream(last.stream)
            for stage in stages:
                queue(stage.runs, self._stage_link)
                stage.on_queued(slot.stream.record_event())
            if not stages:
                queue(slice(0, len(runs)), slot.stream)
            on_host[:run_words].copy_(on_device[:run_words], non_blocking=True)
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
        # An empty run, to compile the kernel ahead of the first request.
        nothing = Copy(np.zeros((1, device.COLUMNS), np.uint64), np.zeros(0, np.uint64))
        self.stream(device.COLUMNS).start(nothing, model_is_idle=True)()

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
