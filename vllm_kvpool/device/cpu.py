"""The copy on the host, compiled by Numba (which vLLM brings) so that it frees the GIL."""

import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic

from vllm_kvpool.device import MULTIPLIER_1, MULTIPLIER_2, SALT, SIZE, SOURCE, STEP, TARGET, Words


@intrinsic
def _as_pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(numba.uint64)(address), generate


@numba.njit("uint64[::1](uint64[:, ::1])", nogil=True)
def _copy_pages(table: Words) -> Words:
    sums = np.zeros(len(table), np.uint64)
    for page in range(len(table)):
        source = _as_pointer(table[page, SOURCE])
        target = _as_pointer(table[page, TARGET])
        keep = table[page, TARGET] != 0
        salt, total = table[page, SALT], np.uint64(0)
        for index in range(np.int64(table[page, SIZE]) // 8):
            word = source[index]
            if keep:
                target[index] = word
            word ^= salt + np.uint64(index) * np.uint64(STEP)
            word = (word ^ (word >> np.uint64(30))) * np.uint64(MULTIPLIER_1)
            word = (word ^ (word >> np.uint64(27))) * np.uint64(MULTIPLIER_2)
            total += word ^ (word >> np.uint64(31))
        sums[page] = total
    return sums


class CpuStream:
    def start(self, table: Words, model_is_idle: bool = False) -> Callable[[], Words]:
        sums = _copy_pages(table)
        return lambda: sums

    def drain(self) -> None:
        pass


class CpuDevice:
    """The CPU's forward pass has ended when it returns, so a marker is only a time."""

    def mark(self) -> float:
        return time.perf_counter()

    def has_reached(self, marker: object) -> bool:
        return True

    def seconds_between(self, first: Any, second: Any) -> float | None:
        return float(second - first)

    def stream(self, max_pages: int) -> CpuStream:
        return CpuStream()

    def zeros(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, device="cpu")

    def pin(self, address: int, size: int) -> bool:
        return True

    def unpin(self, address: int) -> None:
        pass
