"""What the connector cannot serve rightly, refused at start-up with the reason."""

import os
from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_kvpool import compat
from vllm_kvpool.errors import SetupError
from vllm_kvpool.log import logger

_IDENTIFIABLE_LOAD_FORMATS = frozenset(
    {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "dummy"}
)


def refuse_unsupported(config: VllmConfig, cache: KVCacheConfig) -> None:
    if reasons := [*_engine_reasons(config), *_model_reasons(config), *_cache_reasons(cache)]:
        raise SetupError("KVPoolConnector does not support " + "; ".join(reasons))


def has_neighbours(config: VllmConfig) -> bool:
    """In a worker, whether we are part of a MultiConnector, which must then recompute."""
    assert config.kv_transfer_config is not None
    outer = compat.outer_transfer_config(config.kv_transfer_config)
    if outer is not None and outer.kv_load_failure_policy != "recompute":
        raise SetupError(
            f'KVPoolConnector needs "kv_load_failure_policy": "recompute" in the settings of '
            f"the {outer.kv_connector} around it, or an evicted chunk would fail a request"
        )
    return outer is not None


def warn_about_environment() -> None:
    if "PYTHONHASHSEED" in os.environ:
        logger.warning("KV pool: only engines with this PYTHONHASHSEED share these chunks.")
    if "MOONCAKE_CONFIG_PATH" in os.environ:
        logger.warning("KV pool: MOONCAKE_CONFIG_PATH is not read; use master_server_address.")


def _engine_reasons(config: VllmConfig) -> Iterator[str]:
    if current_platform.device_type not in ("cpu", "cuda") or current_platform.is_rocm():
        yield f"{current_platform.device_name} devices (only NVIDIA GPUs and CPUs)"
    for kind in ("tensor", "pipeline", "data", "decode_context", "prefill_context"):
        if (size := getattr(config.parallel_config, f"{kind}_parallel_size")) > 1:
            yield f"{kind}_parallel_size={size} (a chunk has one shard)"
    if config.speculative_config is not None:
        yield "speculative decoding (keys do not cover the draft model)"
    if config.lora_config is not None:
        yield "LoRA (keys do not cover an adapter's weights)"
    if config.cache_config.kv_sharing_fast_prefill:
        yield "kv_sharing_fast_prefill (it leaves prompt KV unwritten)"
    algorithm = config.cache_config.prefix_caching_hash_algo
    if not algorithm.startswith("sha256") and "PYTHONHASHSEED" not in os.environ:
        yield f"{algorithm} block hashes without PYTHONHASHSEED (they differ in every process)"


def _model_reasons(config: VllmConfig) -> Iterator[str]:
    model = config.model_config
    if model.runner_type != "generate" or model.is_diffusion:
        yield "pooling and diffusion models"
    if model.is_multimodal_model and model.supports_multimodal_inputs:
        yield "multimodal input (keys do not cover its processing; try --language-model-only)"
    if model.enable_prompt_embeds:
        yield "prompt embeddings (vLLM cannot recompute them after a failed load)"
    load_format = str(config.load_config.load_format)
    if load_format not in _IDENTIFIABLE_LOAD_FORMATS:
        yield f"load_format={load_format} (the weights' identity cannot be known)"


def _cache_reasons(cache: KVCacheConfig) -> Iterator[str]:
    groups = cache.kv_cache_groups
    kinds = {kind for group in groups for kind in compat.cache_kinds(group)}
    if len(groups) != 1 or kinds != {"FullAttention"}:
        described = " + ".join(sorted(kinds)) or "absent"
        yield f"this model's KV cache ({described} in {len(groups)} groups; only full attention)"
        return
    specs = compat.layer_specs(groups[0])
    if any(spec.kv_quant_mode or spec.dtype.itemsize < 2 for spec in specs):
        yield "a quantised KV cache (keys do not cover its scales)"
    if any(getattr(spec, "non_causal", False) for spec in specs):
        yield "non-causal attention (a prefix's KV depends on what follows it)"
