"""A vLLM engine in a process of its own, driven from the benchmark."""

import multiprocessing
import os
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

_START_SECONDS = 900
CPU_ENVIRONMENT = {
    "TORCH_COMPILE_DISABLE": "1",
    # Or all engines would bind their threads to the same cores.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


class Answer(NamedTuple):
    milliseconds: float
    cached_tokens: int


class _Commands:
    def __init__(self, arguments: dict[str, Any], transfer: dict[str, Any] | None) -> None:
        from vllm import LLM
        from vllm.config import KVTransferConfig

        self._llm = LLM(
            **arguments,
            load_format="dummy",
            skip_tokenizer_init=True,
            gpu_memory_utilization=0.1,  # Only checked against free memory; the size is given.
            kv_transfer_config=KVTransferConfig(**transfer) if transfer else None,
            worker_cls="benchmarks.probe.ProbedWorker",
        )

    def first_token(self, length: int, seed: int, new_tokens: int = 0, run: int = 0) -> Answer:
        """The prompt is `length` tokens that follow from `seed`, then some that vary by `run`."""
        from vllm import SamplingParams

        tokens = random.Random(f"{length}/{seed}").choices(range(100, 1000), k=length)
        tokens += random.Random(f"new/{new_tokens}/{run}").choices(range(100, 1000), k=new_tokens)
        sampling = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
        began = time.perf_counter()
        (output,) = self._llm.generate({"prompt_token_ids": tokens}, sampling, use_tqdm=False)
        return Answer((time.perf_counter() - began) * 1000, output.num_cached_tokens or 0)

    def clear_gpu_cache(self) -> None:
        deadline = time.monotonic() + 60
        while not self._llm.reset_prefix_cache():  # Refused while a peer's save holds blocks.
            if time.monotonic() > deadline:
                raise TimeoutError("the engine's saves never finished")
            time.sleep(0.05)

    def totals(self) -> Counter[str]:
        return Counter(self._llm.collective_rpc("kvpool_totals")[0])

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


def _serve(pipe: Connection, log: Path, environment: dict[str, str], *arguments: Any) -> None:
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    commands = _Commands(*arguments)
    pipe.send(None)
    with closing(commands):
        for name, *arguments in iter(pipe.recv, None):
            pipe.send(getattr(commands, name)(*arguments))


class Engine:
    """Starts in the background; the first `receive` waits for it."""

    def __init__(self, log: Path, environment: dict[str, str], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._log = log
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, log, environment, *arguments))
        self._process.start()
        theirs.close()

    def receive(self) -> Any:
        try:
            if self._pipe.poll(_START_SECONDS):
                return self._pipe.recv()
        except EOFError:
            pass
        raise RuntimeError(f"the engine failed:\n{self._log.read_text()[-6000:]}")

    def call(self, name: str, *arguments: object) -> Any:
        self._pipe.send((name, *arguments))
        return self.receive()

    def ask_to_stop(self) -> None:
        if self._process.is_alive():
            self._pipe.send(None)

    def join(self) -> None:
        self._process.join(30)
        self._process.kill()


def connector(name: str, **options: object) -> dict[str, Any]:
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": options}


class Setup(NamedTuple):
    arguments: dict[str, Any]
    transfer: dict[str, Any] | None
    environment: dict[str, str]


@contextmanager
def side_by_side(logs: Path, setups: Mapping[str, Setup]) -> Iterator[list[Engine]]:
    engines = [
        Engine(logs / f"{name}.log", setup.environment, setup.arguments, setup.transfer)
        for name, setup in setups.items()
    ]
    try:
        for engine in engines:
            engine.receive()
        yield engines
    finally:
        for engine in engines:
            engine.ask_to_stop()
        for engine in engines:
            engine.join()
