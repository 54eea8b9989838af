"""The shape of Llama-3.1-8B, which is all that timing needs of a model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 262144,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "dtype": "bfloat16",
}
LAYERS, KV_HEADS, HEAD_SIZE = 32, 8, 128
BLOCK_SIZE = 64  # The default of vLLM 0.36.

# For the CPU engine, which is slow in bfloat16 on most processors.
SMALL_CONFIG = CONFIG | {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "dtype": "float32",
}
# As much KV for as little computing as can be, so that a load shows in the CPU's first token.
WIDE_CONFIG = SMALL_CONFIG | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 128}
WIDE_CONFIG |= {"num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 4}
# Llama-3.2-1B
ONE_BILLION_CONFIG = CONFIG | {"hidden_size": 2048, "intermediate_size": 8192}
ONE_BILLION_CONFIG |= {"num_hidden_layers": 16}


def token_bytes(config: Mapping[str, Any]) -> int:
    head_size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    values = config["num_hidden_layers"] * config["num_key_value_heads"] * head_size * 2
    return int(values * {"bfloat16": 2, "float32": 4}[config["dtype"]])


TOKEN_BYTES = token_bytes(CONFIG)


def save_model(folder: Path, config: Mapping[str, object] = CONFIG) -> Path:
    """For `--load-format=dummy`."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder
