"""The engines that use this host's server, and the models whose chunks the pool may hold."""

import copy
import functools
import json
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from vllm_kvpool.background import Lane
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.server.report import Engine

_MAX_DEPARTED = 16
_MAX_NAMESPACES = 1024


class Roster:
    """With a `file`, the models' names last as long as the chunks beside it."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._engines: dict[tuple[str, int, str], Engine] = {}
        self._models: dict[str, list[str]] = {}
        if file is not None:
            # A disk may hang, and an engine's lookups must not wait for it.
            self._writer = Lane("kvpool-roster")
            with suppress(OSError, msgspec.DecodeError):
                self._models = msgspec.json.decode(file.read_bytes(), type=dict[str, list[str]])

    def enter(self, description: object) -> Engine:
        """An engine that connects again keeps its counts."""
        text = json.dumps(description, ensure_ascii=False)
        try:
            # A path or prefix need not be valid Unicode.
            new = msgspec.json.decode(text.encode(errors="replace"), type=Engine)
        except msgspec.DecodeError as error:
            raise PoolError(f"an engine's description is not valid: {error}") from None
        self.learn({new.namespace: new.models})
        with self._lock:
            engine = self._engines.pop(name := (new.host, new.pid, new.namespace), new)
            engine.models, engine.facts = new.models, new.facts
            engine.connections += 1
            self._engines[name] = engine
        return engine

    def leave(self, engine: Engine) -> None:
        """The last few stay listed, since a later engine may fail to hit what they saved."""
        with self._lock:
            engine.connections -= 1
            departed = [name for name, each in self._engines.items() if not each.connections]
            for name in departed[:-_MAX_DEPARTED]:
                del self._engines[name]

    def learn(self, models: Mapping[str, list[str]]) -> None:
        with self._lock:
            known = self._models
            merged = known | {
                namespace: list(dict.fromkeys([*known.get(namespace, ()), *names]))
                for namespace, names in models.items()
            }
            live = {each.namespace for each in self._engines.values() if each.connections}
            kept = sorted(merged.items(), key=lambda each: each[0] in live)[-_MAX_NAMESPACES:]
            self._models = dict(kept)
            if self._file is not None and self._models != known:
                self._writer.submit(functools.partial(self._write, self._file))

    def _write(self, file: Path) -> None:
        with suppress(OSError):  # A failing disk is reported elsewhere.
            draft = file.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(self._models))
            draft.replace(file)

    @property
    def models(self) -> dict[str, list[str]]:
        """Their names, by the namespace of their keys."""
        return self._models

    @property
    def engines(self) -> list[Engine]:
        with self._lock:
            return [copy.copy(engine) for engine in self._engines.values()]
