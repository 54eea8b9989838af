"""The copy on the host, compiled by Numba (which vLLM brings) so that it frees the GIL."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from vllm_kvpool import device
from vllm_kvpool.device import Copy, Stage, Words


@intrinsic
def _as_pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(numba.uint64)(address), generate


@numba.njit(nogil=True)
def _copy_page(source_address: int, target_address: int, words: int, salt: np.uint64) -> np.uint64:
    source, target = _as_pointer(source_address), _as_pointer(target_address)
    total = np.uint64(0)
    for index in range(words):
        word = source[index]
        if target_address:
            target[index] = word
        word ^= salt + np.uint64(index) * np.uint64(device.STEP)
        word = (word ^ (word >> np.uint64(30))) * np.uint64(device.MULTIPLIER_1)
        word = (word ^ (word >> np.uint64(27))) * np.uint64(device.MULTIPLIER_2)
        total += word ^ (word >> np.uint64(31))
    return total


@numba.njit("void(uint64[:, ::1], uint64[::1], uint64[::1])", nogil=True)
def _copy_runs(runs: Words, all_pages: Words, sums: Words) -> None:
    for number, run in enumerate(runs):
        pages = all_pages[run[device.FIRST_PAGE] : run[device.FIRST_PAGE] + run[device.PAGE_COUNT]]
        is_save, words = run[device.MODE] == device.SAVE, int(run[device.PAGE_BYTES]) // 8
        for index, page in enumerate(pages):
            host = run[device.HOST] + np.uint64(index * words * 8)
            salt = run[device.SALT] + np.uint64(index * words) * np.uint64(device.STEP)
            if not is_save:
                sums[number] += _copy_page(host, page, words, salt)
            elif page:
                sums[number] += _copy_page(page, host, words, salt)
        if not is_save and sums[number] != run[device.SUM]:
            for page in pages:
                for index in range(words if page else 0):
                    _as_pointer(page)[index] = 0


class CpuStream:
    def start(
        self, copy: Copy, model_is_idle: bool = False, stages: Sequence[Stage] = ()
    ) -> Callable[[], Words]:
        sums = np.zeros(len(copy.runs), np.uint64)
        for runs, on_queued in stages or [Stage(slice(None), lambda _: None)]:
            _copy_runs(copy.runs[runs], copy.pages, sums[runs])
            on_queued(time.perf_counter())
        return lambda: sums

    def drain(self) -> None:
        pass


class CpuDevice:
    """Work on the CPU has ended when it returns, so a marker is only a time."""

    def mark(self) -> float:
        return time.perf_counter()

    def has_reached(self, marker: object) -> bool:
        return True

    def seconds_between(self, first: Any, second: Any) -> float | None:
        return float(second - first)

    def hold_model_until(self, marker: object) -> None:
        pass

    def stream(self, usual_words: int) -> CpuStream:
        return CpuStream()

    def pin(self, address: int, size: int) -> bool:
        return True

    def unpin(self, address: int) -> None:
        pass
