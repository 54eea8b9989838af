"""The pool server's side of its conversations with engines."""

import dataclasses
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

from vllm_kvpool.errors import PoolError
from vllm_kvpool.log import logger
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.server.admin import Admin
from vllm_kvpool.pool.server.peers import Peers
from vllm_kvpool.pool.server.prefetch import Prefetcher
from vllm_kvpool.pool.server.report import Engine
from vllm_kvpool.pool.server.roster import Roster
from vllm_kvpool.pool.server.staging import Staging
from vllm_kvpool.pool.server.store import Store

_CLOSE_SECONDS = 1.5


class _Caller:
    """Who is at the other end of a connection, if it has said so."""

    def __init__(self, store: Store, roster: Roster) -> None:
        self._store = store
        self._roster = roster
        self._engine: Engine | None = None

    def introduce(self, description: object) -> None:
        self.leave()
        self._engine = self._roster.enter(description)

    def exists(self, keys: list[str]) -> list[bool]:
        found = self._store.exists(keys)
        if (engine := self._engine) and keys and keys[0].startswith(engine.namespace):
            engine.keys_asked += len(keys)
            engine.keys_found += sum(found)
            self._store.places.foresee(list(itertools.compress(keys, found)))
        return found

    def count_misses(self, keys: int) -> None:
        if self._engine:
            self._engine.keys_asked += keys

    def leave(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            self._roster.leave(engine)


def _patiently(conversation: wire.Wire, work: Callable[..., object], *arguments: object) -> object:
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(work, *arguments)
        while not wait([future], wire.BEAT_SECONDS).done:
            conversation.beat()
    return future.result()


class Engines:
    """The open connections, each served by a thread. A killed engine's close with it."""

    def __init__(self, store: Store, peers: Peers, on_demand: bool, ssd: str | None) -> None:
        self._admin = Admin(store, peers)
        self._roster = peers.roster
        self._store = store
        self._prefetcher = Prefetcher(store)
        sizes = (store.segment.size, store.segment.part_size) if store.segment else (0, 0)
        has_ring = bool(store.segment and store.segment.ring_size)
        self._greeting = wire.Greeting(wire.VERSION, os.getpid(), on_demand, ssd, has_ring, *sizes)
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._last_seen = time.monotonic()

    def admit(self, connection: socket.socket) -> None:
        thread = threading.Thread(target=self._attend, args=(connection,), daemon=True)
        self._threads[connection] = thread
        thread.start()

    def idle_seconds(self) -> float:
        return 0 if self._threads else time.monotonic() - self._last_seen

    def _attend(self, connection: socket.socket) -> None:
        conversation = wire.Wire(connection)
        store, staging = self._store, None
        caller = _Caller(self._store, self._roster)
        operation = None
        try:
            operations: dict[str, Callable[..., object]] = {
                "introduce": caller.introduce,
                "status": partial(_patiently, conversation, self._admin.status),
                "clear": partial(_patiently, conversation, self._admin.clear),
                "exists": caller.exists,
                "count_misses": caller.count_misses,
                "locate": self._prefetcher.locate,
                "remove": self._prefetcher.remove,
                "prefetch": self._prefetcher.prefetch,
                "is_near": self._prefetcher.is_near,
                "refresh": self._store.recency.refresh,
            }
            if (file := conversation.receive_file()) is not None:
                staging = Staging(store, file, conversation.beat)
            for shared in (store.segment, store.key_filter):
                conversation.send_file(shared.file if shared else None)
            if staging is not None:
                store.attach(staging.memory)
                operations["get"] = partial(staging.start, store.readers, self._prefetcher.get)
                operations["put"] = partial(staging.start, store.writers, store.put)
                operations["finish"] = staging.finish
            conversation.send(dataclasses.asdict(self._greeting))
            while True:
                operation, *arguments = conversation.receive()
                result = operations[operation](*arguments)
                if operation not in ("get", "put"):
                    conversation.send({"result": result})
        except PoolError as error:
            logger.warning("%s", error)
            with suppress(OSError):
                conversation.send({"error": str(error)})
        except OSError:
            pass  # The engine has gone.
        finally:
            conversation.close()
            caller.leave()
            if staging is not None:
                staging.close()
            if operation != "status":  # Watching a pool is no reason to keep it.
                self._last_seen = time.monotonic()
            del self._threads[connection]

    def close(self) -> None:
        """End the conversations first: a call into a closed Mooncake client crashes."""
        deadline = time.monotonic() + _CLOSE_SECONDS
        for connection, thread in list(self._threads.items()):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join(max(0, deadline - time.monotonic()))
        self._prefetcher.close()
