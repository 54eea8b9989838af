"""A thread that runs tasks in order, urgent ones first, and tends its own resources in between."""

import itertools
import multiprocessing.util
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm_kvpool.errors import PoolError
from vllm_kvpool.log import logger

_Job = tuple[Callable[[], Any], Future[Any]]

# vLLM kills an engine five seconds after asking it to stop.
_FLUSH_SECONDS = 4.0


class Lane:
    """Whatever `upkeep`, `cleanup` and the tasks share needs no lock: one thread runs them all.

    `upkeep` runs every so many `seconds` unless tasks wait, and returns True to run again at once.
    """

    def __init__(
        self,
        name: str,
        upkeep: Callable[[], object] = lambda: None,
        cleanup: Callable[[], object] = lambda: None,
        seconds: float = 0.25,
    ) -> None:
        self._upkeep = upkeep
        self._seconds = seconds
        self._cleanup = cleanup
        self._is_closed = False
        self._tasks: queue.PriorityQueue[tuple[bool, int, _Job | None]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()
        # Unlike atexit, this also runs when a multiprocessing child ends.
        self.close = multiprocessing.util.Finalize(None, self._flush_and_stop, exitpriority=10)

    def submit[T](self, task: Callable[[], T], is_urgent: bool = False) -> Future[T | None]:
        """The result is None if the task raised, so that every task ends in the same way."""
        future: Future[T | None] = Future()
        self._tasks.put((not is_urgent, next(self._arrivals), (task, future)))
        return future

    def drain(self) -> None:
        if not self._is_closed:
            self.submit(lambda: None).result()

    def check_open(self) -> None:
        """For tasks that outlast `close`, after which the KV cache may be gone."""
        if self._is_closed:
            raise PoolError("the engine has shut down")

    def _flush_and_stop(self) -> None:
        self._tasks.put((True, next(self._arrivals), None))
        self._thread.join(_FLUSH_SECONDS)
        self._is_closed = True

    def _run(self) -> None:
        upkeep_at = 0.0
        while True:
            try:
                *_, item = self._tasks.get(timeout=max(0, upkeep_at - time.monotonic()))
            except queue.Empty:
                upkeep_at = 0 if self._attempt(self._upkeep) else time.monotonic() + self._seconds
                continue
            if item is None:
                self._attempt(self._cleanup)
                return
            self.carry_out(*item)

    def carry_out(self, task: Callable[[], object], future: Future[Any]) -> None:
        """On the lane's thread. A long task may call this, to let a later one go first."""
        if not future.done() and future.set_running_or_notify_cancel():
            future.set_result(self._attempt(task))

    def _attempt[T](self, task: Callable[[], T]) -> T | None:
        try:
            return task()
        except Exception:
            logger.exception("KV pool: unexpected error in %s.", self._thread.name)
            return None
