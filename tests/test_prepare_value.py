import ctypes

import pytest
import torch

from vllm_kvpool.errors import SetupError
from vllm_kvpool.worker import PageLayout, prepare_value

BLOCKS, BLOCK = 6, 8
TABLE = [4, 1, 5, 2]


def make_views(order, splits=1, padding=0):
    """Per-layer [B, H, N, C] views of one allocation, whose dimensions lie in `order`."""
    sizes = {"L": 3, "B": BLOCKS * splits, "H": 2, "N": BLOCK // splits, "C": 4}
    strides, extent = {}, 1
    for name in reversed(order):
        strides[name] = extent = extent + (padding if name == order[1] else 0)
        extent *= sizes[name]
    whole = torch.arange(extent, dtype=torch.int32).as_strided(
        [sizes[name] for name in "LBHNC"], [strides[name] for name in "LBHNC"]
    )
    return {f"layer{index}": view for index, view in enumerate(whole)}


@pytest.mark.parametrize("padding", [0, 8])
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("order", ["LBNHC", "LBHNC", "BLNHC", "BLHNC"])
def test_pages_hold_exactly_their_blocks_values(order, splits, padding):
    views = make_views(order, splits, padding)
    layout = PageLayout.from_tensors(views, BLOCKS, BLOCK)
    addresses, sizes = prepare_value(layout, BLOCK, 3 * BLOCK, TABLE)
    for block, row, row_sizes in zip([1, 5], addresses.tolist(), sizes.tolist(), strict=True):
        # Values are their own positions, so sorting gives memory order.
        layers = [view[block * splits : (block + 1) * splits] for view in views.values()]
        expected = b"".join(layer.flatten().sort().values.numpy().tobytes() for layer in layers)
        assert b"".join(map(ctypes.string_at, row, row_sizes)) == expected
    is_merged = order.startswith("L") and not padding
    assert addresses.shape == (2, 3 if is_merged else 3 * splits)


@pytest.mark.parametrize(
    ("start", "end", "blocks"), [(0, 0, 0), (3, 3, 0), (0, 1, 1), (7, 9, 2), (8, 16, 1), (0, 32, 4)]
)
def test_a_range_takes_the_whole_blocks_it_touches(start, end, blocks):
    layout = PageLayout.from_tensors(make_views("LBNHC"), BLOCKS, BLOCK)
    assert len(prepare_value(layout, start, end, TABLE).addresses) == blocks


@pytest.mark.parametrize(
    ("start", "end", "table"),
    [(0, 33, TABLE), (-8, 8, TABLE), (9, 8, TABLE), (0, 8, [6]), (0, 8, [-1])],
)
def test_nothing_outside_the_cache_is_addressed(start, end, table):
    layout = PageLayout.from_tensors(make_views("LBNHC"), BLOCKS, BLOCK)
    with pytest.raises(ValueError, match="outside"):
        prepare_value(layout, start, end, table)


@pytest.mark.parametrize("order", ["LHBNC", "BHLNC"])
def test_scattered_pages_are_refused(order):
    with pytest.raises(SetupError, match="not contiguous"):
        PageLayout.from_tensors(make_views(order), BLOCKS, BLOCK)
