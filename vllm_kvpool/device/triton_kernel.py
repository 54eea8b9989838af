"""The Triton kernel that copies and sums pages. It reaches pinned host memory directly."""

import torch
import triton
import triton.language as tl

from vllm_kvpool import device

_WARPS = 16
TILE_BYTES = 32 << 10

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


def launch(table: torch.Tensor, programs: int) -> None:
    _copy_pages[(programs,)](table, len(table), TILE_BYTES // 8, num_warps=_WARPS)
