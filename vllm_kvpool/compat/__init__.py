"""All that differs between vLLM 0.32 and 0.36, and all use of vLLM's private parts."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from vllm import distributed
from vllm.config import CUDAGraphMode, KVTransferConfig, LoadConfig, ModelConfig, VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.sampling_params import SamplingType
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

# 0.36 describes a group by its manager and 0.32 by its spec. The scheduler changed with it.
HAS_GROUP_MANAGERS = hasattr(KVCacheConfig, "stage_groups")


class Place(NamedTuple):
    """Where a worker stands in its engine."""

    stage: int
    tensor_rank: int


def own_place() -> Place:
    return Place(distributed.get_pp_group().rank_in_group, distributed.get_tp_group().rank_in_group)


def is_on_one_host(config: VllmConfig) -> bool:
    """Whether the scheduler and all its workers have the same pool server."""
    return bool(config.parallel_config.nnodes_within_dp == 1)


class Lookahead(NamedTuple):
    """A drafter's KV for a token depends on the tokens after it, so a key must cover those."""

    tokens: int
    hashes: int
    """0.32's hashes leave them out, so there a block goes by the hash of the next one."""


def lookahead(config: Any, hash_size: int) -> Lookahead:
    if HAS_GROUP_MANAGERS:
        return Lookahead(config.num_hash_lookahead_tokens, 0)
    drafter = config.speculative_config
    return (
        Lookahead(hash_size, 1) if drafter and drafter.use_eagle_block_drop() else Lookahead(0, 0)
    )


def fewest_computed_tokens(manager: Any) -> int:
    """The last token gives the logits, and 0.36's batch-invariant scans need one more."""
    groups = manager.coordinator.single_type_managers if HAS_GROUP_MANAGERS else ()
    alignments = [getattr(g.manager_config.params, "prefill_chunk_alignment", 1) for g in groups]
    return 2 if max(alignments, default=1) > 1 else 1


def may_read_pool(request: Any) -> bool:
    """False for a request that needs every token computed, such as one with prompt logprobs."""
    if hasattr(Request, "skip_reading_external_kv"):
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache


def hash_of_prefix(request: Request, hashes: list[Any], end: int, block_size: int) -> bytes:
    """As vLLM would hash the block that holds the tokens before `end`, if it ended there."""
    blocks, start = end // block_size, end - end % block_size
    parent = hashes[blocks - 1] if blocks else None
    extra_keys, _ = kv_cache_utils.generate_block_hash_extra_keys(request, start, end, 0)
    tokens = [int(token) for token in request.all_token_ids[start:end]]
    return bytes(kv_cache_utils.hash_block_tokens(sha256_cbor, parent, tokens, extra_keys))


def digest_of_names(namespace: str) -> str:
    """Equal in two engines if the same tokens get the same keys. The seed is vLLM's."""
    return sha256_cbor((namespace, bytes(kv_cache_utils.NONE_HASH))).hex()[:16]


def recovers_from_sync_load_failure(config: VllmConfig) -> bool:
    """0.32 only rewinds a counter, which drafts, steps in flight and its new runner ignore."""
    if config.model_config.enable_prompt_embeds:
        return False  # The worker has chosen to free them before we can ask for recomputes.
    if HAS_GROUP_MANAGERS:
        return True
    has_steps_in_flight = config.max_concurrent_batches > 1
    return not (has_steps_in_flight or config.use_v2_model_runner or config.speculative_config)


def can_sample_again(request: Request) -> bool:
    """0.32 drops a failed step's token, but does not rewind the generator that drew it."""
    sampling = request.sampling_params
    is_seeded = sampling is not None and sampling.sampling_type == SamplingType.RANDOM_SEED
    return HAS_GROUP_MANAGERS or not is_seeded


def runs_layer_hooks(forward_context: Any) -> bool:
    """A full CUDA graph replays no Python. The new runner gives an empty context for one."""
    if forward_context is None or forward_context.attn_metadata is None:
        return False
    return bool(forward_context.cudagraph_runtime_mode != CUDAGraphMode.FULL)


def configured_at_ns(config: VllmConfig) -> int:
    """A moment before the weights were read."""
    return int(config.instance_id.split("_")[0])  # Ray adds the data-parallel rank.


def models(config: VllmConfig) -> list[tuple[ModelConfig, LoadConfig]]:
    """The model, and its drafter if that has weights."""
    found, drafter = [(config.model_config, config.load_config)], config.speculative_config
    if drafter and drafter.draft_model_config not in (None, drafter.target_model_config):
        found.append((drafter.draft_model_config, drafter.draft_load_config or config.load_config))
    return found


def looks_ahead(config: VllmConfig) -> bool:
    """Whether a prompt's tokens attend to later ones. Only a worker sees the layers."""
    from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import (
        PrefillPrefixLMAttention,
    )

    layers = config.compilation_config.static_forward_context.values()
    is_causal = getattr(config.model_config.hf_text_config, "is_causal", True)
    return not is_causal or any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers)


def checkpoint_files(model: ModelConfig, load: LoadConfig) -> list[Path]:
    """The files that vLLM's default loader reads, chosen by that loader."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    loader = DefaultModelLoader(load)
    files = loader._prepare_weights(model.model, None, model.revision, True, None)[1]
    return sorted(map(Path, files))


def outer_transfer_config(own: KVTransferConfig) -> KVTransferConfig | None:
    """In a worker, the settings of the MultiConnector that we are part of, if any."""
    outer = get_kv_transfer_group()._kv_transfer_config if has_kv_transfer_group() else own
    return None if outer is own else outer


def describe_blocks(manager: Any, request: Request, group: int, size: int, blocks: range) -> Any:
    """The `BlockStored` event that vLLM would publish for these blocks of its own cache."""
    pool, starts = manager.block_pool, range(blocks.start * size, blocks.stop * size, size)
    own = request.block_hashes[size // pool.hash_block_size - 1 :: size // pool.hash_block_size]
    convert = kv_cache_utils.maybe_convert_block_hash
    hashes = [convert(own[block]) for block in blocks]
    parent = convert(own[blocks.start - 1]) if blocks.start else None
    extra_keys_of, newer = kv_cache_utils.generate_block_hash_extra_keys, []
    if HAS_GROUP_MANAGERS:
        ahead = [pool.get_lookahead_token_ids(request, start + size) for start in starts]
        extra_keys_of = pool.generate_event_extra_keys
        newer = [ahead if pool.num_hash_lookahead_tokens else None]
    extra_keys = [extra_keys_of(request, start, start + size, 0)[0] for start in starts]
    event = pool._build_block_stored_event(
        request, hashes, parent, starts.start, starts.stop, size, group, extra_keys, *newer
    )
    kind, window = manager.kv_cache_event_metadata[group]
    event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window = kind, window
    return event


def intercept_prefix_cache_reset(
    manager: Any, handler: Callable[[Callable[[], bool]], bool]
) -> None:
    """vLLM calls a connector only after it has tried the reset, and not for every one."""
    manager.reset_prefix_cache = functools.partial(handler, manager.reset_prefix_cache)
