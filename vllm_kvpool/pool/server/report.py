"""What a pool server tells `kvpool status`, and the other servers of its cluster."""

from msgspec import Struct

from vllm_kvpool.pool.server.store import Removal


class Engine(Struct):
    """All but the counts is the engine's own description."""

    host: str
    pid: int
    models: list[str]
    cache_prefix: str
    namespace: str
    facts: dict[str, str]
    connections: int = 0
    keys_asked: int = 0
    keys_found: int = 0


class Usage(Struct):
    """Of the whole pool, as its master counts it."""

    objects: int
    memory_bytes: int
    ssd_bytes: int
    evicted_objects: int
    evicted_bytes: int


class Disk(Struct):
    directory: str
    capacity_bytes: int
    problem: str | None


class Host(Struct):
    name: str
    address: str
    pid: int
    capacity_bytes: int
    ssd: Disk | None


class Report(Struct):
    server: str
    """The same from one run of a server to the next."""
    at: float
    host: Host
    usage: Usage | None
    """From the server that runs the master."""
    engines: list[Engine]
    models: dict[str, list[str]]
    removals: list[Removal]
