"""One small model and its engine arguments for each kind of KV cache."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from tests.support.checkpoints import HAS_GPU, SMALL_MODEL, save_llama, save_model
from tests.support.engines import EXTENSIBLE

MENDED_WORKER = {} if HAS_GPU else {"worker_cls": "tests.support.cpu_worker.Worker"}
_WINDOWED = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"] * 2}

mistral = partial(save_model, family="Mistral", sliding_window=100)
gemma3 = partial(save_model, family="Gemma3", **_WINDOWED, query_pre_attn_scalar=64)
gemma4 = partial(
    save_model,
    family="Gemma4",
    **_WINDOWED,
    num_kv_shared_layers=2,
    global_head_dim=128,
    hidden_size_per_layer_input=0,
)
granite = partial(
    save_model,
    family="GraniteMoeHybrid",
    layer_types=["mamba", "attention"] * 2,
    hidden_size=512,
    num_local_experts=0,
    num_experts_per_tok=0,
    shared_intermediate_size=256,
    mamba_n_heads=16,
    mamba_d_head=64,
    mamba_d_state=16,
    mamba_n_groups=1,
    mamba_chunk_size=32,
    position_embedding_type="rope",
    attention_multiplier=0.125,
)
qwen3_5 = partial(
    save_model,
    family="Qwen3_5",
    layer_types=["linear_attention", "full_attention"] * 2,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
)
deepseek = partial(
    save_model,
    family="DeepseekV2",
    kv_lora_rank=512,
    q_lora_rank=None,
    qk_rope_head_dim=64,
    qk_nope_head_dim=128,
    v_head_dim=128,
    first_k_dense_replace=4,
    n_routed_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    n_group=1,
    topk_group=1,
)


def save_eagle(folder, seed=1):
    def as_drafter(tensors):
        size = SMALL_MODEL["hidden_size"]
        layer = {k[6:]: v for k, v in tensors.items() if ".layers." in k and "input_" not in k}
        return layer | {"fc.weight": torch.randn(size, 2 * size) / 10}

    return save_llama(folder, seed, edit=as_drafter, num_hidden_layers=1)


def save_mimo(folder):
    """Qwen2, with a fifth layer made into one that predicts a further token."""
    size = 512

    def with_predictor(tensors):
        layer = "model.mtp_layers.0."
        tensors = {name.replace("model.layers.4.", layer): each for name, each in tensors.items()}
        for norm in ("token", "hidden", "final"):
            tensors[f"{layer}{norm}_layernorm.weight"] = torch.ones(size)
        return tensors | {f"{layer}input_proj.weight": torch.randn(size, 2 * size) / 10}

    save_model(folder, "Qwen2", edit=with_predictor, num_hidden_layers=5, hidden_size=size)
    config = json.loads((folder / "config.json").read_text())
    del config["layer_types"]
    config |= {"architectures": ["MiMoForCausalLM"], "num_hidden_layers": 4}
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return folder


@dataclass(frozen=True)
class Kind:
    save: Callable = save_llama
    arguments: dict = field(default_factory=dict)
    drafter: str | None = None
    needs_gpu: bool = False
    devices: int = 1
    loads_by_layer: bool = False

    def build(self, folder):
        """The model's folder, and the engine's arguments."""
        arguments = dict(self.arguments)
        if self.drafter:
            drafting = {"method": self.drafter, "num_speculative_tokens": 2}
            if self.drafter == "ngram":
                drafting |= {"prompt_lookup_max": 3, "prompt_lookup_min": 1}
            elif self.drafter == "eagle":
                drafting["model"] = str(save_eagle(folder / "drafter"))
            # Only then does the scheduler see the drafts.
            arguments |= {"speculative_config": drafting, "async_scheduling": False}
        return self.save(folder / "model"), arguments


_LINEAR = {"dtype": "bfloat16"} | ({"gdn_prefill_backend": "triton"} if HAS_GPU else {})
_LATENT = {} if HAS_GPU else {"compilation_config": {"custom_ops": ["none"]}, "block_size": 16}
KINDS = {
    "sliding window": Kind(mistral),
    "windowed hybrid": Kind(gemma3),
    "shared KV, unequal heads": Kind(
        gemma4, {"attention_backend": "TRITON_ATTN"} if HAS_GPU else {}
    ),
    "Mamba hybrid": Kind(granite, MENDED_WORKER),
    "linear attention": Kind(qwen3_5, _LINEAR),
    "hybrid in an extensible cache": Kind(qwen3_5, _LINEAR | EXTENSIBLE, needs_gpu=True),
    "MLA": Kind(deepseek, _LATENT, loads_by_layer=True),
    "fp8": Kind(
        arguments={"kv_cache_dtype": "fp8", "attention_backend": "TRITON_ATTN"},
        needs_gpu=True,
        loads_by_layer=True,
    ),
    # vLLM 0.32 cannot redo a step that has drafts.
    "n-gram": Kind(drafter="ngram", loads_by_layer=HAS_GPU),
    "EAGLE": Kind(drafter="eagle", loads_by_layer=HAS_GPU),
    "MTP": Kind(save_mimo, drafter="mtp", loads_by_layer=HAS_GPU),
    "EAGLE on a windowed hybrid": Kind(gemma3, drafter="eagle"),
    "n-gram on linear attention": Kind(qwen3_5, _LINEAR, drafter="ngram", needs_gpu=True),
    "fewer heads than ranks": Kind(
        partial(save_llama, num_key_value_heads=1), {"tensor_parallel_size": 2}, devices=2
    ),
    "pipeline": Kind(gemma3, {"pipeline_parallel_size": 2} | MENDED_WORKER, devices=2),
}
