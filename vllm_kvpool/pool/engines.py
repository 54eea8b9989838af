"""The pool server's side of its conversations with engines."""

import dataclasses
import functools
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from vllm_kvpool.errors import PoolError
from vllm_kvpool.log import logger
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.memory import Mapping
from vllm_kvpool.pool.store import Store

_CLOSE_SECONDS = 1.5


class Engines:
    """The open connections, each served by a thread. A killed engine's close with it."""

    def __init__(self, store: Store, on_demand: bool) -> None:
        self._store = store
        parts = store.segment.parts if store.segment else 0
        self._greeting = wire.Greeting(wire.VERSION, os.getpid(), on_demand, parts)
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
        staging = None
        settled = True
        try:
            operations: dict[str, Callable[..., object]] = {
                "exists": self._store.exists,
                "locate": self._store.locate,
                "remove": self._store.remove,
                "refresh": self._store.recency.refresh,
            }
            if (file := conversation.receive_file()) is not None:
                staging = Mapping.adopt(file)
                self._store.attach(staging)
                operations["get"] = functools.partial(self._store.get, staging, conversation.beat)
                operations["put"] = functools.partial(self._store.put, staging, conversation.beat)
            conversation.send_file(self._store.segment.file if self._store.segment else None)
            conversation.send(dataclasses.asdict(self._greeting))
            while True:
                operation, *arguments = conversation.receive()
                settled = operation not in ("get", "put")
                result = operations[operation](*arguments)
                settled = True
                conversation.send({"result": result})
        except PoolError as error:
            logger.warning("%s", error)
            with suppress(OSError):
                conversation.send({"error": str(error)})
        except OSError:
            pass  # The engine has gone.
        finally:
            conversation.close()
            if staging is not None:
                self._store.detach(staging)
                # After a failed transfer Mooncake may still write, at any later time.
                staging.close() if settled else staging.set_aside()
            self._last_seen = time.monotonic()
            del self._threads[connection]

    def close(self) -> None:
        """End the conversations first: a call into a closed Mooncake client crashes."""
        deadline = time.monotonic() + _CLOSE_SECONDS
        for connection, thread in list(self._threads.items()):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join(max(0, deadline - time.monotonic()))
