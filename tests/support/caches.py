"""The rig's KV caches, planned by vLLM for any mix of layers and any number of workers."""

import copy
import itertools
from dataclasses import dataclass

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers

from vllm_kvpool.compat import Place

BLOCK, HEAD_SIZE = 32, 32
WINDOW, LOCAL_CHUNK = 50, 96
IS_OLD_VLLM = hasattr(interface, "FullAttentionSpec")
# For each kind of layer: vLLM's name for it, and its parameters.
_KINDS = {
    "full": ("FullAttention", {}),
    "window": ("SlidingWindow", {"sliding_window": WINDOW}),
    "thin window": ("SlidingWindow", {"sliding_window": WINDOW}),
    "chunked": ("ChunkedLocalAttention", {"attention_chunk_size": LOCAL_CHUNK}),
    "ring": ("CircularBuffer", {}),
}


@dataclass(frozen=True)
class Shape:
    layers: tuple = ("full",) * 3
    heads: int = 2
    tensor_ranks: int = 1
    stages: int = 1
    context_ranks: int = 1
    kernel_block: int | None = None

    @property
    def places(self):
        pairs = itertools.product(range(self.stages), range(self.tensor_ranks))
        return [Place(*pair) for pair in pairs]

    def layers_of(self, place):
        """The index of each layer of a stage, by its name."""
        indices = range(len(self.layers))
        own = [i for i in indices if i * self.stages // len(self.layers) == place.stage]
        return {f"model.layers.{index}.attn": index for index in own}

    def first_head(self, place):
        return place.tensor_rank * self.heads // self.tensor_ranks

    def apply(self, config):
        """vLLM would look for as many devices, if it were told in the usual way."""
        parallel = config.parallel_config
        parallel.tensor_parallel_size = self.tensor_ranks
        parallel.pipeline_parallel_size = self.stages
        parallel.decode_context_parallel_size = self.context_ranks
        parallel.world_size = len(self.places)
        model = config.model_config
        model.hf_config = model.hf_text_config = copy.copy(model.hf_config)
        model.model_arch_config = copy.copy(model.model_arch_config)
        model.hf_config.num_key_value_heads = self.heads
        model.model_arch_config.total_num_kv_heads = self.heads
        if "state" in self.layers:
            config.cache_config.mamba_block_size = BLOCK
            if IS_OLD_VLLM:
                config.cache_config.mamba_cache_mode = "align"


def _layer(kind, shape, config):
    heads, dtype = max(1, shape.heads // shape.tensor_ranks), config.model_config.dtype
    if kind == "state":
        page = {"block_size": BLOCK, "page_size_padded": BLOCK * heads * HEAD_SIZE * 4}
        page |= {"shapes": ((3, 16), (8, 32)), "dtypes": (dtype, torch.float32)}
        if IS_OLD_VLLM:
            return interface.MambaSpec(**page, mamba_cache_mode="align")
        spec = interface.MambaSpec(**page)
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=True)
    name, parameters = _KINDS[kind]
    # vLLM gives thinner layers longer blocks, so that all pages are equal.
    page = {"block_size": BLOCK, "head_size": HEAD_SIZE // (2 if "thin" in kind else 1)}
    page |= {"num_kv_heads": heads, "dtype": dtype}
    if IS_OLD_VLLM:
        return getattr(interface, f"{name}Spec")(**page, **parameters)
    manager = getattr(managers, f"{name}Manager")
    return manager.layer_config(interface.AttentionSpec(**page), **parameters)


def plan_cache(config, shape, layout, blocks):
    """The scheduler's and the workers' descriptions of the cache, and its layout."""
    config.cache_config.num_gpu_blocks_override = blocks
    layers = [
        {name: _layer(shape.layers[i], shape, config) for name, i in shape.layers_of(place).items()}
        for place in shape.places
    ]
    memory = [1 << 40] * len(layers)
    everything = [layer for each in layers for layer in each.values()]
    layout = resolve_kv_cache_layout(config, [[layout]], everything)
    if IS_OLD_VLLM:
        workers = kv_cache_utils.get_kv_cache_configs(config, layers, memory)
        scheduler = kv_cache_utils.generate_scheduler_kv_cache_config(workers)
    else:
        from vllm.v1.core import kv_cache_planning as planning

        groups = planning.get_global_kv_cache_groups(config, layers)
        scheduler, workers = planning.plan_kv_cache(config, layers, memory, groups)
    config.cache_config.num_gpu_blocks = scheduler.num_blocks
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(scheduler, config)
    for cache in (scheduler, *workers):
        cache.cache_hit_alignment_tokens, cache.hash_block_size = sizes
    return scheduler, workers, layout
