"""The private directory through which one user's engines find their pool server."""

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_kvpool.config import pool_directory_path
from vllm_kvpool.errors import PoolError, SetupError


def make_private(path: Path, setting: str) -> Path:
    """Create a directory, or check that nobody else can have planted anything in it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status, link_owner = path.stat(), path.lstat().st_uid
    if status.st_uid != os.geteuid() or link_owner not in (0, os.geteuid()):
        raise SetupError(f"{path} belongs to another user; set {setting} to one of your own")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise SetupError(f"other users can write to {path}; chmod 700 it, or set {setting}")
    return path.resolve()


def private_directory() -> Path:
    path = pool_directory_path()
    try:
        return make_private(path, "KVPOOL_DIR")
    except OSError as error:
        raise SetupError(f"cannot use {path} as KVPOOL_DIR: {error.strerror}") from error


def digests_directory() -> Path:
    return private_directory() / "digests"


def resolve_address(address: str) -> tuple[str, int]:
    host, port = address.rsplit(":", 1)
    try:
        return socket.gethostbyname(host), int(port)
    except (OSError, UnicodeError) as error:
        raise PoolError(f"cannot resolve the master's host {host!r}: {error}") from error


class ServerFiles:
    """One server's files. Each cluster has its own, so private KV never leaks into one."""

    def __init__(self, master_address: str | None, directory: Path | None = None) -> None:
        name = "local"
        if master_address is not None:
            name = "cluster-{}-{}".format(*resolve_address(master_address))
        self.directory = directory = directory or private_directory()
        self.socket = directory / f"{name}.sock"
        self.log = directory / f"{name}.log"
        self.running_lock = directory / f"{name}.lock"
        self.starting_lock = directory / f"{name}.starting"

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """A name for the socket that fits the kernel's 108 bytes, however deep the directory."""
        directory = os.open(self.socket.parent, os.O_PATH)
        try:
            yield f"/proc/self/fd/{directory}/{self.socket.name}"
        finally:
            os.close(directory)
