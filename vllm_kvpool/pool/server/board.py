"""How a cluster's servers hear of each other: each keeps a report in the pool itself.

That needs no port of ours, and works with any master. Mooncake cannot list keys, so the reports
go by a fixed set of them. Two servers may pick the same one; the loser sees that and moves.
"""

import random
import threading
import time
import zlib
from typing import NamedTuple

import msgspec

from vllm_kvpool.errors import PoolError
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.server.report import Report
from vllm_kvpool.pool.server.scratch import Scratch
from vllm_kvpool.pool.server.store import Store

ROUND_SECONDS = 2
_SILENT_SECONDS = 10
_SLOTS = [f"kvpool-reports/{wire.VERSION}/{index}" for index in range(1024)]
_MAX_REPORT_BYTES = 4 << 20


class _Seen(NamedTuple):
    report: Report
    since: float
    """On our own clock, so that the hosts' clocks need not agree."""

    @property
    def is_stale(self) -> bool:
        return self.since < time.monotonic() - _SILENT_SECONDS


class Board:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._scratch = Scratch(store, _MAX_REPORT_BYTES)
        self._lock = threading.Lock()
        self._slot: str | None = None
        self._seen: dict[str, _Seen] = {}

    @property
    def others(self) -> list[Report]:
        """Remembered for a while, since a report is absent as it is replaced."""
        return [seen.report for seen in self._seen.copy().values() if not seen.is_stale]

    def taken_slots(self) -> list[str]:
        taken = self._store.exists(_SLOTS)
        return [slot for slot, is_taken in zip(_SLOTS, taken, strict=True) if is_taken]

    def exchange(self, own: Report) -> None:
        """Read all other reports, and replace ours."""
        with self._lock:
            taken = self.taken_slots()
            for slot in taken:
                if (report := self._read(slot)) is not None:
                    self._take_note(slot, report, own.server)
            self._seen = {name: seen for name, seen in self._seen.items() if not seen.is_stale}
            self._slot = self._slot or random.choice(list({*_SLOTS} - {*taken}) or _SLOTS)
            self._scratch.replace(self._slot, zlib.compress(msgspec.msgpack.encode(own)))

    def _read(self, slot: str) -> Report | None:
        try:
            data = self._scratch.read(slot)
            return msgspec.msgpack.decode(zlib.decompress(data), type=Report) if data else None
        except (zlib.error, msgspec.DecodeError):
            self._store.forget([slot])
        except PoolError:
            pass  # Its host is silent, and the master will drop it.
        return None

    def _take_note(self, slot: str, report: Report, own_server: str) -> None:
        if report.server == own_server:
            if slot != (kept := self._slot or slot):
                self._store.forget([slot])  # From an earlier run.
            self._slot = kept
            return
        if slot == self._slot:
            self._slot = None
        seen = self._seen.get(report.server)
        if seen is None or seen.report.at < report.at:
            self._seen[report.server] = _Seen(report, time.monotonic())
        elif seen.is_stale:
            self._store.forget([slot])
