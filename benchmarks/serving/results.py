"""What a run records, as it is kept in JSON."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec


class Latency(msgspec.Struct):
    mean: float
    median: float
    p95: float


class Measurement(msgspec.Struct):
    """The figures cover the requests that were answered."""

    workload: str
    clients: int | None
    contender: str
    requests: int
    failures: dict[str, int]
    seconds: float
    first_token_ms: Latency | None
    first_token_ms_by_round: list[Latency | None]
    inter_token_ms: Latency | None
    requests_per_second: float
    answer_tokens_per_second: float
    cached_share: float | None
    engine_counters: dict[str, int]

    @property
    def failed(self) -> int:
        return Counter(self.failures).total()


class Results(msgspec.Struct):
    setup: dict[str, str]
    measurements: list[Measurement] = []

    def save(self, path: Path) -> None:
        # Renamed into place, so that a run killed here keeps its last results.
        draft = path.with_suffix(".draft")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        draft.replace(path)

    def by_workload(self) -> dict[str, list[Measurement]]:
        groups: dict[str, list[Measurement]] = {}
        for each in self.measurements:
            groups.setdefault(each.workload, []).append(each)
        return {name: sorted(rows, key=lambda m: m.clients or 0) for name, rows in groups.items()}


def merged(paths: Sequence[Path]) -> Results:
    """Join runs of one setup. A measurement that was repeated is taken from the later file."""
    setup: dict[str, str] = {}
    measurements: dict[tuple[str, int | None, str], Measurement] = {}
    for path in paths:
        results = msgspec.json.decode(path.read_bytes(), type=Results)
        for name, value in results.setup.items():
            if setup.setdefault(name, value) != value:
                raise ValueError(f"the runs differ in {name}: {setup[name]!r} and {value!r}")
        measurements |= {(m.workload, m.clients, m.contender): m for m in results.measurements}
    return Results(setup, list(measurements.values()))
