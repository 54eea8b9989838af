"""Prefill a prompt on one vLLM server and decode it on another, joined only by the pool."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import openai

from vllm_kvpool.pool.network import free_ports

START_SECONDS = 900
SHELVES = "\n".join(f"Shelf {n} holds {n * 37 % 91 + 5} blue boxes." for n in range(1, 121))
PROMPT = f"{SHELVES}\nDescribe this warehouse in one sentence."


class Reply(NamedTuple):
    text: str
    first_token_ms: float
    prompt_tokens: int
    cached_tokens: int


@contextmanager
def running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command, and end it and all its children afterwards."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def server_command(model: str, role: str, port: int) -> list[str]:
    transfer = {"kv_connector": "KVPoolConnector", "kv_role": role}
    return [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model),
        f"--kv-transfer-config={json.dumps(transfer)}",
        *("--host=127.0.0.1", f"--port={port}", "--served-model-name=demo"),
        "--enable-prompt-tokens-details",
        # In 16 bits, even vLLM's own prefix cache can change a near-tied token.
        "--dtype=float32",
        # Small and quick to start, so that both servers fit on any machine.
        *("--max-model-len=4096", "--kv-cache-memory-bytes=500000000", "--enforce-eager"),
        "--gpu-memory-utilization=0.1",
    ]


def ask(client: openai.OpenAI, salt: str, max_tokens: int, prompt: str = PROMPT) -> Reply:
    began, arrivals, text = time.perf_counter(), [], ""
    for chunk in client.chat.completions.create(
        model="demo",
        messages=[{"role": "user", "content": prompt}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"cache_salt": salt, "min_tokens": max_tokens},
    ):
        arrivals.append(time.perf_counter() - began)
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
    assert chunk.usage is not None
    details = chunk.usage.prompt_tokens_details
    cached_tokens = (details and details.cached_tokens) or 0
    return Reply(text, arrivals[0] * 1000, chunk.usage.prompt_tokens, cached_tokens)


def await_server(client: openai.OpenAI, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(openai.APIConnectionError):
            ask(client, "warm-up", 2, prompt=SHELVES[:400])
            return
        time.sleep(0.5)
    sys.exit(f"A server did not start:\n{log.read_text()[-4000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for name, value in {
        "VLLM_HOST_IP": "127.0.0.1",
        "TORCH_COMPILE_DISABLE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(max(1, min(8, len(os.sched_getaffinity(0)) // 2))),
        "NO_PROXY": "127.0.0.1",
    }.items():
        os.environ.setdefault(name, value)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvpool-demo-")))
        # Engines would start a pool by themselves, but that one stays for ten minutes.
        os.environ["KVPOOL_DIR"] = str(folder)
        command = [sys.executable, "-m", "vllm_kvpool", "serve", "--pool-size=512MiB"]
        pool = stack.enter_context(running(command, folder / "pool.txt"))
        while not (folder / "local.sock").exists():
            if pool.poll() is not None:
                sys.exit((folder / "pool.txt").read_text())
            time.sleep(0.1)

        print(f"Starting a prefill server and a decode server for {model} ...", flush=True)
        servers = []
        for role, port in zip(("kv_producer", "kv_consumer"), free_ports(2), strict=True):
            log = folder / f"{role}.txt"
            process = stack.enter_context(running(server_command(model, role, port), log))
            client = openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0
            )
            servers.append((client, process, log))
        for server in servers:
            await_server(*server)
        prefill, decode = (client for client, _, _ in servers)

        ask(prefill, "shared", 1)
        # Under another salt, the same prompt is in no cache.
        alone = ask(decode, "unshared", 24)
        pooled = ask(decode, "shared", 24)

    print(f"Tokens loaded from the pool:  {pooled.cached_tokens} of {pooled.prompt_tokens}")
    print(f"First token without the pool: {alone.first_token_ms:.0f} ms")
    print(f"First token with the pool:    {pooled.first_token_ms:.0f} ms")
    print(f"Text matches:                 {'yes' if pooled.text == alone.text else 'NO'}")
    print(f"Text:                         {pooled.text!r}")
    sys.exit(0 if pooled.cached_tokens and pooled.text == alone.text else 1)


if __name__ == "__main__":
    main()
