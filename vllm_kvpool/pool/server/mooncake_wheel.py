"""Loading whichever of Mooncake's wheels is installed, or naming what it lacks."""

import ctypes
import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType

from vllm_kvpool.errors import SetupError

_WHEEL = "mooncake-transfer-engine-non-cuda"
_LIBRARY_REMEDIES = {
    "libibverbs": "the system package libibverbs1 (Debian, Ubuntu) or libibverbs",
    "libmlx5": "the system package ibverbs-providers (Debian, Ubuntu) or libibverbs",
    "libnuma": "the system package libnuma1 (Debian, Ubuntu) or numactl-libs",
    "libcurl": "the system package libcurl4 (Debian, Ubuntu) or libcurl",
    # "The latest", since that wheel's own 0.3.13 needs CUDA too.
    "libcuda": f"the latest {_WHEEL} in place of this wheel; it serves GPUs as well",
}


@functools.cache
def import_store() -> ModuleType:
    # Mooncake's CUDA wheels do not look where pip puts CUDA's runtime, and torch is not here to.
    for folder in sys.path:
        for runtime in Path(folder).absolute().glob("nvidia/*/lib/libcudart.so.*"):
            ctypes.CDLL(runtime)
    try:
        return importlib.import_module("mooncake.store")
    except ImportError as error:
        remedy = next(
            (remedy for library, remedy in _LIBRARY_REMEDIES.items() if library in str(error)),
            f"{_WHEEL}, or another one of Mooncake's wheels",
        )
        raise SetupError(f"cannot import Mooncake ({error}): install {remedy}") from error
