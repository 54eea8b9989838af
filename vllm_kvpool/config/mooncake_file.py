"""The file at MOONCAKE_CONFIG_PATH, as MooncakeStoreConnector and vllm-ascend's pool have it."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from vllm_kvpool.config import unneeded
from vllm_kvpool.config.base import Settings
from vllm_kvpool.config.values import Address, AnyCase, Devices, Directory, Room, Switch, Text
from vllm_kvpool.errors import SetupError


class Overrides(Settings):
    """Environment variables that win over the file, and count only beside it."""

    MOONCAKE_MASTER: Address | None = None
    MOONCAKE_GLOBAL_SEGMENT_SIZE: Room | None = None
    MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES: Room | None = None


class MooncakeFile(Settings):
    master_server_address: Address | None = None
    metadata_server: Text | None = None
    # MooncakeStoreConnector's default, which the cluster's other members will have followed.
    protocol: Annotated[Literal["tcp", "rdma", "ascend"], AnyCase] = "rdma"
    device_name: Devices = ""
    device_name_per_gpu: tuple[Devices, ...] = ()
    mode: Annotated[Literal["embedded", "standalone-store"], AnyCase] = "embedded"
    global_segment_size: Room | None = None
    tenant_id: Text = "default"
    enable_ssd_offload: Switch = False
    ssd_offload_path: Directory | None = None

    @classmethod
    def read(cls, path: str, notes: list[str]) -> Self:
        try:
            content = json.loads(Path(os.path.expanduser(path)).read_bytes())
        except OSError as error:
            raise SetupError(f"cannot read MOONCAKE_CONFIG_PATH={path}: {error.strerror}") from None
        except ValueError as error:
            raise SetupError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise SetupError(f'{path} must hold an object, such as {{"protocol": "tcp"}}')
        given = {key: value for key, value in content.items() if value not in (None, "")}
        notes += unneeded.notes(given, unneeded.FILE_KEYS)
        return cls.parse(given, path, unneeded.FILE_KEYS)

    def _conflicts(self) -> Iterator[str]:
        if self.device_name and self.device_name_per_gpu:
            yield "set device_name or device_name_per_gpu, but not both"
        if self.mode == "standalone-store" and self.global_segment_size:
            yield "mode='standalone-store' gives no memory, so global_segment_size must be 0"
        if self.enable_ssd_offload and self.ssd_offload_path is None:
            yield "enable_ssd_offload=True needs a directory in ssd_offload_path"

    def as_options(
        self, variables: Mapping[str, str], local_ranks: int
    ) -> Iterator[tuple[str, Any, str]]:
        """Each of our options that it sets, with the value, and a note if that could surprise."""
        given = {name: variables[name] for name in Overrides.model_fields if name in variables}
        overrides = Overrides.parse(given, "environment")
        master = overrides.MOONCAKE_MASTER or self.master_server_address
        origin = "MOONCAKE_MASTER" if overrides.MOONCAKE_MASTER else "MOONCAKE_CONFIG_PATH"
        yield "master_server_address", master, f"joining the cluster at {master}, as {origin} says."
        yield "metadata_server", self.metadata_server, ""
        if self.protocol == "ascend":
            yield "protocol", "tcp", "using tcp, since protocol=ascend joins only Ascend devices."
        else:
            yield "protocol", self.protocol, ""
        # One server moves the data of all this host's GPUs.
        devices = self.device_name or ",".join(self.device_name_per_gpu)
        yield "device_name", ",".join(dict.fromkeys(filter(None, devices.split(",")))), ""
        yield "enable_lookup", True, ""  # With those connectors, a kv_producer loads too.

        size = overrides.MOONCAKE_GLOBAL_SEGMENT_SIZE
        if size is None:
            size = self.global_segment_size
        if self.mode == "standalone-store" or size == 0:
            yield "pool_size", 0, ""
        elif size is not None:
            note = (
                f"global_segment_size is {size.human_readable()} for each of {local_ranks} "
                "rank(s) here. A host's engines share the memory that the first one gives, so "
                "with several engines, set pool_size to the host's total."
            )
            yield "pool_size", size * local_ranks, note
        if self.enable_ssd_offload:
            yield "ssd", self.ssd_offload_path, ""
            if limit := overrides.MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES:
                yield "ssd_size", limit * local_ranks, ""
        elif self.ssd_offload_path is not None:
            yield "ssd", None, "not using ssd_offload_path: enable_ssd_offload is off."
