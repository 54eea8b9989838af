"""What the connector cannot serve rightly, refused at start-up with the reason."""

import os
from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_kvpool import compat
from vllm_kvpool.compat.cache_groups import CacheGroup, Reach, is_plain
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.errors import SetupError
from vllm_kvpool.keys.identity import takes_media
from vllm_kvpool.log import logger

_IDENTIFIABLE_LOAD_FORMATS = frozenset(
    {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "dummy"}
)


# Their scales are in the page or in the checkpoint.
_SELF_CONTAINED_QUANTISATIONS = ("NONE", "FP8_", "INT8_", "INT4_")


def refuse_unsupported(
    config: VllmConfig, groups: list[CacheGroup], settings: ConnectorSettings
) -> None:
    reasons = [*_engine_reasons(config, settings), *_model_reasons(config)]
    reasons += [reason for group in groups for reason in _cache_reasons(config, group)]
    if not groups:
        reasons.append("a model with no KV cache")
    if reasons:
        raise SetupError("KVPoolConnector does not support " + "; ".join(dict.fromkeys(reasons)))


def adapt(
    config: VllmConfig, groups: list[CacheGroup], settings: ConnectorSettings, says_so: bool
) -> ConnectorSettings:
    """Set aside the options that this engine cannot follow, and that change no answer."""
    changes: dict[str, Any] = {}
    recovers = is_plain(groups) and compat.recovers_from_sync_load_failure(config)
    if settings.use_layerwise == "auto" and settings.load_async:
        # With more workers, a synchronous load would put saves off, or hold up other engines.
        is_alone = config.parallel_config.world_size_across_dp == 1
        gains = recovers and is_alone and settings.read_in_place
        changes["use_layerwise"] = "auto" if gains else False
    elif recovers and settings.use_layerwise:
        changes["load_async"] = False
    elif not recovers and (settings.use_layerwise or not settings.load_async):
        changes |= {"load_async": True, "use_layerwise": False}
        if says_so:
            logger.warning("KV pool: loading asynchronously; here vLLM cannot redo a failed step.")
    if settings.chunk_size and not is_plain(groups):
        changes["chunk_size"] = None
        if says_so:
            logger.warning("KV pool: chunk_size is not used; this model's chunks are its blocks.")
    return settings.model_copy(update=changes)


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


def _engine_reasons(config: VllmConfig, settings: ConnectorSettings) -> Iterator[str]:
    if current_platform.device_type not in ("cpu", "cuda") or current_platform.is_rocm():
        yield f"{current_platform.device_name} devices (only NVIDIA GPUs and CPUs)"
    parallel = config.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        yield "prefill context parallelism (its shards are not known)"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        yield "the external launcher (each rank's scheduler would get its own answers)"
    if not compat.is_on_one_host(config) and settings.master_server_address is None:
        yield "an engine on several hosts with a pool on each (set master_server_address)"
    algorithm = config.cache_config.prefix_caching_hash_algo
    if not algorithm.startswith("sha256") and "PYTHONHASHSEED" not in os.environ:
        yield f"{algorithm} block hashes without PYTHONHASHSEED (they differ in every process)"


def _model_reasons(config: VllmConfig) -> Iterator[str]:
    model = config.model_config
    if model.is_diffusion or compat.looks_ahead(config):
        yield "diffusion and non-causal models (a prefix's KV depends on what follows it)"
    if model.runner_type == "pooling" and not model.is_prefix_caching_supported:
        yield "this kind of pooling (it needs every token computed)"
    has_no_caches = not config.cache_config.enable_prefix_caching and takes_media(model)
    if has_no_caches and model.get_multimodal_config().mm_processor_cache_gb == 0:
        yield (
            "multimodal input with both the prefix cache and the processor cache off (vLLM then "
            "names an image by its request's number, not by its content)"
        )
    for _, load in compat.models(config):
        if str(load.load_format) not in _IDENTIFIABLE_LOAD_FORMATS:
            yield f"load_format={load.load_format} (the weights' identity cannot be known)"


def _cache_reasons(config: VllmConfig, group: CacheGroup) -> Iterator[str]:
    if group.reach is None:
        yield f"this model's {group.kind} cache (it cannot be restored block by block)"
    specs = group.specs.values()
    offers_states = config.cache_config.enable_prefix_caching and all(
        getattr(spec, "mamba_cache_mode", "align") == "align" for spec in specs
    )
    if group.reach is Reach.STATE and not offers_states:
        yield "recurrent layers without --enable-prefix-caching in align mode (no state is kept)"
    for spec in specs:
        mode = getattr(spec, "kv_quant_mode", None)
        if mode and not mode.name.startswith(_SELF_CONTAINED_QUANTISATIONS):
            yield f"a KV cache quantised as {mode.name} (keys may not cover its scales)"
        if type(spec).__name__ == "HiddenStateCacheSpec":
            yield "the extraction of hidden states (it needs every token computed)"
