"""Keeping Mooncake, which has no authentication and listens on every interface, out of reach."""

import ctypes
import fcntl
import ipaddress
import os
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from vllm_kvpool.errors import PoolError

LOOPBACK = "127.0.0.1"
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def _unshare_network(with_user_namespace: bool) -> None:
    user, group = os.geteuid(), os.getegid()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if with_user_namespace else 0)):
        raise OSError(ctypes.get_errno(), "unshare")
    if with_user_namespace:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # Under gVisor loopback is up already, so what counts is whether it works.
    with socket.socket() as control, suppress(OSError):
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    with socket.create_server((LOOPBACK, 0)) as listener:
        socket.create_connection(listener.getsockname(), timeout=2).close()


def enter_private_network() -> bool:
    """Move to an empty network namespace, if the host allows it. Call before any thread starts."""
    for with_user_namespace in (False, True):
        # Tried in a child first: some hosts grant the namespace, but not the means to set it up.
        if (child := os.fork()) == 0:
            try:
                _unshare_network(with_user_namespace)
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1] == 0:
            _unshare_network(with_user_namespace)
            return True
    return False


def confine_listeners_to_loopback() -> None:
    ports = set()
    for listener in psutil.Process().net_connections("tcp"):
        if listener.status == psutil.CONN_LISTEN:
            ports.add(listener.laddr.port)
            with socket.fromfd(listener.fd, listener.family, listener.type) as duplicate:
                duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr and each.laddr.port in ports:
            peer = ipaddress.ip_address(each.raddr.ip.removeprefix("::ffff:"))
            if not peer.is_loopback:
                raise PoolError(f"{peer} connected to Mooncake before its ports were confined")


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def own_address_toward(master: tuple[str, int], seconds: float = 2) -> str:
    """Check that the master listens, and return the address by which it sees this host."""
    try:
        with socket.create_connection(master, timeout=seconds) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        raise PoolError(f"no Mooncake master answers at {master[0]}:{master[1]}: {error}") from None
