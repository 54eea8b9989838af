"""Putting a load's runs in the order in which the forward pass needs them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from vllm_kvpool import device
from vllm_kvpool.device import Copy, Stage, StartCopy, Words
from vllm_kvpool.worker.layerwise import Gates

# Over PCIe 5 that takes 0.5 ms, several times as long as queuing a stage should.
_MIN_STAGE_BYTES = 24 << 20
_LARGEST_STAGE_SHARE = 1 / 6


def are_worthwhile(load_bytes: float) -> bool:
    """Those of a shorter load would cost more than they hide."""
    return load_bytes * _LARGEST_STAGE_SHARE >= _MIN_STAGE_BYTES


def copy_in_turn(
    copies: Sequence[Copy], layers: Sequence[Sequence[str]], gates: Gates, start: StartCopy
) -> list[Words]:
    """Run as one some copies whose runs go round those layers, and give each one's sums."""
    turn_of = {name: turn for turn, name in enumerate(gates.markers)}
    counts = [len(copy.runs) for copy in copies]
    by_layer = [np.array([turn_of.get(name, 0) for name in names], np.uint16) for names in layers]
    turns = np.hstack([np.tile(x, n // len(x)) for x, n in zip(by_layer, counts, strict=True)])
    runs = np.vstack([copy.runs for copy in copies])
    first_pages = np.cumsum([0, *(len(copy.pages) for copy in copies[:-1])], dtype=np.uint64)
    runs[:, device.FIRST_PAGE] += first_pages.repeat(counts)
    order = turns.argsort(kind="stable")
    whole = Copy(runs.take(order, axis=0), np.hstack([copy.pages for copy in copies]))
    ends = np.bincount(turns, minlength=len(turn_of)).cumsum().tolist()
    sums = np.empty(len(runs), np.uint64)
    sums[order] = start(whole, _stages(whole.runs, ends, gates))()
    return np.split(sums, np.cumsum(counts)[:-1])


def _stages(runs: Words, ends: list[int], gates: Gates) -> list[Stage]:
    """Each costs the model's thread the GIL, so only the first and the last few are small."""
    before = np.r_[0, (runs[:, device.PAGE_COUNT] * runs[:, device.PAGE_BYTES]).cumsum()]
    total = before[-1]
    stages, names, first = [], [], 0
    for (turn, name), end in zip(enumerate(gates.markers, 1), ends, strict=True):
        if end == 0:
            gates.open([name])
            continue
        names.append(name)
        enough = min(before[first], total * _LARGEST_STAGE_SHARE, total - before[end])
        if before[end] - before[first] >= max(enough, _MIN_STAGE_BYTES) or turn == len(ends):
            stages.append(Stage(slice(first, end), partial(gates.open, names)))
            names, first = [], end
    return stages
