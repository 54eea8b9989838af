"""The folder on disk to which Mooncake copies this host's chunks."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vllm_kvpool.config import Size
from vllm_kvpool.errors import SetupError
from vllm_kvpool.log import logger
from vllm_kvpool.pool.directory import make_private
from vllm_kvpool.pool.server.buckets import deal_out
from vllm_kvpool.pool.server.mooncake_client import OFFLOAD_SECONDS, Offload

MIN_SSD_BYTES = 64 << 20
MAX_DEFAULT_SSD_BYTES = 256 << 30
# Mooncake deletes its own files to keep 256 MiB free, so a full disk hovers around that.
_FULL_BELOW_BYTES = 320 << 20
_HANDOVER_SECONDS = 2
_SETTLE_SECONDS = 5


class Ssd:
    """A disk that cannot be used is a `problem`, and no reason to stop serving from memory."""

    def __init__(self, directory: Path, size: int | None, master: str | None) -> None:
        if size is not None and size < MIN_SSD_BYTES:
            raise SetupError('ssd_size must be at least 64MiB; give its unit, as in "200GiB"')
        self.directory = directory
        self.size = int(size or 0)
        self.folders: list[Path] = []
        """One for each part of the segment, or none if the disk is not in use."""
        self.problem: str | None = None
        # Apart, so that KV never leaks from one pool into another.
        self._pool = "private" if master is None else f"cluster-{master.replace(':', '-')}"

    @property
    def root(self) -> Path:
        return self.directory / "kvpool-chunks" / self._pool

    def open(self, parts: int) -> list[Offload]:
        """Claim the directory until the process ends, and divide what it holds among the parts."""
        try:
            self._claim(make_private(self.root.parent, "--ssd"))
            folders = [self.root.resolve() / f"{index}-of-{parts}" for index in range(parts)]
            for folder in folders:
                folder.mkdir(parents=True, exist_ok=True)
            former = [each for each in self.root.resolve().glob("*-of-*") if each not in folders]
            deal_out(former, folders)
            for folder in former:
                with suppress(OSError):
                    folder.rmdir()
            self._choose_size()
        except OSError as error:
            self.give_up(f"it cannot be written ({error.strerror})")
            return []
        self.folders = folders
        return [Offload(folder, self.size // parts) for folder in folders]

    def _claim(self, folder: Path) -> None:
        self._lock = FileLock(folder / "kvpool.lock", timeout=_HANDOVER_SECONDS)
        try:
            self._lock.acquire()
        except Timeout:
            raise SetupError(
                f"another pool server keeps its chunks in {self.directory}; give each its own --ssd"
            ) from None

    def _choose_size(self) -> None:
        # Our own files count as room, or the default would shrink at each restart.
        ours = sum(path.stat().st_size for path in self.root.glob("*-of-*/*.bucket"))
        room = shutil.disk_usage(self.root).free + ours
        self.size = self.size or max(MIN_SSD_BYTES, min(room // 2, MAX_DEFAULT_SSD_BYTES))
        if self.size > room:
            spare = Size(room).human_readable()
            logger.warning("ssd_size is more than the %s that %s has.", spare, self.directory)

    def give_up(self, reason: str) -> None:
        self.folders, self.size = [], 0
        self._report(f"{reason}, and is not used until a restart")

    def check(self) -> None:
        """Mooncake tells nobody when its writes fail, so try one."""
        try:
            if shutil.disk_usage(self.root).free < _FULL_BELOW_BYTES:
                self._report("its disk is full, so it keeps fewer chunks or none")
                return
            for folder in self.folders:
                with tempfile.TemporaryFile(dir=folder) as probe:
                    probe.write(bytes(4096))
        except OSError as error:
            self._report(f"it cannot be written ({error.strerror})")
        else:
            self._report(None)

    def _report(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            logger.warning("SSD %s: %s. Serving from memory goes on.", self.directory, problem)
        elif self.problem and not problem:
            logger.info("SSD %s is in order again.", self.directory)
        self.problem = problem

    def settle(self) -> None:
        """Wait, within a limit, for a round of Mooncake's copying that finds nothing to write."""
        deadline, changed = time.monotonic() + _SETTLE_SECONDS, None
        with suppress(OSError):
            while time.monotonic() < deadline:
                before, changed = changed, [os.stat(each).st_mtime_ns for each in self.folders]
                if changed == before:
                    return
                time.sleep(1.6 * OFFLOAD_SECONDS)
