"""The Triton kernel that copies and sums runs. It reaches pinned host memory directly."""

import torch
import triton
import triton.language as tl

from vllm_kvpool import device

# One access for each thread. Given several, the compiler may wait for each before the next.
_WARPS = 32
TILE_BYTES = _WARPS * 32 * device.ALIGNMENT
# A launch is told its work by a row in the table: first run, end of runs, programs that take part.
LAUNCH_WORDS = 3

# A kernel sees only such globals.
_HOST = tl.constexpr(device.HOST)
_FIRST_PAGE = tl.constexpr(device.FIRST_PAGE)
_PAGE_COUNT = tl.constexpr(device.PAGE_COUNT)
_PAGE_BYTES = tl.constexpr(device.PAGE_BYTES)
_SALT = tl.constexpr(device.SALT)
_MODE = tl.constexpr(device.MODE)
_SUM = tl.constexpr(device.SUM)
_COLUMNS = tl.constexpr(device.COLUMNS)
_LOAD = tl.constexpr(device.LOAD)
_SAVE = tl.constexpr(device.SAVE)
_CHECK = tl.constexpr(device.CHECK)
_STEP = tl.constexpr(device.STEP)
_MULTIPLIER_1 = tl.constexpr(device.MULTIPLIER_1)
_MULTIPLIER_2 = tl.constexpr(device.MULTIPLIER_2)


@triton.jit
def _copy_runs(cursor: tl.tensor, tile_words: tl.constexpr) -> None:
    table = tl.load(cursor).to(tl.pointer_type(tl.uint64))
    launch = table + tl.load(cursor + 1)
    first_run, end_run = tl.load(launch).to(tl.int32), tl.load(launch + 1).to(tl.int32)
    programs = tl.load(launch + 2).to(tl.int32)
    end_run = tl.where(tl.program_id(0) < programs, end_run, 0)
    for run in range(first_run + tl.program_id(0), end_run, programs):
        row = table + run * _COLUMNS
        pages = table + tl.load(row + _FIRST_PAGE).to(tl.int32)
        count = tl.load(row + _PAGE_COUNT).to(tl.int32)
        size = tl.load(row + _PAGE_BYTES)
        words = (size // 16).to(tl.int32) * 2
        host, salt = tl.load(row + _HOST), tl.load(row + _SALT)
        mode, expected = tl.load(row + _MODE), tl.load(row + _SUM)
        moves, is_load = (mode == _LOAD) | (mode == _SAVE), (mode == _LOAD) | (mode == _CHECK)
        totals = tl.zeros([tile_words], tl.uint64)
        for page in range(count):
            address = tl.load(pages + page)
            source_address = tl.where(mode == _LOAD, host, address)
            target_address = tl.where(mode == _SAVE, host, address)
            # These promises of alignment are what makes the accesses 16 bytes wide.
            source = tl.multiple_of(source_address.to(tl.pointer_type(tl.uint64)), 16)
            target = tl.multiple_of(target_address.to(tl.pointer_type(tl.uint64)), 16)
            if source_address != 0:
                for first in range(0, words, tile_words):
                    index = first + tl.arange(0, tile_words)
                    inside = index < words
                    word = tl.load(source + index, inside)
                    tl.store(target + index, word, inside & (address != 0) & moves)
                    word ^= salt + index.to(tl.uint64) * _STEP
                    word = (word ^ (word >> 30)) * _MULTIPLIER_1
                    word = (word ^ (word >> 27)) * _MULTIPLIER_2
                    totals += tl.where(inside, word ^ (word >> 31), 0)
            host += size
            salt += size // 8 * _STEP
        total = tl.sum(totals)
        tl.debug_barrier()  # Every thread has read the row and written its part of the pages.
        tl.store(row + _SUM, total)
        if is_load & (total != expected):
            for page in range(count):
                bad_address = tl.load(pages + page)
                bad = bad_address.to(tl.pointer_type(tl.uint64))
                for first in range(0, words, tile_words):
                    at = first + tl.arange(0, tile_words)
                    tl.store(bad + at, 0, (at < words) & (bad_address != 0))


def launch(cursor: torch.Tensor, most_programs: int) -> None:
    """Carry out a launch's row and move on to the next, so that one CUDA graph serves for all.

    `cursor` holds the address of a flat table, and the place of that row in it. The table begins
    with the runs, whose FIRST_PAGE counts from its start.
    """
    _copy_runs[(most_programs,)](cursor, TILE_BYTES // 8, num_warps=_WARPS)
    cursor[1:].add_(LAUNCH_WORDS)


def compile_for(gpu: torch.device) -> None:
    no_runs = torch.tensor([0, 0, 1], dtype=torch.int64, device=gpu)
    with torch.cuda.device(gpu):
        launch(torch.tensor([no_runs.data_ptr(), 0], dtype=torch.int64, device=gpu), 1)
