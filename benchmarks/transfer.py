"""The link's ceiling, and the worker's rates and memory, with no engine on the card."""

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from benchmarks import geometry
from benchmarks.pools import our_pool
from vllm_kvpool.config import ConnectorSettings
from vllm_kvpool.device import open_device
from vllm_kvpool.jobs import Load, Span
from vllm_kvpool.keys.token_database import default_chunk_size
from vllm_kvpool.metrics import Counters
from vllm_kvpool.worker import PageLayout
from vllm_kvpool.worker.chunk_format import ChunkFormat
from vllm_kvpool.worker.loader import Loader
from vllm_kvpool.worker.saver import Saver
from vllm_kvpool.worker.shard import Shard

_TOKENS = 8192
_BYTES = _TOKENS * geometry.TOKEN_BYTES
_RUNS = 5


def _rate(transfer: Callable[[int], object]) -> float:
    seconds = []
    for run in range(_RUNS):
        began = time.perf_counter()
        transfer(run)
        seconds.append(time.perf_counter() - began)
    return _BYTES / statistics.median(seconds) / 1e9


def pinned_copy_rate() -> float:
    host = torch.randint(256, (_BYTES,), dtype=torch.uint8).pin_memory()
    gpu = host.cuda()
    return _rate(lambda _: gpu.copy_(host))


def measure(folder: Path) -> dict[str, float]:
    figures = {"Pinned copy to the GPU, GB/s": pinned_copy_rate()}
    blocks = _TOKENS // geometry.BLOCK_SIZE
    shape = (
        geometry.LAYERS,
        blocks,
        geometry.KV_HEADS,
        geometry.BLOCK_SIZE,
        2 * geometry.HEAD_SIZE,
    )
    cache = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    layers = {str(index): view for index, view in enumerate(cache)}
    layout = PageLayout.from_tensors(layers, blocks, geometry.BLOCK_SIZE)
    chunks = ChunkFormat(layout, default_chunk_size(geometry.BLOCK_SIZE, layout.block_bytes))
    shards = [Shard(0, "0", chunks)]
    table = random.Random(0).sample(range(blocks), blocks)
    spans = [
        [Span(0, 0, _TOKENS, [f"{run}/{i}" for i in range(_TOKENS // chunks.chunk_size)], table)]
        for run in range(_RUNS)
    ]
    torch.cuda.Stream()  # The first sets up PyTorch's pool of streams, which an engine has.
    torch.cuda.synchronize()
    free_before = torch.cuda.mem_get_info()[0]

    with our_pool(folder / "transfer-pool"):
        began = time.perf_counter()
        device, counters = open_device(cache.device), Counters()
        saver = Saver(shards, device, counters, ConnectorSettings())
        loader = Loader(shards, device, counters, ConnectorSettings())
        for mover in (saver, loader):
            mover.await_pinning()
        figures["Pinning the default pool, s"] = time.perf_counter() - began
        figures["Save, GB/s"] = _rate(
            lambda run: saver.submit(spans[run], device.mark()).ended.result()
        )

        def load(loader: Loader, run: int) -> None:
            loaded = loader.submit([Load(0, "", 0, _TOKENS, spans[run])], device.mark()).result()
            assert loaded and loaded.ends[0].good_until == _TOKENS

        figures["Load in place, GB/s"] = _rate(lambda run: load(loader, run))
        loader.model_is_idle = False
        figures["The same, as beside a busy model, GB/s"] = _rate(lambda run: load(loader, run))
        figures["Device memory, MiB"] = (free_before - torch.cuda.mem_get_info()[0]) / 2**20
        mapped = psutil.Process().memory_maps()
        for title, name in (("Staging, MiB", "kvpool-staging"), ("Pool, MiB", "kvpool-segment")):
            figures[title] = sum(each.size for each in mapped if name in each.path) / 2**20
        copier = Loader(shards, device, counters, ConnectorSettings(read_in_place=False))
        figures["Load by batch get over loopback TCP, GB/s"] = _rate(lambda run: load(copier, run))
        for mover in (saver, loader, copier):
            mover.lane.close()
    return figures
