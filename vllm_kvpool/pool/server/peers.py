"""What a pool's servers tell each other: their state, and what to remove from their disks."""

import os
import socket
import time
from collections import deque
from contextlib import suppress

from vllm_kvpool.background import Lane
from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool.server.board import ROUND_SECONDS, Board
from vllm_kvpool.pool.server.janitor import Janitor
from vllm_kvpool.pool.server.master import Master
from vllm_kvpool.pool.server.report import Disk, Host, Report
from vllm_kvpool.pool.server.roster import Roster
from vllm_kvpool.pool.server.ssd import Ssd
from vllm_kvpool.pool.server.store import Removal, Store

_SECOND_LOOK_SECONDS = 0.05
_MAX_REMOVALS = 64
_REMOVAL_SECONDS = 60


class Peers:
    def __init__(
        self, name: str, store: Store, master: Master | None, ssd: Ssd | None, is_cluster: bool
    ) -> None:
        self._server = f"{socket.gethostname()}/{store.address}/{name}"
        self._store = store
        self._master = master
        self._ssd = ssd
        in_use = ssd if ssd is not None and ssd.folders else None
        self.roster = Roster(in_use.root / "models.json" if in_use else None)
        self._janitor = Janitor(in_use, store) if in_use else None
        self._removals: deque[Removal] = deque(maxlen=_MAX_REMOVALS)
        self._heard_removals: set[Removal] = set()
        store.on_removal = self._announce
        self._board = Board(store) if is_cluster else None
        if is_cluster:
            self._confer()
            time.sleep(_SECOND_LOOK_SECONDS)  # For a report that was just being replaced.
            self._confer()
        self._lane = Lane("kvpool-board", self._confer, seconds=ROUND_SECONDS)

    def _announce(self, removal: Removal) -> None:
        """To every disk of the pool."""
        self._removals.append(removal)
        if self._janitor is not None:
            self._janitor.discard(removal)

    def announce_now(self, removal: Removal) -> None:
        """Returns once the other servers can see it, and this one's disk has carried it out."""
        self._announce(removal)
        self._confer()
        if self._janitor is not None:
            self._janitor.drain()

    def _confer(self) -> None:
        if self._board is None:
            return
        with suppress(PoolError):
            self._board.exchange(self._report())
        others = self._board.others
        for report in others:
            self.roster.learn(report.models)
        removals = {removal for report in others for removal in report.removals}
        if self._janitor is not None:
            for removal in removals - self._heard_removals:
                self._janitor.discard(removal)
        self._heard_removals = removals

    def _report(self) -> Report:
        now, ssd, segment = time.time(), self._ssd, self._store.segment
        disk = Disk(str(ssd.directory), ssd.size, ssd.problem) if ssd else None
        size = segment.size if segment else 0
        return Report(
            self._server,
            now,
            Host(socket.gethostname(), self._store.address, os.getpid(), size, disk),
            self._master.usage() if self._master else None,
            self.roster.engines,
            self.roster.models,
            [each for each in self._removals.copy() if each.at > now - _REMOVAL_SECONDS],
        )

    def reports(self) -> list[Report]:
        """This server's, then the others'."""
        return [self._report(), *(self._board.others if self._board else ())]

    def count_reports_in_pool(self) -> int:
        return len(self._board.taken_slots()) if self._board else 0

    def close(self) -> None:
        self._lane.close()
        if self._janitor is not None:
            self._janitor.close()
