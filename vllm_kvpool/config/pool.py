"""Which pool to use, and what this host gives to it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field

from vllm_kvpool.config.base import Settings
from vllm_kvpool.config.values import Address, Devices, Directory, Protocol, Room, Text


class PoolSettings(Settings):
    """An engine passes each of these to the server that it starts, as a flag of the same name."""

    pool_size: Room | None = None
    master_server_address: Address | None = None
    metadata_server: Text = "P2PHANDSHAKE"
    protocol: Protocol = "tcp"
    device_name: Devices = ""
    ssd: Directory | None = None
    ssd_size: Annotated[Room, Field(gt=0)] | None = None

    def in_cluster(self) -> bool:
        return self.master_server_address is not None

    def _conflicts(self) -> Iterator[str]:
        if self.ssd is None and self.ssd_size is not None:
            yield "option ssd_size needs a directory: set ssd too"
        if self.ssd is not None and self.pool_size == 0:
            yield "option ssd takes what leaves this host's memory, but pool_size is 0"
        if self.in_cluster():
            return
        for name in ("metadata_server", "protocol", "device_name"):
            if getattr(self, name) != PoolSettings.model_fields[name].default:
                yield f"option {name} applies to a cluster: set master_server_address too"
        if self.pool_size == 0:
            yield "option pool_size=0 leaves no memory without master_server_address"


class ServerSettings(PoolSettings):
    """The options of `kvpool serve`. It reads no file, so an engine's flags are all that count."""

    listen: Address | None = None
    idle_timeout: Annotated[float, Field(gt=0)] | None = None

    def in_cluster(self) -> bool:
        return super().in_cluster() or self.listen is not None


def pool_directory_path() -> Path:
    # Not TMPDIR or XDG_RUNTIME_DIR, which differ between one user's shells, jobs and services.
    return Path(os.environ.get("KVPOOL_DIR") or f"/tmp/kvpool-{os.geteuid()}").expanduser()
