"""The rate of a load in the engine, for caches that are laid out unlike Llama's."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import geometry
from benchmarks.engine import Engine, Setup, connector, side_by_side
from benchmarks.pools import our_pool
from benchmarks.transfer import pinned_copy_rate

_WARM_UPS, _REPEATS = 2, 7
# Each has the KV cache of the model that it is named for, and as little else as can be.
_THIN = geometry.CONFIG | {"hidden_size": 2048, "intermediate_size": 512}
_MODELS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "Linear-attention hybrid (Qwen3.5-9B)": (
        _THIN
        | {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"}
        | {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "mamba_ssm_dtype": "float32"}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        {"gdn_prefill_backend": "triton"},
    ),
    "MLA (DeepSeek-V2-Lite)": (
        _THIN
        | {"architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2"}
        | {"num_hidden_layers": 27, "first_k_dense_replace": 27, "q_lora_rank": None}
        | {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512}
        | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
        {},
    ),
    "8 KiB pages (one rank of Llama-3.1-8B in 8)": (
        _THIN | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128},
        {"block_size": 16},
    ),
}


def _measure(engine: Engine, tokens: int) -> tuple[float, float, float]:
    """The MiB that are loaded, their rate in GB/s, and the first token's time in ms."""
    engine.call("first_token", tokens, 0)
    samples = []
    for _ in range(_WARM_UPS + _REPEATS):
        engine.call("clear_gpu_cache")
        before = engine.call("totals")
        answer = engine.call("first_token", tokens, 0)
        new = engine.call("totals") - before
        assert answer.cached_tokens > 0.95 * tokens and not new["corrupt_chunks"], (answer, new)
        rate = new["loaded_bytes"] / new["load_seconds"] / 1e9
        samples.append((new["loaded_bytes"] / 2**20, rate, answer.milliseconds))
    size, rate, milliseconds = map(statistics.median, zip(*samples[_WARM_UPS:], strict=True))
    return size, rate, milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--only", default="", help="the caches whose name has this text")
    options = parser.parse_args()
    tokens, models = options.tokens, {k: v for k, v in _MODELS.items() if options.only in k}
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA device")
    folder = Path(tempfile.mkdtemp(prefix="kvpool-benchmark-"))
    print(f"Logs are in {folder}", flush=True)
    common = {"max_model_len": tokens + 256, "max_num_seqs": 4, "kv_cache_memory_bytes": 4 << 30}
    setups = {
        str(index): Setup(
            {"model": str(geometry.save_model(folder / str(index), config))} | common | arguments,
            connector("KVPoolConnector", load_async=True),  # By layer, it would share the card.
            {},
        )
        for index, (config, arguments) in enumerate(models.values())
    }
    with our_pool(folder / "pool"), side_by_side(folder, setups) as engines:
        for engine in engines:
            engine.call("totals")  # Waits for the pool to be pinned.
        ceiling = pinned_copy_rate()
        print(f"\n{torch.cuda.get_device_name()}; one pinned copy moves {ceiling:.1f} GB/s\n")
        print("| Cache | MiB | GB/s | Of a pinned copy | First token, ms |\n|---|---|---|---|---|")
        for name, engine in zip(models, engines, strict=True):
            size, rate, milliseconds = _measure(engine, tokens)
            print(
                f"| {name} | {size:.0f} | {rate:.1f} | {rate / ceiling:.0%} | {milliseconds:.1f} |"
            )


if __name__ == "__main__":
    main()
