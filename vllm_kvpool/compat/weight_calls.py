"""Seeing the calls that can change an engine's weights, of which vLLM tells no connector."""

import enum
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname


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
    **dict.fromkeys(("start_draft_weight_update", "apply_model", "load_model"), _alters),
    "update_config": _alters,
}

type Watcher = Callable[[str, Effect], AbstractContextManager[None]]
type AdapterWatcher = Callable[[Any], AbstractContextManager[None]]
_watchers: list[weakref.WeakMethod[Watcher]] = []
_adapter_watchers: list[weakref.WeakMethod[AdapterWatcher]] = []
_listeners: list[weakref.WeakMethod[Callable[[], None]]] = []
_calls_under_way: list[str] = []


def watch_worker(watcher: Watcher) -> None:
    """In a worker: enter a bound method's context around each such call."""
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


def watch_engine(listener: Callable[[], None]) -> None:
    """Beside the scheduler: call a bound method when such a call is sent to the workers."""
    core_module = sys.modules.get("vllm.v1.engine.core")
    if core_module is None:
        return
    if not _listeners:
        send = core_module.EngineCore.collective_rpc

        @functools.wraps(send)
        def collective_rpc(core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
            if callable(method):
                # A function can do anything, and reaches the worker through no call of its own.
                send(core, "apply_model", args=(id,))
            if callable(method) or method in _effects(core.vllm_config.parallel_config):
                for reference in _listeners:
                    if (each := reference()) is not None:
                        each()
            return send(core, method, *args, **kwargs)

        core_module.EngineCore.collective_rpc = collective_rpc
    _listeners.append(weakref.WeakMethod(listener))


def watch_adapters(watcher: AdapterWatcher) -> None:
    """In a worker: enter a bound method's context around each reading of a LoRA adapter."""
    from vllm.lora.worker_manager import WorkerLoRAManager

    if not _adapter_watchers:
        manager_class: Any = WorkerLoRAManager
        load = manager_class._load_adapter

        def watched_load(manager: Any, lora_request: Any) -> Any:
            with _entered(_adapter_watchers, lora_request):
                return load(manager, lora_request)

        manager_class._load_adapter = watched_load
    _adapter_watchers.append(weakref.WeakMethod(watcher))


def _effects(parallel_config: Any) -> dict[str, Callable[..., Effect]]:
    effects = dict(_EFFECTS)
    if extension := parallel_config.worker_extension_cls:
        # This is how trainers write to parameters, and we cannot tell which methods do.
        extension_class = resolve_obj_by_qualname(extension)
        for name, _ in inspect.getmembers(extension_class, inspect.isfunction):
            if not name.startswith("__"):
                effects[name] = _alters
    return effects


def _watch_instance(worker: Any) -> None:
    for name, effect_of in _effects(worker.parallel_config).items():
        _watch(worker, name, effect_of)
    model = worker.get_model()
    if getattr(model, "secondary_weights", None) and not _is_watched(model.load_weights):
        with _entered(_watchers, "a second checkpoint", Effect.ALTERS_WEIGHTS):
            pass  # It has been read already, and no digest covers it.
    _watch(model, "load_weights", _alters)


def _is_watched(method: object) -> bool:
    return hasattr(method, "kvpool_watches")


@contextmanager
def _entered(watchers: Sequence[weakref.WeakMethod[Any]], *arguments: object) -> Iterator[None]:
    with ExitStack() as stack:
        for reference in watchers:
            if (watcher := reference()) is not None:
                stack.enter_context(watcher(*arguments))
        yield


def _watch(owner: object, name: str, effect_of: Callable[..., Effect]) -> None:
    method = getattr(owner, name)
    if _is_watched(method):
        return  # The handshake is repeated at each wake-up.

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _calls_under_way:
            return method(*args, **kwargs)  # A reload calls load_weights, which then is no news.
        with _entered(_watchers, name, effect_of(*args, **kwargs)):
            _calls_under_way.append(name)
            try:
                return method(*args, **kwargs)
            finally:
                _calls_under_way.pop()

    wrapper.__dict__["kvpool_watches"] = True
    setattr(owner, name, wrapper)
