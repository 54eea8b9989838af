"""The bounds on a load over TCP: moving its bytes within this host, and nothing else."""

import operator
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from unittest import mock

import numpy as np

from benchmarks.pools import OWNERS
from vllm_kvpool.config import PoolSettings
from vllm_kvpool.pool.directory import resolve_address
from vllm_kvpool.pool.network import LOOPBACK
from vllm_kvpool.pool.server.mooncake_client import OK, MooncakeClient

type Move = Callable[[int], object]
"""Moves so many bytes into host memory."""

_OBJECT_BYTES = 8 << 20
_CLIENTS, _SOCKETS = OWNERS, 4 * OWNERS


@contextmanager
def plain_sockets(most_bytes: int) -> Iterator[Move]:
    source, target = np.ones((2, _SOCKETS, most_bytes // _SOCKETS), np.uint8)
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        senders = [socket.create_connection(listener.getsockname()) for _ in source]
        receivers = [listener.accept()[0] for _ in target]
        for each in senders + receivers:
            stack.enter_context(each)
        threads = stack.enter_context(ThreadPoolExecutor(2 * _SOCKETS))

        def move(size: int) -> None:
            share = size // _SOCKETS
            sends = (partial(s.sendall, x[:share]) for s, x in zip(senders, source, strict=True))
            receipts = (
                partial(r.recv_into, x, share, socket.MSG_WAITALL)
                for r, x in zip(receivers, target, strict=True)
            )
            list(threads.map(operator.call, [*sends, *receipts]))

        yield move


@contextmanager
def bare_mooncake(master: str, most_bytes: int) -> Iterator[Move]:
    """From that master's owners, with one call for each client."""
    objects = np.ones((-(-most_bytes // _OBJECT_BYTES), _OBJECT_BYTES), np.uint8)
    addresses = [each.ctypes.data for each in objects]
    # A client sets Mooncake's variables, which a later peer must not inherit.
    with mock.patch.dict(os.environ), ExitStack() as stack:
        join = partial(MooncakeClient, PoolSettings(), LOOPBACK, resolve_address(master))
        clients = [stack.enter_context(closing(join())) for _ in range(_CLIENTS)]
        threads = stack.enter_context(ThreadPoolExecutor(_CLIENTS))

        def on_all(call: Callable[..., list[int]], success: int, size: int) -> None:
            chosen = addresses[: -(-size // _OBJECT_BYTES)]
            shares = [chosen[first::_CLIENTS] for first in range(_CLIENTS)]
            keys = [[f"bare/{address}" for address in share] for share in shares]
            results = threads.map(call, clients, keys, shares, [_OBJECT_BYTES] * _CLIENTS)
            assert {result for share in results for result in share} == {success}

        on_all(MooncakeClient.put, OK, most_bytes)
        yield partial(on_all, MooncakeClient.get, _OBJECT_BYTES)
