"""Saves, from their start until they are reported. Runs on the model's thread alone."""

from concurrent.futures import Future
from typing import Any

from vllm_kvpool.worker.saver import Saving


class OpenSaves:
    def __init__(self) -> None:
        self._copying: dict[int, Future[None]] = {}
        self._putting: dict[int, Future[bool | None]] = {}
        self._cut_short: set[int] = set()

    def __len__(self) -> int:
        return len(self._copying.keys() | self._putting.keys())

    def add(self, job_id: int, saving: Saving, has_all_spans: bool) -> None:
        self._copying[job_id], self._putting[job_id] = saving
        if not has_all_spans:
            self._cut_short.add(job_id)

    def take_released(self) -> list[int]:
        return list(_take_done(self._copying))

    def take_ends(self) -> list[tuple[int, bool]]:
        ended = _take_done(self._putting)
        ends = [(job, bool(ended[job]) and job not in self._cut_short) for job in ended]
        self._cut_short.difference_update(ended)
        return ends


def _take_done(futures: dict[int, Future[Any]]) -> dict[int, Any]:
    return {job: futures.pop(job).result() for job in list(futures) if futures[job].done()}
