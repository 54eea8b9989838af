"""An engine's identity: all that decides its KV bytes and that vLLM's block hashes leave out."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import vllm
from vllm.config import VllmConfig

from vllm_kvpool import compat
from vllm_kvpool.compat.weight_calls import Effect
from vllm_kvpool.keys.weights import changed_since, digest_files
from vllm_kvpool.log import logger

# These say where a checkpoint lies and what wrote it, not what it computes.
_INCIDENTAL_FIELDS = frozenset({"_name_or_path", "_commit_hash", "transformers_version"})
# Other kinds of RoPE, such as LongRoPE, choose their frequencies by max_model_len.
_LENGTH_FREE_ROPE = frozenset({"default", "linear", "llama3", "yarn"})


class EngineIdentity:
    """Weights are named by the checkpoint they began as and by what has happened to them since.

    What cannot be known is named by a random number, which no other engine has.
    """

    def __init__(self, config: VllmConfig, storage: Mapping[str, Any], digests: Path) -> None:
        self._config = config
        self._digests = digests
        self._facts = {**_describe_computation(config), **storage}
        self._checkpoint = _describe_weights(config, digests, compat.configured_at_ns(config))
        self._reloads: list[object] = []
        self._unknown = None if self._checkpoint else uuid.uuid4()
        self._reload_restores = config.load_config.load_format != "dummy"

    @property
    def is_private(self) -> bool:
        return self._unknown is not None

    def digest(self) -> str:
        facts = {"weights": [self._checkpoint, self._unknown, *self._reloads], **self._facts}
        text = json.dumps(facts, sort_keys=True, default=_as_json)
        logger.debug("KV pool: the identity is made of %s", text)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @contextmanager
    def changing(self, effect: Effect) -> Iterator[None]:
        """If the call raises, the weights stay unknown."""
        began_ns, was_private = time.time_ns(), self.is_private
        self._unknown = uuid.uuid4()
        if effect is Effect.ALTERS_WEIGHTS:
            self._reload_restores = False  # It may have changed what no checkpoint holds.
        yield
        if effect is Effect.RELOADS_CHECKPOINT and self._reload_restores:
            reloaded = _describe_weights(self._config, self._digests, began_ns)
            if reloaded and reloaded == self._checkpoint:
                self._unknown, self._reloads = None, []
            elif reloaded and not was_private:
                # The earlier ones stay in the name, since a checkpoint may be partial.
                self._unknown, self._reloads = None, [*self._reloads, reloaded]


def _as_json(value: object) -> object:
    return sorted(value, key=str) if isinstance(value, set | frozenset) else str(value)


def _describe_weights(config: VllmConfig, digests: Path, read_after_ns: int) -> object:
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
    if os.path.isdir(model.model) and (changed := changed_since(files, read_after_ns)):
        logger.warning(
            "KV pool: %s changed while it was read, so the loaded weights are unknown and "
            "nothing is shared with other engines. Restart the engine to share again.",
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
