"""The CUDA driver, for what PyTorch does not offer."""

import ctypes
import weakref
from collections.abc import Callable

import torch

LIBRARY = ctypes.CDLL("libcuda.so.1")
_CAPTURE_THREAD_LOCAL = 1


def call(name: str, *arguments: object) -> None:
    if status := getattr(LIBRARY, name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


class Graph:
    """Kernels that are captured once and then launched together, on one stream.

    PyTorch's own capture would launch kernels of its random generator on that stream.
    """

    def __init__(self, stream: torch.cuda.Stream, queue_kernels: Callable[[], object]) -> None:
        self._stream = ctypes.c_void_p(stream.cuda_stream)
        self._handle, captured = ctypes.c_void_p(), ctypes.c_void_p()
        with torch.cuda.stream(stream):
            call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_THREAD_LOCAL)
            try:
                queue_kernels()
            finally:
                call("cuStreamEndCapture", self._stream, ctypes.byref(captured))
            no_flags = ctypes.c_ulonglong(0)
            call("cuGraphInstantiateWithFlags", ctypes.byref(self._handle), captured, no_flags)
            call("cuGraphDestroy", captured)
        # Not at exit, which comes before the last saves are flushed.
        weakref.finalize(self, LIBRARY.cuGraphExecDestroy, self._handle).atexit = False

    def launch(self) -> None:
        call("cuGraphLaunch", self._handle, self._stream)
