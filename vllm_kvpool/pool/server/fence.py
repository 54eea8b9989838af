"""Keeping other users from Mooncake's ports on a host that grants no network namespace.

Every TCP socket of the server and its master signs its packets with one random key (RFC 2385), and
the kernel drops unsigned ones. So a stranger can neither call them nor pose as one of them.
Mooncake has no hook for setting up its sockets, so a seccomp filter hands each `socket` call to a
helper. That is a process, since Mooncake makes some of these calls while it holds the GIL.
"""

import ctypes
import errno
import fcntl
import os
import platform
import signal
import socket
import struct
from contextlib import suppress

from vllm_kvpool.errors import PoolError, SetupError

_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_SYS_SOCKET, _SYS_SECCOMP = 41, 317
_SET_MODE_FILTER, _FLAG_SPEC_ALLOW, _FLAG_NEW_LISTENER = 1, 4, 8
_NOTIF_RECV, _NOTIF_SEND, _NOTIF_ADDFD = 0xC0502100, 0xC0182101, 0x40182103
_NOTIFICATION = struct.Struct("Q24xi4xi4xi28x")  # Its id, and the call's three arguments.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
# Classic BPF: an instruction is (code, skip if true, skip if false, operand).
_FILTER = (
    (_LOAD, 0, 0, 0),  # The call's number.
    (_JUMP_IF_EQUAL, 0, 4, _SYS_SOCKET),
    (_LOAD, 0, 0, 16),  # Its first argument.
    (_JUMP_IF_EQUAL, 1, 0, socket.AF_INET),
    (_JUMP_IF_EQUAL, 0, 1, socket.AF_INET6),
    (_RETURN, 0, 0, 0x7FC00000),  # Ask the helper.
    (_RETURN, 0, 0, 0x7FFF0000),  # Allow.
)
_TCP_MD5SIG_EXT, _MD5SIG_FLAG_PREFIX = 32, 1
# With a prefix of no bits, these stand for every peer. An IPv6 socket has IPv4 peers too.
_ANY_PEER = {socket.AF_INET: [b""], socket.AF_INET6: [b"", bytes(10) + b"\xff\xff"]}


class Fence:
    """Around this process and its later children. Create it before any thread starts."""

    def __init__(self) -> None:
        server, (ours, theirs) = os.getpid(), socket.socketpair()
        self._helper = os.fork()
        if self._helper == 0:
            try:
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, signal.SIG_IGN)  # They are for the server.
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                if os.getppid() == server:
                    _make_sockets(socket.recv_fds(theirs, 1, 1)[1][0])
            finally:
                os._exit(1)
        try:
            with ours, theirs:
                calls = _divert_socket_calls()
                socket.send_fds(ours, [b"f"], [calls])
                os.close(calls)  # Without the helper, `socket` then fails and does not hang.
            socket.socket().close()
        except OSError as error:
            raise SetupError(
                "cannot keep other users out of the pool: this host allows neither a network "
                f"namespace nor signed sockets ({error.strerror}). To let them in, run "
                "`kvpool serve --listen 127.0.0.1:50051`, and give engines that address as "
                "master_server_address"
            ) from error

    def check(self) -> None:
        if os.waitpid(self._helper, os.WNOHANG)[0]:
            raise PoolError("the helper that makes the pool's sockets has ended")


def _divert_socket_calls() -> int:
    """Return the file on which this process's calls for IP sockets now wait for an answer."""
    if platform.machine() != "x86_64":
        raise OSError(errno.ENOSYS, "they need x86-64")
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in _FILTER))
    program = struct.pack("HP", len(_FILTER), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    flags = _FLAG_NEW_LISTENER | _FLAG_SPEC_ALLOW
    calls: int = libc.syscall(_SYS_SECCOMP, _SET_MODE_FILTER, flags, program)
    if calls < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return calls


def _make_sockets(calls: int) -> None:
    key = os.urandom(32)
    while True:
        with suppress(FileNotFoundError, InterruptedError):  # A signal has ended the call.
            fcntl.ioctl(calls, _NOTIF_RECV, notification := bytearray(_NOTIFICATION.size))
            call, family, kind, protocol = _NOTIFICATION.unpack(notification)
            try:
                with socket.socket(family, kind, protocol) as made:
                    _secure(made, key)
                    request = struct.pack("Q4I", call, 0, made.fileno(), 0, kind & os.O_CLOEXEC)
                    answer = fcntl.ioctl(calls, _NOTIF_ADDFD, bytearray(request)), 0
            except OSError as error:
                answer = 0, -(error.errno or errno.EINVAL)
            fcntl.ioctl(calls, _NOTIF_SEND, struct.pack("QqiI", call, *answer, 0))


def _secure(made: socket.socket, key: bytes) -> None:
    made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    if made.type == socket.SOCK_STREAM:
        for peer in _ANY_PEER[made.family]:
            address = struct.pack("H6x120s", made.family, peer)
            setting = struct.pack("BBH4x80s", _MD5SIG_FLAG_PREFIX, 0, len(key), key)
            made.setsockopt(socket.IPPROTO_TCP, _TCP_MD5SIG_EXT, address + setting)
