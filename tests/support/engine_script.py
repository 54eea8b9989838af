"""A user's offline script: starts an engine, follows the steps in a JSON file, and just ends."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig, PoolerConfig
from vllm.lora.request import LoRARequest

_GATE_COUNTS = []


def _scheduler(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def _prompt(tokens, image=None, embeddings=None, **fields):
    if embeddings is not None:
        generator = torch.Generator().manual_seed(embeddings)
        return {"prompt_embeds": torch.randn(len(tokens), 256, generator=generator) / 10}
    if image is not None:
        from PIL import Image

        fields["multi_modal_data"] = {"image": Image.new("RGB", (48, 48), image)}
    return {"prompt_token_ids": tokens, **fields}


def generate(llm, tokens, max_tokens, options=()):
    options = dict(options)
    sampling = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "detokenize": False}
    sampling = SamplingParams(max_tokens=max_tokens, **sampling | options.pop("sampling", {}))
    adapter = LoRARequest(**options.pop("lora")) if "lora" in options else None
    prompt = _prompt(tokens, **options)
    (output,) = llm.generate(prompt, sampling, lora_request=adapter, use_tqdm=False)
    steps = [s for each in output.outputs for s in zip(each.token_ids, each.logprobs, strict=True)]
    if output.prompt_logprobs:
        steps += list(zip(tokens, output.prompt_logprobs, strict=True))[1:]
    return {
        "cached": output.num_cached_tokens,
        "tokens": [token for token, _ in steps],
        "logprobs": [logprobs[token].logprob for token, logprobs in steps],
        "kv_transfer_params": output.kv_transfer_params,
    }


def generate_with_drafts(llm, *arguments):
    scheduler, drafts = _scheduler(llm), []
    schedule = scheduler.schedule

    def watched_schedule(*arguments, **options):
        step = schedule(*arguments, **options)
        drafts.extend(map(list, step.scheduled_spec_decode_tokens.values()))
        return step

    with mock.patch.object(scheduler, "schedule", watched_schedule):
        return generate(llm, *arguments) | {"drafts": drafts}


def embed(llm, tokens, task):
    (output,) = llm.encode(_prompt(tokens), pooling_task=task, use_tqdm=False)
    return {"cached": output.num_cached_tokens, "values": output.outputs.data.flatten().tolist()}


def save_adapter(llm, folder, seed):
    from tests.support import checkpoints

    checkpoints.save_adapter(Path(folder), seed)


def forget_local_cache(llm):
    assert llm.reset_prefix_cache()
    totals(llm)  # Waits for the saves.


def totals(llm):
    """Workers in other processes are left out."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    totals = _scheduler(llm).connector.counters.totals()
    if has_kv_transfer_group():
        for mover in get_kv_transfer_group()._runner._movers:
            mover.await_pinning()
        totals += get_kv_transfer_group().counters.totals()
    return dict(totals)


def corrupt_pool(llm):
    from tests.support import pools

    pools.fill_with_nans()


def swap_layers_on_load(llm):
    """Wrong KV that the checksum cannot see."""
    from vllm_kvpool.worker.chunk_format import ChunkFormat

    pages = ChunkFormat._pages
    ChunkFormat._pages = lambda self, blocks: pages(self, blocks)[..., ::-1]


def count_gates(llm):
    """Of each load by layer since the first call. From then on, each layer also arrives late."""
    from vllm_kvpool.worker import intake, stages

    def then_pause(stage):
        return stage._replace(on_queued=lambda marker: (stage.on_queued(marker), time.sleep(0.05)))

    def copy_in_turn(copies, layers, gates, start):
        def start_late(copy, in_turn):
            time.sleep(0.05)
            return start(copy, list(map(then_pause, in_turn)))

        _GATE_COUNTS.append(len(gates.markers))
        return stages.copy_in_turn(copies, layers, gates, start_late)

    intake.copy_in_turn, stages._MIN_STAGE_BYTES = copy_in_turn, 0
    return list(_GATE_COUNTS)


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


def block_size(llm):
    return _scheduler(llm).block_size


def main(job_file, results_file):
    global engine  # As in a script, it lives until the process ends.
    job = json.loads(Path(job_file).read_text())
    transfer = job["transfer"] and KVTransferConfig(**job["transfer"])
    if pooler := job["arguments"].get("pooler_config"):
        job["arguments"]["pooler_config"] = PoolerConfig(**pooler)
    engine = LLM(**job["arguments"], kv_transfer_config=transfer)
    results = [globals()[name](engine, *arguments) for name, *arguments in job["steps"]]
    Path(results_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
