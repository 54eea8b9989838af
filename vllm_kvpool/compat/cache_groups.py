"""One description of vLLM's KV cache groups, which 0.32 tells by spec and 0.36 by manager."""

import enum
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_kvpool.compat import HAS_GROUP_MANAGERS, models


class Reach(enum.Enum):
    """What a group must hold for a request to resume at a token."""

    PREFIX = enum.auto()
    WINDOW = enum.auto()
    STATE = enum.auto()


# By exact name: a subclass may keep or rebuild its blocks in a way of its own.
_REACHES = {
    **dict.fromkeys(("FullAttention", "MLAAttention"), Reach.PREFIX),
    **dict.fromkeys(("SlidingWindow", "SlidingWindowMLA", "ChunkedLocalAttention"), Reach.WINDOW),
    "Mamba": Reach.STATE,
}
_HEAD_COUNT = re.compile("key_value_heads|kv_heads|head_kv|(attention|query)_groups")


@dataclass(frozen=True)
class CacheGroup:
    kind: str
    reach: Reach | None
    """None for a kind that vLLM does not reuse block by block, or that we do not know."""
    block_size: int
    """The tokens that one block id stands for, on all ranks together."""
    context_ranks: int
    """How many consecutive ranks divide those tokens."""
    same_head_ranks: int
    """How many consecutive ranks have the same heads."""
    specs: dict[str, Any]
    """By layer name, for this pipeline stage."""


def cache_groups(config: VllmConfig, cache: KVCacheConfig) -> list[CacheGroup]:
    parallel, groups = config.parallel_config, []
    for index, group in enumerate(cache.kv_cache_groups):
        kind, shape, specs = _read(group)
        is_reusable = index in cache.prefix_cacheable_group_ids and not group.host_resident
        context_ranks = parallel.decode_context_parallel_size if shape.dcp_sharded else 1
        same_head_ranks = math.gcd(
            parallel.tensor_parallel_size,
            *(_same_head_ranks(spec, config) for spec in specs.values()),
        )
        groups.append(
            CacheGroup(
                kind if is_reusable else f"unshared {kind}",
                _REACHES.get(kind) if is_reusable else None,
                shape.block_size * context_ranks,
                context_ranks,
                context_ranks if same_head_ranks % context_ranks else same_head_ranks,
                specs,
            )
        )
    return groups


def _read(group: Any) -> tuple[str, Any, dict[str, Any]]:
    if HAS_GROUP_MANAGERS:
        return group.manager_cls.__name__.removesuffix("Manager"), group, group.kv_cache_specs
    spec = group.kv_cache_spec
    by_layer = getattr(spec, "kv_cache_specs", {"": spec})
    kinds = sorted({type(each).__name__.removesuffix("Spec") for each in by_layer.values()})
    is_one_kind = len({_REACHES.get(kind) for kind in kinds}) == 1
    specs = {name: by_layer.get(name, spec) for name in group.layer_names}
    return kinds[0] if is_one_kind else " + ".join(kinds), spec, specs


def _same_head_ranks(spec: Any, config: VllmConfig) -> int:
    """Too small a number wastes room, but too large a one would load another head's KV."""
    ranks = config.parallel_config.tensor_parallel_size
    if shards := getattr(spec, "max_tp_shards", None):
        return max(1, int(ranks // shards))
    if ranks == 1 or getattr(spec, "num_kv_heads", None) != 1:
        return 1
    # A spec does not say how many heads its layer has in all, so allow for each that might apply.
    counts = {model.get_total_num_kv_heads() for model, _ in models(config)}
    for model, _ in models(config):
        counts.update(_head_counts(model.hf_text_config.to_dict()))
    return math.gcd(*(1 if ranks % count else ranks // count for count in counts))


def _head_counts(value: object, name: str = "") -> Iterator[int]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _head_counts(each, str(key))
    elif isinstance(value, list):
        for each in value:
            yield from _head_counts(each, name)
    elif isinstance(value, int) and value > 0 and _HEAD_COUNT.search(name):
        yield value


def is_plain(groups: list[CacheGroup]) -> bool:
    """One group of full attention. Only then is any prefix of a hit a hit too."""
    return [group.reach for group in groups] == [Reach.PREFIX]
