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

import transformers
import vllm
from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig

from vllm_kvpool import compat
from vllm_kvpool.compat import models
from vllm_kvpool.compat.weight_calls import Effect
from vllm_kvpool.keys.weights import changed_since, digest_files
from vllm_kvpool.log import logger

# These say where a checkpoint lies and what wrote it, not what it computes.
_INCIDENTAL_FIELDS = frozenset({"_name_or_path", "_commit_hash", "transformers_version"})
# Other kinds of RoPE, such as LongRoPE, choose their frequencies by max_model_len.
_LENGTH_FREE_ROPE = frozenset(
    {
        "default",
        "linear",
        "llama3",
        "yarn",
        "proportional",
        "deepseek_yarn",
        "deepseek_llama_scaling",
    }
)
_SHOWN_CHARACTERS = 60
_PROCESSING_OPTIONS = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_device_do_normalize", "mm_encoder_attn_dtype"),
    *("mm_encoder_fp8_scale_path", "video_pruning_rate", "video_pruning_method"),
)


class EngineIdentity:
    """Weights are named by the checkpoint they began as and by what has happened to them since.

    What cannot be known is named by a random number, which no other engine has.
    """

    def __init__(self, config: VllmConfig, storage: Mapping[str, Any], digests: Path) -> None:
        self._config = config
        self._digests = digests
        self._facts = {**_describe_computation(config), **storage}
        self._checkpoint = self._describe_checkpoints(compat.configured_at_ns(config))
        self._reloads: list[object] = []
        self._unknown = None if self._checkpoint else uuid.uuid4()
        # A reload leaves a drafter as it is, which after a deep sleep is garbage.
        is_dummy = config.load_config.load_format == "dummy"
        self._reload_restores = not is_dummy and len(models(config)) == 1

    def _describe_checkpoints(self, read_after_ns: int) -> list[object] | None:
        described = [
            _describe_weights(*each, self._digests, read_after_ns) for each in models(self._config)
        ]
        return described if all(described) else None

    @property
    def is_private(self) -> bool:
        return self._unknown is not None

    def _all_facts(self) -> dict[str, Any]:
        return {"weights": [self._checkpoint, self._unknown, *self._reloads], **self._facts}

    def digest(self) -> str:
        text = _as_text(self._all_facts())
        logger.debug("KV pool: the identity is made of %s", text)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def describe(self) -> dict[str, str]:
        """The same facts by dotted name, each short enough to show."""
        facts = self._all_facts()
        facts.update(zip(("model", "drafter"), facts.pop("models"), strict=False))
        return dict(_flatten(facts))

    @contextmanager
    def changing(self, effect: Effect) -> Iterator[None]:
        """If the call raises, the weights stay unknown."""
        began_ns, was_private = time.time_ns(), self.is_private
        self._unknown = uuid.uuid4()
        if effect is Effect.ALTERS_WEIGHTS:
            self._reload_restores = False  # It may have changed what no checkpoint holds.
        yield
        if effect is Effect.RELOADS_CHECKPOINT and self._reload_restores:
            reloaded = self._describe_checkpoints(began_ns)
            if reloaded and reloaded == self._checkpoint:
                self._unknown, self._reloads = None, []
            elif reloaded and not was_private:
                # The earlier ones stay in the name, since a checkpoint may be partial.
                self._unknown, self._reloads = None, [*self._reloads, reloaded]


def combine(identities: set[str]) -> str:
    """An engine's identity, from its workers'. Those of one pipeline stage are equal."""
    return hashlib.sha256(" ".join(sorted(identities)).encode()).hexdigest()[:32]


def _as_json(value: object) -> object:
    return sorted(value, key=str) if isinstance(value, set | frozenset) else str(value)


def _as_text(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=_as_json)


def _flatten(fields: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if value and isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
            continue
        text = _as_text(value)
        if len(text) > _SHOWN_CHARACTERS:
            text = f"(digest {hashlib.sha256(text.encode()).hexdigest()[:12]})"
        yield f"{prefix}{name}", text


def _describe_weights(
    model: ModelConfig, load: LoadConfig, digests: Path, read_after_ns: int
) -> object:
    if load.load_format == "dummy":
        return {"dummy_seed": model.seed}
    files = compat.checkpoint_files(model, load)
    folder = files[0].parent
    files += sorted(folder.glob("*quant*.json"))
    if takes_media(model):
        files += sorted(folder.glob("*processor*.json"))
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


def takes_media(model: ModelConfig) -> bool:
    return bool(model.is_multimodal_model and model.supports_multimodal_inputs)


def _describe_computation(config: VllmConfig) -> dict[str, Any]:
    layers = config.compilation_config.static_forward_context.values()
    described = [_describe_model(model) for model, _ in models(config)]
    if config.speculative_config and len(described) > 1:
        described[1]["method"] = config.speculative_config.method
        described[1]["lookahead"] = compat.lookahead(config, hash_size=1)
    return {
        "vllm": vllm.__version__,
        "models": described,
        "cache_dtype": config.cache_config.cache_dtype,
        "fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "conv_state_layout": envs.VLLM_SSM_CONV_STATE_LAYOUT,
        # Backends, and the CPU's instruction sets, pack the same shape in different ways.
        "attention": {
            f"{layer.attn_backend.get_name()}/{getattr(layer, 'isa', None)}"
            for layer in layers
            if hasattr(layer, "attn_backend")
        },
    }


def _describe_model(model: ModelConfig) -> dict[str, Any]:
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    ropes = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    length_matters = any(r.get("rope_type", "default") not in _LENGTH_FREE_ROPE for r in ropes)
    described = {
        "config": _without_incidentals(model.hf_config.to_dict()),
        "implementation": [model.model_impl, model.code_revision, model.trust_remote_code],
        "class_overrides": getattr(model, "model_class_overrides", None),
        "dtype": model.dtype,
        "quantization": [model.quantization, model.quantization_config],
        "disable_sliding_window": model.disable_sliding_window,
        "max_model_len": model.max_model_len if length_matters else None,
    }
    if takes_media(model):
        # vLLM's hashes cover an image as it arrives, and not what this engine makes of it.
        options = {name: getattr(model.multimodal_config, name) for name in _PROCESSING_OPTIONS}
        described["processing"] = [options, transformers.__version__]
    return described


def _without_incidentals(fields: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        str(name): _without_incidentals(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in _INCIDENTAL_FIELDS
    }
