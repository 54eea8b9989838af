"""Loading while the forward pass runs: each layer waits on the device for its own KV."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np

from vllm_kvpool import device
from vllm_kvpool.device import Copy, Device, Stage, Words
from vllm_kvpool.log import logger

# Over PCIe 5 that takes 0.6 ms, several times as long as queuing a stage does.
_MIN_STAGE_BYTES = 24 << 20
_FORWARD_PASS = ""
"""The first gate, for the layers that have no hook."""


class Gates:
    """Of one load. The loader opens each with a marker, once its layer's copy is queued."""

    def __init__(self, hooked: Sequence[str]) -> None:
        self.markers = {name: Future[object]() for name in (_FORWARD_PASS, *hooked)}

    def open(self, names: Iterable[str], marker: object = None) -> None:
        for name in names:
            if not self.markers[name].done():
                self.markers[name].set_result(marker)

    def copy_in_turn(
        self,
        copies: Sequence[Copy],
        layers: Sequence[Sequence[str]],
        start: Callable[[Copy, Sequence[Stage]], Callable[[], Words]],
    ) -> list[Words]:
        """Run as one some copies whose runs go through those layers, and give each one's sums."""
        turn_of = {name: turn for turn, name in enumerate(self.markers)}
        turns, first_page = [], 0
        for copy, names in zip(copies, layers, strict=True):
            turns.append(np.resize([turn_of.get(name, 0) for name in names], len(copy.runs)))
            copy.runs[:, device.FIRST_PAGE] += np.uint64(first_page)
            first_page += len(copy.pages)
        order = np.hstack(turns).argsort(kind="stable")
        runs = np.vstack([copy.runs for copy in copies])[order]
        ends = np.bincount(np.hstack(turns), minlength=len(turn_of)).cumsum().tolist()
        pages, sums = np.hstack([copy.pages for copy in copies]), np.empty(len(runs), np.uint64)
        sums[order] = start(Copy(runs, pages), self._stages(runs, ends))()
        return np.split(sums, np.cumsum([len(copy.runs) for copy in copies[:-1]], dtype=int))

    def _stages(self, runs: Words, ends: list[int]) -> list[Stage]:
        sizes = runs[:, device.PAGE_COUNT] * runs[:, device.PAGE_BYTES]
        stages, names, first = [], [], 0
        for (turn, name), end in zip(enumerate(self.markers, 1), ends, strict=True):
            if end == 0:
                self.open([name])
                continue
            names.append(name)
            if sizes[first:end].sum() >= _MIN_STAGE_BYTES or turn == len(ends):
                stages.append(Stage(slice(first, end), partial(self.open, names)))
                names, first = [], end
        return stages


class Hooks:
    """The model's side. vLLM does not say which layers call the hook, so a prefill is watched."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._hooked: list[str] | None = None
        self._reached: dict[str, None] | None = None
        self._gates: Gates | None = None

    def begin_step(self, has_prefill: bool) -> None:
        self._reached = {} if has_prefill else None

    def make_gates(self) -> Gates | None:
        """For this step's load, unless no layer is known to wait."""
        if self._hooked:
            self._gates, self._reached = Gates(self._hooked), {}
        return self._gates

    def reach(self, layer: str = _FORWARD_PASS) -> None:
        if self._reached is not None and layer:
            self._reached[layer] = None
        gate = self._gates.markers.get(layer) if self._gates else None
        if gate is not None and (marker := gate.result()) is not None:
            self._device.hold_model_until(marker)

    def end_forward(self) -> bool:
        """False if a layer has gone past its gate, and so may have read its pages too soon."""
        gates, reached, self._gates, self._reached = self._gates, self._reached, None, None
        if self._hooked is None and reached:
            self._hooked = list(reached)
        if gates is None or self._hooked is None:
            return True
        if heedless := [name for name in self._hooked if name not in (reached or ())]:
            logger.warning("KV pool: %s did not wait, and is loaded ahead from now on.", heedless)
            self._hooked = [name for name in self._hooked if name not in heedless]
        return not heedless
