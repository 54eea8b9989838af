"""The copy between KV pages and host memory, which also computes the checksum."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

type Words = NDArray[np.uint64]

# A run is consecutive bytes of host memory, and the pages of one size that they belong in. It is a
# row of these columns. Addresses and sizes are multiples of ALIGNMENT.
HOST, FIRST_PAGE, PAGE_COUNT, PAGE_BYTES, SALT, MODE, SUM = range(7)
COLUMNS = 7
ALIGNMENT = 16

# The modes. A load gives the SUM that it expects, and its pages are zeroed if it has another:
# attention kernels mask unused slots, but a NaN there gets through. CHECK is a load whose bytes
# are in the pages already, and TALLY a save whose bytes are on the host already.
LOAD, SAVE, CHECK, TALLY = range(4)

# Word i of a run adds mix(word ^ (salt + i * STEP)) to the run's sum, modulo 2**64.
# The constants and `mix` are those of SplitMix64.
STEP = 0x9E3779B97F4A7C15
MULTIPLIER_1 = 0xBF58476D1CE4E5B9
MULTIPLIER_2 = 0x94D049BB133111EB


class Copy(NamedTuple):
    runs: Words
    pages: Words
    """The addresses that FIRST_PAGE indexes. For a 0, a load only sums and a save does nothing."""

    @property
    def is_save(self) -> bool:
        """Its runs all go one way."""
        return bool(self.runs[0, MODE] == SAVE)


class Stage(NamedTuple):
    """Some consecutive runs of a load."""

    runs: slice
    on_queued: Callable[[object], object]
    """Gets a marker for their end, as soon as the model can wait for that."""


type StartCopy = Callable[[Copy, Sequence[Stage]], Callable[[], Words]]


class CopyStream(Protocol):
    """Runs the copies of one thread, apart from the model's work."""

    def start(
        self, copy: Copy, model_is_idle: bool = False, stages: Sequence[Stage] = ()
    ) -> Callable[[], Words]:
        """Start a copy, and return a function that waits for it and gives each run's sum.

        At most two copies may be awaiting that call, and they may overlap. A load may say that
        the model is idle, or go in stages, and then takes the fastest way across the link.
        Stages begin after the copy before them, so their markers stand for that one too.
        """

    def drain(self) -> None: ...


class Device(Protocol):
    def mark(self) -> object:
        """A marker for the end of the work that the model's thread has queued so far."""

    def has_reached(self, marker: object) -> bool: ...

    def seconds_between(self, first: object, second: object) -> float | None:
        """None until the model has reached both markers."""

    def hold_model_until(self, marker: object) -> None:
        """Have the model's later work wait for a stage. The caller does not wait."""

    def stream(self, usual_words: int) -> CopyStream:
        """With room set aside for a `Copy` of so many words."""

    def pin(self, address: int, size: int) -> bool:
        """Let copies reach this host memory; False if that was refused."""

    def unpin(self, address: int) -> None: ...


def open_device(device: "torch.device") -> Device:
    if device.type == "cuda":
        from vllm_kvpool.device.cuda import CudaDevice

        return CudaDevice(device)
    from vllm_kvpool.device.cpu import CpuDevice

    return CpuDevice()
