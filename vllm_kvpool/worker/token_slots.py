"""Which token of a block each of its bytes belongs to, so that a partial block can be blanked."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

type Slots = NDArray[np.int32]

# Their tokens lie along the third dimension of the view, as its shape suggests.
_PLAIN_BACKENDS = frozenset({"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"})


def token_slots(
    views: Mapping[str, torch.Tensor],
    heads: Mapping[str, slice],
    modules: Mapping[str, Any],
    num_blocks: int,
) -> list[Slots] | None:
    """For each layer, the slot of each stored byte of `heads`; None for an unknown backend."""
    by_kind: dict[object, Slots] = {}
    layers = []
    for name, view in views.items():
        module = modules.get(name)
        backend = module.get_attn_backend().get_name() if module else None
        if module and backend not in {*_PLAIN_BACKENDS, "CPU_ATTN"}:
            return None
        block = view[: view.shape[0] // num_blocks]
        kind = (backend, getattr(module, "isa", None), block.shape, block.stride(), block.dtype)
        if kind not in by_kind:
            slots = _as_written(module, block) if backend == "CPU_ATTN" else _as_shaped(block)
            by_stride = sorted(range(1, block.dim()), key=block.stride, reverse=True)
            in_order = slots[:, heads[name]].permute(0, *by_stride).flatten().numpy()
            by_kind[kind] = in_order.astype(np.int32).repeat(block.element_size())
        layers.append(by_kind[kind])
    return layers


def _as_shaped(block: torch.Tensor) -> torch.Tensor:
    pieces, _, tokens, _ = block.shape
    return (
        torch.arange(pieces * tokens, device="cpu").view(pieces, 1, tokens, 1).expand(block.shape)
    )


def _as_written(module: Any, block: torch.Tensor) -> torch.Tensor:
    """The CPU backend packs a page to suit the instruction set, so watch it write each token."""
    pieces, heads, tokens, width = block.shape
    scratch = torch.zeros(block.shape, dtype=block.dtype)
    ones = torch.ones((1, heads, width // 2), dtype=block.dtype)
    slots = torch.zeros(block.shape, dtype=torch.int32)
    for slot in range(pieces * tokens):
        module.impl.do_kv_cache_update(module, ones, ones, scratch, torch.tensor([slot]))
        slots += scratch == 0
    return slots
