"""An engine's identity: all that decides its KV bytes and that vLLM's block hashes leave out."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import vllm
from vllm.config import VllmConfig

from vllm_kvpool import compat
from vllm_kvpool.keys.weights import changed_since, digest_files
from vllm_kvpool.log import logger

# These say where a checkpoint lies and what wrote it, not what it computes.
_INCIDENTAL_FIELDS = frozenset({"_name_or_path", "_commit_hash", "transformers_version"})
# Other kinds of RoPE, such as LongRoPE, choose their frequencies by max_model_len.
_LENGTH_FREE_ROPE = frozenset({"default", "linear", "llama3", "yarn"})


def engine_identity(config: VllmConfig, storage: Mapping[str, Any], digests: Path) -> str | None:
    """A digest of the model and of `storage`, or None if the weights cannot be known."""
    weights = _describe_weights(config, digests)
    if weights is None:
        return None
    facts = {"weights": weights, **_describe_computation(config), **storage}
    text = json.dumps(facts, sort_keys=True, default=_as_json)
    logger.debug("KV pool: the identity is made of %s", text)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _as_json(value: object) -> object:
    return sorted(value, key=str) if isinstance(value, set | frozenset) else str(value)


def _describe_weights(config: VllmConfig, digests: Path) -> object:
    model = config.model_config
    if config.load_config.load_format == "dummy":
        return {"dummy_seed": model.seed}
    files = compat.checkpoint_files(config)
    folder = files[0].parent
    files += sorted(folder.glob("*quant*.json"))
    if model.trust_remote_code:
        files += sorted(folder.glob("*.py"))
    described = digest_files(files, digests)
    # A hub model may be downloaded during start-up, into a folder that no later revision reuses.
    if os.path.isdir(model.model) and (
        changed := changed_since(files, compat.configured_at_ns(config))
    ):
        logger.warning(
            "KV pool: %s changed while the engine started, so the loaded weights are unknown "
            "and nothing is shared. Restart the engine to use the pool.",
            changed,
        )
        return None
    return described


def _describe_computation(config: VllmConfig) -> dict[str, Any]:
    model = config.model_config
    layers = config.compilation_config.static_forward_context.values()
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    ropes = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    length_matters = any(r.get("rope_type", "default") not in _LENGTH_FREE_ROPE for r in ropes)
    return {
        "vllm": vllm.__version__,
        "model": _without_incidentals(model.hf_config.to_dict()),
        "implementation": [model.model_impl, model.code_revision, model.trust_remote_code],
        "class_overrides": getattr(model, "model_class_overrides", None),
        "dtype": model.dtype,
        "quantization": [model.quantization, model.quantization_config],
        "disable_sliding_window": model.disable_sliding_window,
        "max_model_len": model.max_model_len if length_matters else None,
        "cache_dtype": config.cache_config.cache_dtype,
        # Backends, and the CPU's instruction sets, pack the same shape in different ways.
        "attention": {
            f"{layer.attn_backend.get_name()}/{getattr(layer, 'isa', None)}"
            for layer in layers
            if hasattr(layer, "attn_backend")
        },
    }


def _without_incidentals(fields: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        str(name): _without_incidentals(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in _INCIDENTAL_FIELDS
    }
