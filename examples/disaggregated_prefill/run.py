"""Prefill a prompt on one vLLM server and decode it on another, behind `kvpool proxy`."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import openai

from vllm_kvpool.pool.network import free_ports

KVPOOL = [sys.executable, "-m", "vllm_kvpool"]
START_SECONDS = 900
SHELVES = "\n".join(f"Shelf {n} holds {n * 37 % 91 + 5} blue boxes." for n in range(1, 121))
PROMPT = f"{SHELVES}\nDescribe this warehouse in one sentence."


class Reply(NamedTuple):
    text: str
    first_token_ms: float
    prompt_tokens: int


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
        # In 16 bits, even vLLM's own prefix cache can change a near-tied token.
        "--dtype=float32",
        # Small and quick to start, so that both servers fit on any machine.
        *("--max-model-len=4096", "--kv-cache-memory-bytes=500000000", "--enforce-eager"),
        "--gpu-memory-utilization=0.1",
    ]


def ask(
    client: openai.OpenAI, salt: str, max_tokens: int, prompt: str = PROMPT, **extra: Any
) -> Reply:
    began, arrivals, text = time.perf_counter(), [], ""
    for chunk in client.chat.completions.create(
        model="demo",
        messages=[{"role": "user", "content": prompt}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"cache_salt": salt, "min_tokens": max_tokens, **extra},
    ):
        arrivals.append(time.perf_counter() - began)
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
    assert chunk.usage is not None
    return Reply(text, arrivals[0] * 1000, chunk.usage.prompt_tokens)


def loaded_tokens(url: str) -> int:
    metrics = httpx.get(f"{url}/metrics").text
    by_source = re.findall(r"^vllm:kvpool_loaded_tokens_total.* (.*)$", metrics, re.MULTILINE)
    return int(sum(map(float, by_source)))


def await_server(client: openai.OpenAI, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(openai.APIConnectionError, openai.InternalServerError):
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
    os.environ.pop("MOONCAKE_CONFIG_PATH", None)  # The demo has a pool of its own.
    # Some mirrors ask for a wait of years, and httpcore2 2.19 overflows on one above 24 days.
    if hub_seconds := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(hub_seconds), START_SECONDS))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvpool-demo-")))
        # Engines would start a pool by themselves, but that one stays for ten minutes.
        os.environ["KVPOOL_DIR"] = str(folder)
        command = [*KVPOOL, "serve", "--pool-size=512MiB"]
        pool = stack.enter_context(running(command, folder / "pool.txt"))
        while not (folder / "local.sock").exists():
            if pool.poll() is not None:
                sys.exit((folder / "pool.txt").read_text())
            time.sleep(0.1)

        print(f"Starting a prefill server and a decode server for {model} ...", flush=True)
        ports = free_ports(3)
        prefill_url, decode_url, _ = urls = [f"http://127.0.0.1:{port}" for port in ports]
        commands = {
            "prefill": server_command(model, "kv_producer", ports[0]),
            "decode": server_command(model, "kv_consumer", ports[1]),
            "proxy": [*KVPOOL, "proxy", f"--port={ports[2]}"],
        }
        commands["proxy"] += [f"--prefill={prefill_url}", f"--decode={decode_url}"]
        clients = [openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) for url in urls]
        prefill, decode, proxy = clients
        servers = dict(zip(commands, clients, strict=True))
        for names in (["prefill", "decode"], ["proxy"]):
            logs = {name: folder / f"{name}.txt" for name in names}
            started = {n: stack.enter_context(running(commands[n], logs[n])) for n in names}
            for name, process in started.items():
                await_server(servers[name], process, logs[name])

        # Under a new salt, the prompt is in no cache.
        alone = ask(decode, "alone", 24)
        before = loaded_tokens(decode_url)
        handed_off = ask(proxy, "shared", 24)
        loaded = loaded_tokens(decode_url) - before
        # What is left for a decode server to do, once the prompt is in the pool.
        ask(prefill, "prefilled", 1, kv_transfer_params={"do_remote_decode": True})
        prefilled = ask(decode, "prefilled", 24, kv_transfer_params={"do_remote_prefill": True})

    matches = alone.text == handed_off.text == prefilled.text
    print(f"Tokens that decode loaded from the pool: {loaded} of {handed_off.prompt_tokens}")
    print(f"First token from one server alone:       {alone.first_token_ms:.0f} ms")
    print(f"First token through the proxy:           {handed_off.first_token_ms:.0f} ms")
    print(f"Decode's share of that, with the pool:   {prefilled.first_token_ms:.0f} ms")
    print(f"Text matches:                            {'yes' if matches else 'NO'}")
    print(f"Text:                                    {handed_off.text!r}")
    sys.exit(0 if loaded and matches else 1)


if __name__ == "__main__":
    main()
