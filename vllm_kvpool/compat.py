"""All that differs between vLLM 0.32 and 0.36, and all use of vLLM's private parts."""

import enum
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.utils.import_utils import resolve_obj_by_qualname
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


class Effect(enum.Enum):
    """What a call on vLLM's worker may do. Each of them may also unmap the KV cache."""

    KEEPS_WEIGHTS = enum.auto()
    DISCARDS_WEIGHTS = enum.auto()
    RELOADS_CHECKPOINT = enum.auto()
    ALTERS_WEIGHTS = enum.auto()


def _alters(*_: object, **__: object) -> Effect:
    return Effect.ALTERS_WEIGHTS


# From each call's own arguments.
_EFFECTS: dict[str, Callable[..., Effect]] = {
    "sleep": lambda level=1: Effect.DISCARDS_WEIGHTS if level > 1 else Effect.KEEPS_WEIGHTS,
    "discard": lambda tags: Effect.DISCARDS_WEIGHTS if "weights" in tags else Effect.KEEPS_WEIGHTS,
    "reset_weights": lambda: Effect.DISCARDS_WEIGHTS,
    "reload_weights": lambda weights_iterator=None, weights_path=None, is_checkpoint_format=True: (
        Effect.RELOADS_CHECKPOINT
        if weights_iterator is None and is_checkpoint_format
        else Effect.ALTERS_WEIGHTS
    ),
    **dict.fromkeys(("start_weight_update", "update_weights", "finish_weight_update"), _alters),
    **dict.fromkeys(("apply_model", "load_model", "update_config"), _alters),
}

Watcher = Callable[[str, Effect], AbstractContextManager[None]]
_watchers: list[weakref.WeakMethod[Watcher]] = []
_calls_under_way: list[str] = []


def watch_worker(watcher: Watcher) -> None:
    """Enter a bound method around each call that can change weights; vLLM tells no connector."""
    worker_module = sys.modules.get("vllm.v1.worker.gpu_worker")  # The CPU worker's base too.
    if worker_module is None:
        return
    if not _watchers:
        # The handshake at the end of start-up is our first sight of the worker and its model.
        handshake = worker_module.Worker.get_kv_connector_handshake_metadata

        def watch_then_shake_hands(worker: Any) -> Any:
            _watch_instance(worker)
            return handshake(worker)

        worker_module.Worker.get_kv_connector_handshake_metadata = watch_then_shake_hands
    _watchers.append(weakref.WeakMethod(watcher))


def _watch_instance(worker: Any) -> None:
    effects = dict(_EFFECTS)
    if extension := worker.parallel_config.worker_extension_cls:
        # This is how trainers write to parameters, and we cannot tell which methods do.
        extension_class = resolve_obj_by_qualname(extension)
        for name, _ in inspect.getmembers(extension_class, inspect.isfunction):
            if not name.startswith("__"):
                effects[name] = _alters
    for name, effect_of in effects.items():
        _watch(worker, name, effect_of)
    _watch(worker.get_model(), "load_weights", _alters)


def _watch(owner: object, name: str, effect_of: Callable[..., Effect]) -> None:
    method = getattr(owner, name)
    if hasattr(method, "kvpool_watches"):
        return  # The handshake is repeated at each wake-up.

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            # A reload calls load_weights, which then is no news.
            for reference in [] if _calls_under_way else _watchers:
                if (watcher := reference()) is not None:
                    stack.enter_context(watcher(name, effect_of(*args, **kwargs)))
            _calls_under_way.append(name)
            stack.callback(_calls_under_way.pop)
            return method(*args, **kwargs)

    wrapper.__dict__["kvpool_watches"] = True
    setattr(owner, name, wrapper)
