"""All that differs between vLLM 0.32 and 0.36, and all use of vLLM's private parts."""

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

# 0.36 describes a group by its manager and 0.32 by its spec. The scheduler changed with it.
_HAS_GROUP_MANAGERS = hasattr(KVCacheConfig, "stage_groups")
_weight_listeners: list[weakref.WeakMethod[Callable[[], None]]] = []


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


def before_weights_change(listener: Callable[[], None]) -> None:
    """Call a bound method before anything that can alter weights; vLLM tells no connector."""
    worker_module = sys.modules.get("vllm.v1.worker.gpu_worker")  # The CPU worker's base too.
    if worker_module is None:
        return
    if not _weight_listeners:
        worker_class = worker_module.Worker
        for name in ("reload_weights", "start_weight_update", "reset_weights", "apply_model"):
            _precede(worker_class, name, _announce)
        _precede(worker_class, "sleep", lambda _, level=1: _announce() if level > 1 else None)
        # Trainers call the model's load_weights, which 0.36 has by now bound to the instance.
        # The handshake at the end of start-up is our first sight of that instance.
        _precede(
            worker_class,
            "get_kv_connector_handshake_metadata",
            lambda worker: _precede(worker.get_model(), "load_weights", _announce),
        )
    _weight_listeners.append(weakref.WeakMethod(listener))


def _announce(*_: object, **__: object) -> None:
    for reference in _weight_listeners:
        if (listener := reference()) is not None:
            listener()


def _precede(owner: object, name: str, hook: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, wrapper)


def around_prefix_cache_reset(
    pool: Any, context: Callable[[], AbstractContextManager[None]]
) -> None:
    """vLLM calls a connector only after it has tried the reset."""
    reset = pool.reset_prefix_cache

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context():
            return reset(*args, **kwargs)

    pool.reset_prefix_cache = wrapper
