"""Results as Markdown."""

from benchmarks.serving.contenders import TITLES
from benchmarks.serving.results import Latency, Measurement, Results

WORKLOAD_TITLES = {
    "conversations": "Multi-turn conversations",
    "trace": "Trace replay",
    "unique": "Nothing repeats",
    "paced": "Nothing repeats, at fixed times",
}


def _milliseconds(latency: Latency | None) -> str:
    if latency is None:
        return "-"
    return f"{latency.mean:,.1f} / {latency.median:,.1f} / {latency.p95:,.1f}"


def cells(row: Measurement) -> dict[str, str]:
    means = [f"{each.mean:,.1f}" if each else "-" for each in row.first_token_ms_by_round]
    return {
        "First token, ms": _milliseconds(row.first_token_ms),
        "Its mean in each round": ", ".join(means),
        "Inter-token, ms": _milliseconds(row.inter_token_ms),
        "Requests/s": f"{row.requests_per_second:.2f}",
        "Answer tokens/s": f"{row.answer_tokens_per_second:.1f}",
        "Cached": "-" if row.cached_share is None else f"{row.cached_share:.1%}",
        "Failed": f"{row.failed} of {row.requests}",
    }


def markdown(results: Results) -> str:
    lines = [f"- {name}: {value}" for name, value in results.setup.items()]
    lines += ["", "Times are mean / median / 95th percentile."]
    for workload, rows in results.by_workload().items():
        table = [
            ({"Clients": str(row.clients)} if row.clients else {})
            | {"Contender": TITLES[row.contender]}
            | cells(row)
            for row in rows
        ]
        lines += ["", f"## {WORKLOAD_TITLES[workload]}", "", f"| {' | '.join(table[0])} |"]
        lines += ["|---" * len(table[0]) + "|"]
        lines += [f"| {' | '.join(row.values())} |" for row in table]
    return "\n".join(lines) + "\n"
