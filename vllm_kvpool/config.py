"""All settings, parsed once into frozen, typed objects."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field, ValidationError

from vllm_kvpool.errors import SetupError

MIN_POOL_BYTES = 16 << 20


class Size(ByteSize):
    # Pydantic would read the start of "4GiB 512MiB" and ignore the rest.
    byte_string_pattern = ByteSize.byte_string_pattern + r"\s*$"


def _check_address(text: str) -> str:
    match = re.fullmatch(r"[\w.-]+:(\d{1,5})", text.strip(), re.ASCII)
    if match is None or not 0 < int(match[1]) < 65536:
        raise ValueError("expected HOST:PORT, such as 10.0.0.1:50051")
    return match[0]


def _check_pool_size(size: Size) -> Size:
    if size != 0 and size < MIN_POOL_BYTES:
        raise ValueError('a pool needs at least 16MiB; give a size with its unit, such as "8GiB"')
    return size


Address = Annotated[str, AfterValidator(_check_address)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Validate `options`; the error names each bad one and says what would be right."""
        try:
            settings = cls.model_validate(options)
        except ValidationError as error:
            problems = [cls._explain(problem) for problem in error.errors()]
        else:
            problems = settings._conflicts()
            if not problems:
                return settings
        raise SetupError("; ".join(problems))

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            (nearest,) = difflib.get_close_matches(name.lower(), cls.model_fields, n=1, cutoff=0)
            return f"unknown option {name!r} (the nearest is {nearest!r})"
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"].startswith("byte_size"):
            reason = 'expected a size, such as "8GiB"'
        elif problem["type"].startswith("bool"):
            reason = "expected true or false"
        return f"option {cls._as_typed(name, problem['input'])}: {reason}"

    @staticmethod
    def _as_typed(name: str, value: object) -> str:
        return f"{name}={value!r}"

    def _conflicts(self) -> list[str]:
        return []


class PoolSettings(Settings):
    """Which pool to use, and how much memory this host gives to it."""

    pool_size: Annotated[Size, AfterValidator(_check_pool_size)] | None = None
    master_server_address: Address | None = None
    metadata_server: str = "P2PHANDSHAKE"
    protocol: Literal["tcp", "rdma"] = "tcp"
    device_name: str = ""
    ssd: Path | None = None
    ssd_size: Size | None = None

    def in_cluster(self) -> bool:
        return self.master_server_address is not None

    def _conflicts(self) -> list[str]:
        if self.in_cluster():
            return []
        conflicts = [
            f"option {name} applies to a cluster: set master_server_address too"
            for name in ("metadata_server", "protocol", "device_name")
            if getattr(self, name) != PoolSettings.model_fields[name].default
        ]
        if self.pool_size == 0:
            conflicts.append("option pool_size=0 leaves no memory without master_server_address")
        return conflicts


class ServerSettings(PoolSettings):
    """The options of `kvpool serve`."""

    listen: Address | None = None
    idle_timeout: Annotated[float, Field(gt=0)] | None = None

    def in_cluster(self) -> bool:
        return super().in_cluster() or self.listen is not None


class ConnectorSettings(PoolSettings):
    """The options in `kv_connector_extra_config`."""

    load_async: bool = True
    read_in_place: bool = True
    chunk_size: Annotated[int, Field(gt=0)] | None = None
    cache_prefix: str = ""
    use_layerwise: bool = False
    save_decode_cache: bool = False
    discard_partial_chunks: bool = True
    store_tp_size: Annotated[int, Field(gt=0)] | None = None
    load_policy: Literal["auto", "always"] = "auto"

    @classmethod
    def read(cls, extra_config: Mapping[str, Any]) -> tuple[Self, list[str]]:
        """The settings, and notes for the user."""
        try:
            return cls.parse(extra_config), []
        except SetupError as error:
            raise SetupError(f"kv_connector_extra_config: {error}") from None

    def loads(self, kv_role: str | None) -> bool:
        return kv_role != "kv_producer"

    def saves(self, kv_role: str | None) -> bool:
        return kv_role != "kv_consumer" or self.save_decode_cache


def pool_directory_path() -> Path:
    # Not TMPDIR or XDG_RUNTIME_DIR, which differ between one user's shells, jobs and services.
    return Path(os.environ.get("KVPOOL_DIR") or f"/tmp/kvpool-{os.geteuid()}").expanduser()
