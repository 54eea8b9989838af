"""What the other Mooncake connectors take in `kv_connector_extra_config` under other names."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

from vllm_kvpool.config.base import Settings
from vllm_kvpool.config.values import AnyCase, Count, Switch


class PeerOptions(Settings):
    backend: Annotated[str, AnyCase] = "mooncake"
    enable_store_tp_lcm: Switch = False
    prefill_tp_sizes: tuple[Count, ...] = ()
    prefill_tp_size: Count | None = None
    decode_tp_size: Count | None = None

    def _conflicts(self) -> Iterator[str]:
        if self.backend != "mooncake":
            yield f"option backend={self.backend!r}: the store is always Mooncake; leave it out"
        if self.enable_store_tp_lcm and not self.prefill_tp_sizes:
            yield "option enable_store_tp_lcm needs prefill_tp_sizes, such as [2, 4]"

    def as_options(self, tensor_size: int) -> Iterator[tuple[str, Any, str]]:
        """As `MooncakeFile.as_options`."""
        sizes = [size for size in (self.prefill_tp_size, self.decode_tp_size) if size]
        if self.enable_store_tp_lcm:
            sizes += self.prefill_tp_sizes
        elif sizes:
            sizes.append(tensor_size)  # Each side may name only the other's.
        if sizes:
            common = math.lcm(*sizes)
            yield "store_tp_size", common, f"the tensor sizes given make store_tp_size={common}."
        elif self.prefill_tp_sizes:
            yield "store_tp_size", None, "not using prefill_tp_sizes: enable_store_tp_lcm is off."
