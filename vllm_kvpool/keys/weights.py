"""The identity of a checkpoint: a digest of its content, wherever it lies."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock


def digest_files(files: Sequence[Path], cache: Path) -> list[str]:
    """Each file's SHA-256. A file is read once, however many engines start from it."""
    cache.mkdir(exist_ok=True)
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda file: _digest(file, cache), files))


def _digest(file: Path, cache: Path) -> str:
    with file.open("rb") as content:
        status = os.fstat(content.fileno())
        # The change time, unlike the modification time, cannot be preserved by a copy.
        stamp = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        entry = cache / "-".join(map(str, stamp))
        with FileLock(entry.with_suffix(".lock")):
            if not entry.exists():
                draft = entry.with_suffix(".draft")
                draft.write_text(hashlib.file_digest(content, "sha256").hexdigest())
                draft.replace(entry)
            return entry.read_text()


def changed_since(files: Sequence[Path], moment_ns: int) -> Path | None:
    """A file rewritten, or a folder or link swapped, since then: it may not be what was loaded."""
    for file in map(Path.absolute, files):
        links = [path for path in (file, *file.parents) if path.is_symlink()]
        for path in (file.resolve(), file.parent.resolve(), *links):
            if path.lstat().st_ctime_ns > moment_ns:
                return path
    return None
