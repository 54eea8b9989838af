"""Chunks with known contents, for tests of the pool that need no engine."""

import ctypes
import random

from tests.support import pools
from vllm_kvpool.pool.server.buckets import buckets_in

SIZE = 1 << 20


def buckets(disk):
    return {bucket.key: bucket for bucket in buckets_in(list(disk.glob("*/*/*-of-*")))}


def await_disk(disk, keys):
    pools.wait_until(lambda: buckets(disk).keys() >= set(keys), pause=0.1)


def contents(key):
    return random.Random(key).randbytes(SIZE)


def save(namespace, count, master=None):
    """Chunks cannot be evicted before they are on disk, so a put may have to be tried again."""
    keys = [f"{namespace}{index}" for index in range(count)]
    with pools.connect(master, SIZE) as session:
        for key in keys:
            ctypes.memmove(session.staging_address, contents(key), SIZE)
            pools.wait_until(lambda key=key: all(session.put([key], SIZE)), pause=0.05)
    return keys


def intact(keys, master=None):
    with pools.connect(master, len(keys) * SIZE) as session:
        found = session.get(keys, SIZE)
        data = ctypes.string_at(session.staging_address, len(keys) * SIZE)
    pieces = [data[at : at + SIZE] for at in range(0, len(data), SIZE)]
    return [ok and x == contents(key) for key, ok, x in zip(keys, found, pieces, strict=True)]
