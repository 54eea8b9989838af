"""All that differs between vLLM 0.32 and 0.36, and all use of vLLM's private parts."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

# 0.36 describes a group by its manager and 0.32 by its spec. The scheduler changed with it.
_HAS_GROUP_MANAGERS = hasattr(KVCacheConfig, "stage_groups")


def layer_specs(group: Any) -> list[Any]:
    if _HAS_GROUP_MANAGERS:
        return list(group.kv_cache_specs.values())
    uniform = getattr(group.kv_cache_spec, "kv_cache_specs", None)
    return list(uniform.values()) if uniform else [group.kv_cache_spec]


def block_size(group: Any) -> int:
    return int(layer_specs(group)[0].block_size)


def cache_kinds(group: Any) -> set[str]:
    """Such as FullAttention, SlidingWindow, Mamba or MLAAttention."""
    kinds = {type(spec).__name__.removesuffix("Spec") for spec in layer_specs(group)}
    if _HAS_GROUP_MANAGERS:
        return kinds - {"Attention"} | {group.manager_cls.__name__.removesuffix("Manager")}
    return kinds


def may_read_pool(request: Any) -> bool:
    """False for a request that needs every token computed, such as one with prompt logprobs."""
    if hasattr(Request, "skip_reading_external_kv"):
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache


def hash_of_prefix(request: Request, end: int, block_size: int) -> bytes:
    """As vLLM would hash the block that holds the tokens before `end`, if it ended there."""
    blocks, start = end // block_size, end - end % block_size
    parent = request.block_hashes[blocks - 1] if blocks else None
    extra_keys, _ = kv_cache_utils.generate_block_hash_extra_keys(request, start, end, 0)
    tokens = [int(token) for token in request.all_token_ids[start:end]]
    return bytes(kv_cache_utils.hash_block_tokens(sha256_cbor, parent, tokens, extra_keys))


def digest_of_names(namespace: str) -> str:
    """Equal in two engines if the same tokens get the same keys. The seed is vLLM's."""
    return sha256_cbor((namespace, bytes(kv_cache_utils.NONE_HASH))).hex()[:16]


def recovers_from_sync_load_failure(config: VllmConfig) -> bool:
    """0.32 only rewinds a counter, which a step in flight and its new model runner ignore."""
    if _HAS_GROUP_MANAGERS:
        return True
    return not (config.scheduler_config.async_scheduling or config.use_v2_model_runner)


def configured_at_ns(config: VllmConfig) -> int:
    """A moment before the weights were read."""
    return int(config.instance_id.split("_")[0])  # Ray adds the data-parallel rank.


def checkpoint_files(config: VllmConfig) -> list[Path]:
    """The files that vLLM's default loader reads, chosen by that loader."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    model = config.model_config
    loader = DefaultModelLoader(config.load_config)
    files = loader._prepare_weights(model.model, None, model.revision, True, None)[1]
    return sorted(map(Path, files))


def outer_transfer_config(own: KVTransferConfig) -> KVTransferConfig | None:
    """In a worker, the settings of the MultiConnector that we are part of, if any."""
    outer = get_kv_transfer_group()._kv_transfer_config if has_kv_transfer_group() else own
    return None if outer is own else outer


def intercept_prefix_cache_reset(
    manager: Any, handler: Callable[[Callable[[], bool]], bool]
) -> None:
    """vLLM calls a connector only after it has tried the reset, and not for every one."""
    manager.reset_prefix_cache = functools.partial(handler, manager.reset_prefix_cache)
