"""The pool server's side of its conversations with engines."""

import dataclasses
import functools
import itertools
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from vllm_kvpool.errors import PoolError
from vllm_kvpool.log import logger
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.memory import Mapping
from vllm_kvpool.pool.server.admin import Admin
from vllm_kvpool.pool.server.peers import Peers
from vllm_kvpool.pool.server.prefetch import Prefetcher
from vllm_kvpool.pool.server.report import Engine
from vllm_kvpool.pool.server.roster import Roster
from vllm_kvpool.pool.server.store import Beat, Store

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

    def leave(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            self._roster.leave(engine)


class _Transfers:
    """A connection's gets and puts, and the staging that they use."""

    def __init__(self, store: Store, file: int, beat: Beat) -> None:
        self._store = store
        self._beat = beat
        self._staging = Mapping.adopt(file)
        self._threads = ThreadPoolExecutor(store.width)
        self._unfinished: deque[Future[list[bool]]] = deque()
        store.attach(self._staging)

    def start(self, move: Callable[..., list[bool]], *arguments: object) -> None:
        self._unfinished.append(self._threads.submit(move, self._staging, self._beat, *arguments))

    def finish(self) -> list[bool]:
        has_moved = self._unfinished[0].result()
        self._unfinished.popleft()
        return has_moved

    def close(self) -> None:
        self._threads.shutdown()  # With the connection closed, each ends at its next beat.
        self._store.detach(self._staging)
        # After a failed transfer Mooncake may still write, at any later time.
        has_failed = any(each.exception() for each in self._unfinished)
        self._staging.set_aside() if has_failed else self._staging.close()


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
        transfers = None
        caller = _Caller(self._store, self._roster)
        operation = None
        try:
            operations: dict[str, Callable[..., object]] = {
                "introduce": caller.introduce,
                "status": functools.partial(_patiently, conversation, self._admin.status),
                "clear": functools.partial(_patiently, conversation, self._admin.clear),
                "exists": caller.exists,
                "locate": self._prefetcher.locate,
                "remove": self._prefetcher.remove,
                "prefetch": self._prefetcher.prefetch,
                "is_near": self._prefetcher.is_near,
                "refresh": self._store.recency.refresh,
            }
            if (file := conversation.receive_file()) is not None:
                transfers = _Transfers(self._store, file, conversation.beat)
                operations["get"] = functools.partial(transfers.start, self._prefetcher.get)
                operations["put"] = functools.partial(transfers.start, self._store.put)
                operations["finish"] = transfers.finish
            conversation.send_file(self._store.segment.file if self._store.segment else None)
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
            if transfers is not None:
                transfers.close()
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
