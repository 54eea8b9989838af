"""Results as a picture: a row of bar charts for each workload."""

import math
from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.serving.contenders import TITLES
from benchmarks.serving.results import Measurement, Results
from benchmarks.serving.table import WORKLOAD_TITLES

type Metric = Callable[[Measurement], float]

_PALETTE = ["#999999", "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#dddddd"]
_COLOURS = dict(zip(TITLES, _PALETTE, strict=True))
_METRICS: dict[str, Metric] = {
    "Requests/s": lambda m: m.requests_per_second,
    "Mean first token, ms": lambda m: m.first_token_ms.mean if m.first_token_ms else math.nan,
    "Mean inter-token, ms": lambda m: m.inter_token_ms.mean if m.inter_token_ms else math.nan,
    "Cached share, %": lambda m: 100 * (m.cached_share or 0),
}


def _contenders(rows: list[Measurement]) -> list[str]:
    return [name for name in TITLES if any(row.contender == name for row in rows)]


def _bars(axes: Axes, rows: list[Measurement], metric: Metric) -> None:
    contenders = _contenders(rows)
    levels = list(dict.fromkeys(row.clients for row in rows))
    width = 0.8 / len(contenders)
    for row in rows:
        place = levels.index(row.clients) - 0.4 + width * (contenders.index(row.contender) + 0.5)
        bars = axes.bar(place, metric(row), 0.85 * width, color=_COLOURS[row.contender])
        if row.failed:
            axes.bar_label(bars, [f"{row.failed} failed"], fontsize=7, rotation=90, padding=2)
    axes.set_xticks(range(len(levels)), [f"{n} at a time" if n else "" for n in levels])
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    workloads = results.by_workload()
    contenders = _contenders(results.measurements)
    figure = Figure(figsize=(13, 0.8 + 2.6 * len(workloads)), layout="constrained")
    grid = figure.subplots(len(workloads), len(_METRICS), squeeze=False)
    for line, (workload, rows) in zip(grid, workloads.items(), strict=True):
        line[0].set_ylabel(WORKLOAD_TITLES[workload])
        for axes, (title, metric) in zip(line, _METRICS.items(), strict=True):
            _bars(axes, rows, metric)
            axes.set_title(title, fontsize=10)
        line[-1].set_ylim(top=100)
    keys = [Patch(color=_COLOURS[name], label=TITLES[name]) for name in contenders]
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(results.setup["Device"])
    figure.savefig(path, dpi=110)
