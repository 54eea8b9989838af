"""The bound on any connector: an unlimited shared cache whose loads and saves take no time.

It moves nothing, so a hit decodes from whatever its blocks held, which costs the same.
"""

import itertools
from typing import Any

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.request import Request


class _NoPlan(KVConnectorMetadata):
    pass


class IdealConnector(KVConnectorBase_V1, SupportsHMA):
    """The engines share `marks`, a file with a byte for each hash of a block."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._block_size = vllm_config.cache_config.block_size
        self._marks = np.memmap(self._kv_transfer_config.kv_connector_extra_config["marks"])

    def _places(self, request: Request, tokens: int) -> list[int]:
        hashes = request.block_hashes[: tokens // self._block_size]
        return [int.from_bytes(each) % len(self._marks) for each in hashes]

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        marks = self._marks[self._places(request, request.num_tokens - 1)]
        hit = len(list(itertools.takewhile(bool, marks.tolist()))) * self._block_size
        return max(0, hit - num_computed_tokens), False

    def update_state_after_alloc(self, request: Request, *_: Any, **__: Any) -> None:
        self._marks[self._places(request, request.num_prompt_tokens)] = 1

    def build_connector_meta(self, scheduler_output: object) -> KVConnectorMetadata:
        return _NoPlan()

    def request_finished_all_groups(self, *_: Any, **__: Any) -> tuple[bool, None]:
        return False, None

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _do_nothing
