"""The share of each KV group that this worker holds, cut into the pieces that are stored."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig

from vllm_kvpool.compat import Place
from vllm_kvpool.compat.cache_groups import CacheGroup, Reach, is_plain
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.errors import SetupError
from vllm_kvpool.jobs import Storage
from vllm_kvpool.keys.token_database import check_chunk_size, default_chunk_size
from vllm_kvpool.worker import chunk_format
from vllm_kvpool.worker.chunk_format import ChunkFormat
from vllm_kvpool.worker.layout import PageLayout
from vllm_kvpool.worker.shard import Shard
from vllm_kvpool.worker.token_slots import token_slots


@dataclass(frozen=True)
class _Piece:
    group: int
    index: int
    count: int
    views: dict[str, torch.Tensor]
    heads: dict[str, slice]
    layout: PageLayout


@dataclass(frozen=True)
class Holdings:
    shards: list[Shard]
    storage: Storage
    facts: dict[str, Any]
    """All about them that decides the stored bytes, and is equal on all ranks of a stage."""


def find_holdings(
    config: VllmConfig,
    groups: list[CacheGroup],
    num_blocks: int,
    kv_caches: Mapping[str, torch.Tensor],
    place: Place,
    settings: ConnectorSettings,
) -> Holdings:
    parallel = config.parallel_config
    ranks, store_size = parallel.tensor_parallel_size, settings.store_tp_size
    pieces = [
        piece
        for index, group in enumerate(groups)
        if group.specs
        for piece in _cut(index, group, num_blocks, kv_caches, place, ranks, store_size)
    ]
    if not pieces:
        raise SetupError("KVPoolConnector does not support a pipeline stage with no KV cache")
    chunk_sizes = _chunk_sizes(config, groups, pieces, settings)
    modules = config.compilation_config.static_forward_context
    may_end_in_a_block = is_plain(groups) and _has_a_slot_for_each_token(groups[0])
    # The tokens of one shard stand for the engine's.
    counted = next((i for i, group in enumerate(groups) if group.reach is Reach.PREFIX), 0)
    shards = []
    for piece in pieces:
        group = groups[piece.group]
        slots = None
        if may_end_in_a_block:
            slots = token_slots(piece.views, piece.heads, modules, num_blocks)
            may_end_in_a_block = slots is not None
        shards.append(
            Shard(
                piece.group,
                f"{piece.group}.{place.stage}.{piece.index}",
                ChunkFormat(piece.layout, chunk_sizes[piece.group], slots or ()),
                counts_tokens=(piece.group, place.stage, piece.index) == (counted, 0, 0),
                copies=group.same_head_ranks // group.context_ranks,
                copy=place.tensor_rank % group.same_head_ranks // group.context_ranks,
            )
        )
    names = [tuple(s.name for s in shards if s.group == index) for index in range(len(groups))]
    facts = {
        "format": [chunk_format.VERSION, chunk_format.RAW],
        "device": next(iter(kv_caches.values())).device.type,
        "stage": place.stage,
        "tensor_ranks": store_size or ranks,
        "groups": {piece.group: _describe(config, groups[piece.group], piece) for piece in pieces},
    }
    return Holdings(shards, Storage(chunk_sizes, tuple(names), may_end_in_a_block), facts)


def _cut(
    index: int,
    group: CacheGroup,
    num_blocks: int,
    kv_caches: Mapping[str, torch.Tensor],
    place: Place,
    ranks: int,
    store_size: int | None,
) -> list[_Piece]:
    # Layers that share KV are the same view under another name.
    names = {kv_caches[name].data_ptr(): name for name in reversed(group.specs)}.values()
    views = {name: kv_caches[name] for name in group.specs if name in names}
    head_sets = ranks // group.same_head_ranks
    cuts = _cuts(group, views, head_sets, store_size) if store_size else 1
    pieces = []
    for cut in range(cuts):
        widths = {name: view.shape[1] // cuts for name, view in views.items()}
        heads = {name: slice(cut * width, (cut + 1) * width) for name, width in widths.items()}
        layers = {name: view[:, heads[name]] for name, view in views.items()}
        head_set = place.tensor_rank // group.same_head_ranks * cuts + cut
        pieces.append(
            _Piece(
                index,
                head_set * group.context_ranks + place.tensor_rank % group.context_ranks,
                head_sets * cuts * group.context_ranks,
                views,
                heads,
                PageLayout.from_tensors(layers, num_blocks, group.block_size),
            )
        )
    return pieces


def _cuts(
    group: CacheGroup, views: Mapping[str, torch.Tensor], head_sets: int, store_size: int
) -> int:
    """Into how many shards a rank's heads go. Fewer than asked for, if there are too few heads."""
    wanted, uneven = divmod(store_size, head_sets)
    if uneven:
        raise SetupError(
            f"option store_tp_size={store_size} must be a multiple of {head_sets}, the number of "
            "ranks with KV heads of their own"
        )
    heads = [getattr(group.specs[name], "num_kv_heads", None) for name in views]
    if wanted > 1 and heads != [view.shape[1] for view in views.values()]:
        raise SetupError(
            f"option store_tp_size={store_size} cannot divide this model's {group.kind} cache, "
            "which is not laid out by head; leave it out, and give all engines one TP size"
        )
    return math.gcd(wanted, *(view.shape[1] for view in views.values()))


def _chunk_sizes(
    config: VllmConfig,
    groups: list[CacheGroup],
    pieces: Sequence[_Piece],
    settings: ConnectorSettings,
) -> tuple[int, ...]:
    block_size = math.lcm(*(group.block_size for group in groups))
    if not is_plain(groups):
        return tuple(block_size if g.reach is Reach.PREFIX else g.block_size for g in groups)
    # Pipeline stages must agree, although their blocks differ in size.
    is_staged = config.parallel_config.pipeline_parallel_size > 1
    block_bytes = 1 if is_staged else pieces[0].layout.block_bytes
    chunk_size = settings.chunk_size or default_chunk_size(block_size, block_bytes)
    check_chunk_size(chunk_size, block_size)
    return (chunk_size,)


def _has_a_slot_for_each_token(group: CacheGroup) -> bool:
    return group.context_ranks == 1 and all(
        spec.tokens_per_state == 1 and spec.kv_quant_mode.name in ("NONE", "FP8_PER_TENSOR")
        for spec in group.specs.values()
    )


def _describe(config: VllmConfig, group: CacheGroup, piece: _Piece) -> dict[str, Any]:
    interleave = config.parallel_config.cp_kv_cache_interleave_size
    specs = [group.specs[name] for name in piece.views]
    return {
        "kind": group.kind,
        "shards": piece.count,
        "context": [group.context_ranks, interleave] if group.context_ranks > 1 else None,
        "block_size": group.block_size,
        "pages": list(zip(piece.views, piece.layout.byte_orders, strict=True)),
        "contents": [
            [getattr(spec, name, None) for name in ("kv_quant_mode", "shapes", "dtypes")]
            for spec in specs
        ],
    }
