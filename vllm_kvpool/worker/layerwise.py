"""Loading while the forward pass runs: each layer waits on the device for its own KV."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from vllm_kvpool.device import Device
from vllm_kvpool.log import logger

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


class Hooks:
    """The model's side. vLLM does not say which layers call the hook, so a prefill is watched."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._hooked: list[str] | None = None
        self._reached: dict[str, None] | None = None
        self._gates: Gates | None = None
        self._held_until: object = None

    def begin_step(self, has_prefill: bool) -> None:
        self._reached = {} if has_prefill else None

    def make_gates(self, for_each_layer: bool) -> Gates | None:
        """For this step's load, unless no layer is known to wait."""
        if self._hooked:
            self._gates, self._reached = Gates(self._hooked if for_each_layer else ()), {}
        return self._gates

    def reach(self, layer: str = _FORWARD_PASS) -> None:
        if self._reached is not None and layer:
            self._reached[layer] = None
        gate = self._gates.markers.get(layer) if self._gates else None
        if gate is not None and (marker := gate.result()) not in (None, self._held_until):
            self._held_until = marker  # The layers of a stage share it.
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
        return gates.markers.keys().isdisjoint(heedless)
