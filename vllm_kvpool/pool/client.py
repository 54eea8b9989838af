"""An engine's calls to this host's pool server. Every call has a deadline."""

import math
import os
import select
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal

from vllm_kvpool.errors import PoolError, ServerGoneError, SetupError
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.key_filter import KeyFilter
from vllm_kvpool.pool.memory import Mapping, create_memory_file

SILENCE_SECONDS = 0.8


class Session:
    """One connection, for one thread, with the memory that it shares with the server.

    Staging lives no longer than the connection, so a call that timed out cannot write into
    a later one's buffer. It is divided into slots of `size` bytes, by default used in order.
    """

    def __init__(self, files: ServerFiles, staging_bytes: int = 0) -> None:
        self.staging_address, self.staging_bytes = 0, staging_bytes
        self.key_filter: KeyFilter | None = None
        self.deadline = math.inf
        """On the monotonic clock. Later than that, even a server that answers has failed."""
        self.transfers = 0
        """Gets and puts that are yet to be finished."""
        with ExitStack() as self._resources:
            try:
                self._open(files, staging_bytes)
            except (ConnectionRefusedError, FileNotFoundError) as error:
                raise ServerGoneError(f"no pool server runs at {files.socket}") from error
            except OSError as error:
                raise PoolError(f"no pool server answers at {files.socket}: {error}") from error
            self._resources = self._resources.pop_all()

    def _open(self, files: ServerFiles, staging_bytes: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._wire = wire.Wire(self._socket)
        self._resources.callback(self._wire.close)
        self._socket.settimeout(SILENCE_SECONDS)
        with files.socket_address() as address:
            self._socket.connect(address)
        staging_file = None
        if staging_bytes:
            staging_file = create_memory_file("kvpool-staging", staging_bytes)
            self._resources.callback(os.close, staging_file)
            staging = Mapping(staging_file)
            self._resources.callback(staging.close)
            self.staging_address = staging.address
        self._wire.send_file(staging_file)
        self.segment_file = self._receive_file()
        if (file := self._receive_file()) is not None:
            self.key_filter = KeyFilter(file)
        greeting = self._wire.receive()
        if "error" in greeting:
            raise PoolError(greeting["error"])
        if greeting["version"] != wire.VERSION:
            raise SetupError(
                f"the pool server (pid {greeting['pid']}) is from another release of "
                "vllm_kvpool; stop it, or set another KVPOOL_DIR"
            )
        self.greeting = wire.Greeting(**greeting)

    def _receive_file(self) -> int | None:
        if (file := self._wire.receive_file()) is not None:
            self._resources.callback(os.close, file)
        return file

    def _send(self, operation: str, *arguments: object) -> None:
        try:
            self._wire.send([operation, *arguments])
        except OSError as error:
            raise PoolError(f"{operation}: {error}") from error

    def _call(self, operation: str, *arguments: object) -> Any:
        self._send(operation, *arguments)
        try:
            reply = None
            while not reply:
                reply = self._wire.receive()
                if time.monotonic() > self.deadline:
                    raise PoolError(f"{operation}: too slow")
        except OSError as error:
            raise PoolError(f"{operation}: {error}") from error
        if "error" in reply:
            raise PoolError(f"{operation}: {reply['error']}")
        return reply["result"]

    def probe(self) -> None:
        """Close the session and raise unless the master answers too."""
        try:
            self.exists(["kvpool-probe"])
        except BaseException:
            self.close()
            raise

    def introduce(self, description: dict[str, Any]) -> None:
        """Tell `kvpool status` and `clear` whose lookups this connection carries from now on.

        It has `models` (names), `cache_prefix`, `namespace` (how the engine's keys start) and
        `facts` (text by field name, equal in engines that share).
        """
        self._call("introduce", description | {"host": socket.gethostname(), "pid": os.getpid()})

    def status(self) -> dict[str, Any]:
        return dict(self._call("status"))

    def clear(self, prefixes: Sequence[str]) -> int:
        """Remove the keys that start with any of these, from all of the pool, and count them."""
        return int(self._call("clear", prefixes))

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return list(self._call("exists", keys))

    def count_misses(self, keys: int) -> None:
        """For `kvpool status`: the key filter has spared a lookup of so many."""
        self._call("count_misses", keys)

    def locate(self, keys: Sequence[str], size: int) -> list[int]:
        """Each object's offset in the segment, or `wire.ELSEWHERE`, `ON_DISK` or `MISSING`."""
        return list(self._call("locate", keys, size))

    def prefetch(self, keys: Sequence[str]) -> None:
        """Have those on other hosts or on disk brought here, in this order, in the background."""
        self._call("prefetch", keys)

    def is_near(self, keys: Sequence[str]) -> list[bool]:
        """Whether each is in this host's memory."""
        return list(self._call("is_near", keys))

    def start(
        self, operation: Literal["get", "put"], keys: Sequence[str], size: int, slots: Sequence[int]
    ) -> None:
        """The slots are the server's until the transfer is finished."""
        self.transfers += 1
        self._send(operation, keys, size, list(slots or range(len(keys))))

    def finish(self) -> list[bool]:
        """Wait for the oldest transfer. False for a key that is missing, or has no room."""
        has_moved = list(self._call("finish"))
        self.transfers -= 1
        return has_moved

    def get(self, keys: Sequence[str], size: int, slots: Sequence[int] = ()) -> list[bool]:
        self.start("get", keys, size, slots)
        return self.finish()

    def put(self, keys: Sequence[str], size: int, slots: Sequence[int] = ()) -> list[bool]:
        self.start("put", keys, size, slots)
        return self.finish()

    def remove(self, keys: Sequence[str]) -> None:
        self._call("remove", keys)

    def refresh(self, prefixes: Sequence[Sequence[str]]) -> None:
        """Have these prefixes evicted last, and each from its tail."""
        self._call("refresh", prefixes)

    def server_has_left(self) -> bool:
        # The server never speaks first, so anything to read is the end of the stream.
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        self.key_filter = None
        self._resources.close()
