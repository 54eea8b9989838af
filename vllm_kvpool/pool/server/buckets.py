"""The files in which Mooncake keeps chunks on disk, and which it has no call to list or delete.

A bucket is `<number>.bucket`, with one key and its bytes, and `<number>.meta`, a protobuf that
repeats the key. When it starts, Mooncake drops either file if the other is missing.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_TENANT = b"default\0"
_KEY = re.compile(_TENANT + rb"([^\x1a]*)")  # Up to the tag of the next field.


class Bucket(NamedTuple):
    meta_path: Path
    meta: bytes
    key: str

    @property
    def data_path(self) -> Path:
        return self.meta_path.with_suffix(".bucket")

    def delete(self) -> None:
        self.meta_path.unlink(missing_ok=True)
        self.data_path.unlink(missing_ok=True)

    def write(self, data: bytes) -> None:
        self.data_path.write_bytes(_TENANT + self.key.encode() + data)
        self.meta_path.write_bytes(self.meta)


def buckets_in(folders: Sequence[Path]) -> Iterator[Bucket]:
    for folder in folders:
        for path in folder.glob("*.meta"):
            with suppress(FileNotFoundError):  # Just evicted.
                if path.stem.isdecimal() and (match := _KEY.search(meta := path.read_bytes())):
                    yield Bucket(path, meta, match[1].decode(errors="replace"))


def deal_out(sources: Sequence[Path], targets: Sequence[Path]) -> None:
    """Spread buckets evenly. They are numbered afresh, oldest first, since numbers may clash."""
    moving = sorted(buckets_in(sources), key=lambda bucket: int(bucket.meta_path.stem))
    if not moving:
        return
    last = max((int(bucket.meta_path.stem) for bucket in buckets_in(targets)), default=0)
    for number, bucket, target in zip(itertools.count(last + 1), moving, itertools.cycle(targets)):
        with suppress(FileNotFoundError):
            bucket.data_path.rename(target / f"{number}.bucket")
        bucket.meta_path.rename(target / f"{number}.meta")
