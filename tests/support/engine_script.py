"""A user's offline script: starts an engine, follows the steps in a JSON file, and just ends."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig


def generate(llm, tokens, max_tokens):
    sampling = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, detokenize=False
    )
    (output,) = llm.generate({"prompt_token_ids": tokens}, sampling, use_tqdm=False)
    (completion,) = output.outputs
    steps = zip(completion.token_ids, completion.logprobs, strict=True)
    return {
        "cached": output.num_cached_tokens,
        "tokens": list(completion.token_ids),
        "logprobs": [logprobs[token].logprob for token, logprobs in steps],
    }


def forget_local_cache(llm):
    assert llm.reset_prefix_cache()
    totals(llm)  # Waits for the saves.


def totals(llm):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    connector = get_kv_transfer_group()
    for mover in connector._runner._movers:
        mover.await_pinning()
    return dict(connector.counters.totals())


def corrupt_pool(llm):
    from tests.support import pools

    pools.fill_with_nans()


def swap_layers_on_load(llm):
    """Wrong KV that the checksum cannot see."""
    from vllm_kvpool.worker.chunk_format import ChunkFormat

    pages = ChunkFormat.pages
    ChunkFormat.pages = lambda self, spans: pages(self, spans)[..., ::-1]


def sleep(llm, level):
    llm.sleep(level)
    if level == 2:
        llm.wake_up(["weights"])
        llm.collective_rpc("reload_weights")
    llm.wake_up()


def reload_weights(llm, path):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": path})


def write_parameters(llm):
    def write(worker):
        for name, parameter in worker.get_model().named_parameters():
            if "norm" in name:
                parameter.data.mul_(1.5)

    llm.collective_rpc(write)


def describe(llm):
    config = llm.llm_engine.vllm_config
    return {
        "async_scheduling": bool(config.scheduler_config.async_scheduling),
        "extensible_cache": bool(getattr(config.cache_config, "enable_extensible_kv_cache", False)),
        "cuda_graphs": config.compilation_config.cudagraph_mode.name,
    }


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    transfer = job["transfer"] and KVTransferConfig(**job["transfer"])
    engine = LLM(**job["arguments"], kv_transfer_config=transfer)
    results = [globals()[name](engine, *arguments) for name, *arguments in job["steps"]]
    Path(sys.argv[2]).write_text(json.dumps(results))
