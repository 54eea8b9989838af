"""The kinds of value that settings have, read as people write them."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

MIN_POOL_BYTES = 16 << 20


class Size(ByteSize):
    # Every unit counts in 1024s, as GB does in the files of the other Mooncake connectors.
    byte_sizes = {"b": 1.0} | {
        letter + ending: 1024.0**power
        for power, letter in enumerate("kmgtp", start=1)
        for ending in ("", "b", "i", "ib")
    }
    # Pydantic would read the start of "4GiB 512MiB" and ignore the rest.
    byte_string_pattern = ByteSize.byte_string_pattern + r"\s*$"


def _check_room(size: Size) -> Size:
    if 0 < size < MIN_POOL_BYTES:
        raise ValueError('a pool needs at least 16MiB; give a size with its unit, such as "8GiB"')
    return size


def _check_address(text: str) -> str:
    match = re.fullmatch(r"[\w.-]+:(\d{1,5})", text.strip(), re.ASCII)
    if match is None or not 0 < int(match[1]) < 65536:
        raise ValueError("expected HOST:PORT, such as 10.0.0.1:50051")
    return match[0]


def _absolute(typed: object) -> Path:
    """The pool server has another working directory than whoever names the path."""
    path = os.path.expanduser(str(typed).strip()) if isinstance(typed, str | Path) else ""
    if not path or path.startswith("~"):
        raise ValueError('expected a directory, such as "/mnt/nvme/kvpool"')
    return Path(path).absolute()


AnyCase = BeforeValidator(lambda typed: typed.strip().lower() if isinstance(typed, str) else typed)

Address = Annotated[str, AfterValidator(_check_address)]
Count = Annotated[int, Field(gt=0)]
Devices = Annotated[str, AfterValidator(lambda text: ",".join(text.replace(",", " ").split()))]
Directory = Annotated[Path, BeforeValidator(_absolute)]
Protocol = Annotated[Literal["tcp", "rdma"], AnyCase]
Room = Annotated[Size, AfterValidator(_check_room)]
Switch = Annotated[bool, AnyCase]
Text = Annotated[str, AfterValidator(str.strip)]
