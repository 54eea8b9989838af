"""The identity of a LoRA adapter. vLLM's hashes cover its name and path, but not its weights."""

import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from vllm_kvpool.keys.weights import changed_since, digest_files

_CAPACITY_OPTIONS = frozenset({"max_loras", "max_cpu_loras", "max_lora_rank", "default_mm_loras"})


class Adapter(NamedTuple):
    """What a request runs with."""

    id: int
    """By which a worker finds the weights."""
    label: tuple[str, str]
    """The name and path, by which vLLM's own cache finds the KV."""
    digest: str | None
    """Of the files when the request arrived; None if they could not be read."""


@functools.lru_cache(maxsize=4096)
def folder_of(lora_path: str) -> Path:
    """Cached, since for a hub's adapter this asks the hub."""
    from vllm.lora.utils import get_adapter_absolute_path

    return Path(get_adapter_absolute_path(lora_path))


def digest_adapter(
    lora_request: Any, lora_config: Any, folder: Path, cache: Path, read_after_ns: int | None = None
) -> str | None:
    try:
        files = sorted(file for file in folder.glob("adapter_*.*") if file.is_file())
        digests = digest_files(files, cache)
        if not files or (read_after_ns and changed_since(files, read_after_ns)):
            return None
    except OSError:
        return None
    options = {k: v for k, v in vars(lora_config).items() if k not in _CAPACITY_OPTIONS}
    facts = (digests, sorted(options.items()), lora_request.is_3d_lora_weight)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
