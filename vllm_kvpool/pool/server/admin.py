"""The server's side of `kvpool status` and `kvpool clear`."""

import time
from typing import Any

import msgspec

from vllm_kvpool.errors import PoolError
from vllm_kvpool.keys.token_database import KEY_ROOT
from vllm_kvpool.pool.server.peers import Peers
from vllm_kvpool.pool.server.report import Report, Usage
from vllm_kvpool.pool.server.store import Removal, Store


class Admin:
    def __init__(self, store: Store, peers: Peers) -> None:
        self._store = store
        self._peers = peers

    def status(self) -> Any:
        reports = self._peers.reports()
        if (usage := _usage(reports)) is not None:
            chunks = max(0, usage.objects - self._peers.count_reports_in_pool())
            usage = msgspec.structs.replace(usage, objects=chunks)
        # The rest are commands that have joined for a moment.
        hosts = [x.host for x in reports if x.host.capacity_bytes or x.engines or x.usage]
        engines = [engine for report in reports for engine in report.engines]
        models = self._peers.roster.models
        return msgspec.to_builtins(
            {"usage": usage, "hosts": hosts, "engines": engines, "models": models}
        )

    def clear(self, prefixes: list[str]) -> int:
        """Remove the keys that start with any of these, and return how many there were."""
        if not all(prefix.startswith(KEY_ROOT) for prefix in prefixes):
            raise PoolError(f"only keys under {KEY_ROOT} can be cleared")
        try:
            # Somebody else's master may hold the keys of other programs.
            if KEY_ROOT in prefixes and _usage(self._peers.reports()) is not None:
                reports = self._peers.count_reports_in_pool()
                return max(0, self._store.clear(None) - reports)
            return self._store.clear(prefixes)
        finally:  # A master that is too slow to confirm still carries it out.
            self._peers.announce_now(Removal(time.time(), prefixes=tuple(prefixes)))


def _usage(reports: list[Report]) -> Usage | None:
    return next((report.usage for report in reports if report.usage), None)
