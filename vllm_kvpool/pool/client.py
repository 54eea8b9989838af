"""An engine's link to this host's pool server. Every call has a deadline."""

import os
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Generic, TypeVar

from vllm_kvpool.errors import PoolError, ServerGoneError, SetupError
from vllm_kvpool.log import logger
from vllm_kvpool.pool import wire
from vllm_kvpool.pool.directory import ServerFiles
from vllm_kvpool.pool.memory import Mapping, create_memory_file

QUERY_SECONDS = 1.0
TRANSFER_SECONDS = 8.0
RETRY_SECONDS = 2.0


class Session:
    """One connection, for one thread, with the memory that it shares with the server.

    Staging lives no longer than the connection, so a call that timed out cannot write into
    a later one's buffer. Gets and puts use consecutive slots of `size` bytes from its start.
    """

    def __init__(self, files: ServerFiles, staging_bytes: int = 0) -> None:
        self.staging_address = 0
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
        self._socket.settimeout(QUERY_SECONDS)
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
        self.segment_file = self._wire.receive_file()
        if self.segment_file is not None:
            self._resources.callback(os.close, self.segment_file)
        greeting = self._wire.receive()
        if greeting["version"] != wire.VERSION:
            raise SetupError(
                f"the pool server (pid {greeting['pid']}) is from another release of "
                "vllm_kvpool; stop it, or set another KVPOOL_DIR"
            )
        self.greeting = wire.Greeting(**greeting)

    def _call(self, seconds: float, operation: str, *arguments: object) -> Any:
        self._socket.settimeout(seconds)
        try:
            self._wire.send([operation, *arguments])
            reply = self._wire.receive()
        except OSError as error:
            raise PoolError(f"{operation}: {error}") from error
        if "error" in reply:
            raise PoolError(f"{operation}: {reply['error']}")
        return reply["result"]

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return list(self._call(QUERY_SECONDS, "exists", keys))

    def locate(self, keys: Sequence[str], size: int) -> list[int]:
        """Each object's offset in the segment, or `wire.ELSEWHERE`, or `wire.MISSING`."""
        return list(self._call(QUERY_SECONDS, "locate", keys, size))

    def get(self, keys: Sequence[str], size: int) -> list[bool]:
        return list(self._call(TRANSFER_SECONDS, "get", keys, size))

    def put(self, keys: Sequence[str], size: int) -> list[bool]:
        return list(self._call(TRANSFER_SECONDS, "put", keys, size))

    def remove(self, keys: Sequence[str]) -> None:
        self._call(QUERY_SECONDS, "remove", keys)

    def server_has_left(self) -> bool:
        # The server never speaks first, so anything to read is the end of the stream.
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        self._resources.close()


SessionT = TypeVar("SessionT", bound=Session)


class Link(Generic[SessionT]):
    """Keeps one thread supplied with a session. After a fault it fails fast for a while."""

    def __init__(self, purpose: str, open_session: Callable[[], SessionT]) -> None:
        self._purpose = purpose
        self._open_session = open_session
        self._session: SessionT | None = None
        self._retry_at = 0.0
        self._failing = False

    @property
    def is_resting(self) -> bool:
        """Safe to read from any thread."""
        return time.monotonic() < self._retry_at

    @contextmanager
    def session(self) -> Iterator[SessionT]:
        if self.is_resting:
            raise PoolError("the pool failed a moment ago")
        try:
            if self._session is not None and self._session.server_has_left():
                self.close()
            if self._session is None:
                self._session = self._open_session()
                if self._failing:
                    logger.info("KV pool: %s are connected again.", self._purpose)
                self._failing = False
            yield self._session
        except (PoolError, SetupError) as error:
            self.close()
            self._retry_at = time.monotonic() + RETRY_SECONDS
            if not self._failing:
                logger.warning("KV pool: %s pause until it answers (%s).", self._purpose, error)
            self._failing = True
            raise PoolError(str(error)) from error

    def refresh(self) -> None:
        """Reconnect ahead of need, and let go of a dead server's memory."""
        with suppress(PoolError), self.session():
            pass

    def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()
