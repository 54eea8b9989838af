"""What engines and the pool server say to each other over the Unix socket.

The engine opens with its staging file, if any, and the server answers with the files of its segment
and its key filter, if any, and a `Greeting`. Then each request is a JSON line
`[operation, *arguments]`, and each reply a JSON line `{"result": ...}`, or `{"error": ...}`, which
ends the conversation. `get` and `put` have no reply: several may be under way, and `finish` has the
reply of the oldest. While one goes on, the server sends `{}` now and then, since an engine takes
silence for a fault.
"""

import json
import os
import socket
import threading
import time
from dataclasses import dataclass
from typing import Any

VERSION = 5

BEAT_SECONDS = 0.1

# Answers of `locate` that are not offsets into the segment.
ELSEWHERE = -1
MISSING = -2
ON_DISK = -3


@dataclass(frozen=True)
class Greeting:
    version: int
    pid: int
    on_demand: bool
    """It exits when idle, so engines may start it again. Otherwise that is up to the operator."""
    ssd: str | None
    prefetches: bool
    pool_bytes: int
    part_bytes: int
    """The segment is made of such parts, each of which fills from its start."""


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._lines = connection.makefile("rb")
        self._last_line_at = 0.0
        self._sending = threading.Lock()  # Transfers beat from their own threads.

    def send_file(self, file: int | None) -> None:
        socket.send_fds(self._socket, [b"f"], [] if file is None else [file])

    def receive_file(self) -> int | None:
        """Only valid before the first `receive`, which reads ahead."""
        _, files, _, _ = socket.recv_fds(self._socket, 1, 1)
        for file in files:
            os.set_inheritable(file, False)  # Or a child would keep a dead pool's memory.
        return files[0] if files else None

    def send(self, message: object) -> None:
        with self._sending:
            self._socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def beat(self) -> None:
        """Show that the reply is on its way, if the other side has waited for a while."""
        if time.monotonic() - self._last_line_at > BEAT_SECONDS:
            self._last_line_at = time.monotonic()
            self.send({})

    def receive(self) -> Any:
        line = self._lines.readline()
        self._last_line_at = time.monotonic()
        if not line.endswith(b"\n"):
            raise ConnectionError("the connection was closed")
        return json.loads(line)

    def close(self) -> None:
        self._lines.close()
        self._socket.close()
