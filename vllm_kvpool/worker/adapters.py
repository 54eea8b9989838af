"""Whether a request's keys name the LoRA weights that its KV really comes from.

A worker keeps weights by id however their files change, and vLLM's own cache keeps KV by name and
path however the weights change.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm_kvpool.keys.adapters import Adapter, digest_adapter, folder_of
from vllm_kvpool.log import logger
from vllm_kvpool.pool.directory import digests_directory


class Adapters:
    def __init__(self, lora_config: Any) -> None:
        self._lora_config = lora_config
        self._in_memory: dict[int, str | None] = {}
        self._in_cache: dict[tuple[str, str], str | None] = {}
        """Whose KV each label has in vLLM's cache; None if that is unknown or mixed."""
        self.stale: frozenset[Adapter] = frozenset()

    @contextmanager
    def reading(self, lora: Any) -> Iterator[None]:
        # Not the cached answer: vLLM asks the hub again, and may get a newer revision.
        is_file = not getattr(lora, "_lora_tensors", None)
        folder = folder_of.__wrapped__(lora.lora_path) if is_file else None
        began_ns = time.time_ns()
        yield
        digest = None
        if folder is not None:
            digest = digest_adapter(lora, self._lora_config, folder, digests_directory(), began_ns)
        self._in_memory[lora.lora_int_id] = digest

    def forget_cache(self) -> None:
        self._in_cache, self.stale = {}, frozenset()

    def admit_load(self, adapter: Adapter | None) -> bool:
        if adapter is None:
            return True
        # The weights are often read only after the load, for the request's first step.
        is_right = self._in_memory.get(adapter.id, adapter.digest) == adapter.digest
        if is_right and self._in_cache.setdefault(adapter.label, adapter.digest) == adapter.digest:
            return True
        self.stale |= {adapter}
        return False

    def note_forward(self, adapters: Iterable[Adapter]) -> None:
        for adapter in adapters:
            digest = self._in_memory.get(adapter.id)
            if self._in_cache.setdefault(adapter.label, digest) != digest:
                self._in_cache[adapter.label] = None
            if self.may_save(adapter):
                self.stale -= {adapter}
            elif adapter not in self.stale:
                self.stale |= {adapter}
                logger.warning(
                    "KV pool: adapter %r may not be what its files now hold, and is kept out of "
                    "the pool until it has been reloaded and the prefix cache reset.",
                    adapter.label[0],
                )

    def may_save(self, adapter: Adapter | None) -> bool:
        return adapter is None or self._in_cache.get(adapter.label) == adapter.digest is not None
