"""Run the chosen workloads on each contender, and report."""

import argparse
import importlib.util
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import vllm

from benchmarks import geometry
from benchmarks.serving import synthetic, table, trace
from benchmarks.serving.contenders import TITLES, deployed
from benchmarks.serving.measure import measure, send_untimed
from benchmarks.serving.options import make_parser
from benchmarks.serving.results import Results, merged
from benchmarks.serving.scale import Scale
from benchmarks.serving.traffic import Load

_BEGAN = time.monotonic()


def _say(text: str) -> None:
    print(f"[{time.monotonic() - _BEGAN:4.0f} s] {text}", flush=True)


def _interrupt(*_: object) -> None:
    """The engines are in process groups of their own, so only unwinding stops them."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `timeout` sends it twice.
    raise KeyboardInterrupt


def _contenders(options: argparse.Namespace, scale: Scale) -> list[str]:
    possible = [name for name in TITLES if scale.has_gpu or name != "offloading"]
    chosen = list(dict.fromkeys(options.contenders or possible))
    if not set(chosen) <= set(possible):
        raise ValueError("OffloadingConnector needs a GPU")
    return chosen


def _plan(options: argparse.Namespace, scale: Scale) -> tuple[list[Load], dict[str, str]]:
    """The loads, and the setup that the report states."""
    setup = {
        "Device": torch.cuda.get_device_name() if scale.has_gpu else "CPU, with a small model",
        "Software": f"vLLM {vllm.__version__}, torch {torch.__version__}",
        "Cache of each engine": f"{scale.cache_bytes / 2**30:.3g} GiB",
        "Working set": f"{scale.kv_bytes(scale.working_set_tokens) / 2**30:.3g} GiB",
        "Host memory of each connector": f"{scale.host_bytes / 2**30:.3g} GiB",
        "Routing": "a conversation stays on one engine" if options.sticky else "round robin",
    }
    possible = [name for name in table.WORKLOAD_TITLES if options.trace or name != "trace"]
    chosen, loads = options.workloads or possible, []
    if "conversations" in chosen:
        levels = sorted(set(options.clients))
        loads += [synthetic.conversations(scale, each, options.sticky) for each in levels]
    if "trace" in chosen:
        if not options.trace:
            raise ValueError("the trace workload needs --trace")
        try:
            load, setup["Trace"] = trace.replay(
                options.trace, scale, options.trace_one_in, options.trace_seconds, options.sticky
            )
        except (OSError, EOFError, ValueError) as error:
            raise ValueError(f"cannot replay {options.trace}: {error}") from error
        loads.append(load)
    if "unique" in chosen:
        levels = sorted(set(options.unique_clients))
        loads += [synthetic.unique(scale, each, options.rounds) for each in levels]
    if "paced" in chosen:
        loads.append(synthetic.paced(scale, options.rounds))
    return loads, setup


def _save(results: Results, output: Path) -> None:
    results.save(output / "results.json")
    (output / "results.md").write_text(table.markdown(results))


def _run(
    options: argparse.Namespace,
    scale: Scale,
    contenders: Sequence[str],
    loads: Sequence[Load],
    results: Results,
) -> None:
    logs = Path(tempfile.mkdtemp(prefix="kvpool-serving-"))
    model = geometry.save_model(logs / "model", scale.model)
    limit = options.time_limit or (90 if scale.has_gpu else 600)
    _say(f"Logs are in {logs}")
    for first in range(0, len(contenders), options.together):
        names = contenders[first : first + options.together]
        _say(f"Starting the engines of: {', '.join(names)}")
        try:
            with deployed(names, scale, model, logs) as deployments:
                for name, urls in deployments.items():
                    _say(f"{name}: warming up")
                    send_untimed(urls, synthetic.warm_up(scale), limit)
                    for load in loads:
                        clients = f", {load.clients} at a time" if load.clients else ""
                        _say(f"{name}: {load.workload}{clients}")
                        row = measure(name, urls, load, limit)
                        results.measurements.append(row)
                        _save(results, options.output)
                        _say("; ".join(f"{k}: {v}" for k, v in table.cells(row).items()))
        except Exception as error:  # The other contenders can still be measured.
            _say(f"Gave up on {', '.join(names)}: {type(error).__name__}: {error}")


def _report(results: Results, output: Path) -> None:
    if not results.measurements:
        sys.exit("Nothing was measured.")
    _save(results, output)
    print(f"\n{table.markdown(results)}\nThe results are in {output}", flush=True)
    if importlib.util.find_spec("matplotlib") is None:
        print("For the plot, install matplotlib and pass results.json to --redraw.")
        return
    from benchmarks.serving.plot import draw

    draw(results, output / "results.png")


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    scale = Scale(torch.cuda.is_available(), options.working_set)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        if options.redraw:
            _report(merged(options.redraw), options.output)
            return
        contenders = _contenders(options, scale)
        loads, setup = _plan(options, scale)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    signal.signal(signal.SIGTERM, _interrupt)
    results = Results(setup)
    try:
        _run(options, scale, contenders, loads, results)
    except KeyboardInterrupt:
        _say("Interrupted")
    _report(results, options.output)
    if missing := len(contenders) * len(loads) - len(results.measurements):
        sys.exit(f"{missing} measurements are missing.")


if __name__ == "__main__":
    main()
