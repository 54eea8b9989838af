"""The copy between KV pages and host memory, which also computes the checksum."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Words = NDArray[np.uint64]

# A copy is a table of these rows, one for each page. Addresses and sizes are multiples of
# ALIGNMENT. A target of 0 means that the page is only summed.
SOURCE, TARGET, SIZE, SALT, SUM = range(5)
COLUMNS = 5
ALIGNMENT = 16

# Word i of a page adds mix(word ^ (salt + i * STEP)) to the page's sum, modulo 2**64.
# The constants and `mix` are those of SplitMix64.
STEP = 0x9E3779B97F4A7C15
MULTIPLIER_1 = 0xBF58476D1CE4E5B9
MULTIPLIER_2 = 0x94D049BB133111EB


class CopyStream(Protocol):
    """Runs the copies of one thread, apart from the model's work."""

    def start(self, table: Words, model_is_idle: bool = False) -> Callable[[], Words]:
        """Start a copy, and return a function that waits for it and gives each page's sum.

        At most two copies may be awaiting that call, and they may overlap. A load may say
        that the model is idle, and then takes whatever parts of the device are fastest.
        """

    def drain(self) -> None: ...


class Device(Protocol):
    def mark(self) -> object:
        """A marker for the end of the work that the model's thread has queued so far."""

    def has_reached(self, marker: object) -> bool: ...

    def seconds_between(self, first: object, second: object) -> float | None:
        """None until the model has reached both markers."""

    def stream(self, max_pages: int) -> CopyStream: ...

    def zeros(self, size: int) -> "torch.Tensor":
        """A tensor of so many zero bytes, which copies can reach."""

    def pin(self, address: int, size: int) -> bool:
        """Let copies reach this host memory; False if that was refused."""

    def unpin(self, address: int) -> None: ...


def open_device(device: "torch.device") -> Device:
    if device.type == "cuda":
        from vllm_kvpool.device.cuda import CudaDevice

        return CudaDevice(device)
    from vllm_kvpool.device.cpu import CpuDevice

    return CpuDevice()
