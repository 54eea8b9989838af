"""Each kind of request on a real engine: a hit when all is equal, and none when not."""

import json

import pytest

from tests.support import pools
from tests.support.checkpoints import (
    HAS_GPU,
    IMAGE_TOKEN,
    prompt,
    save_adapter,
    save_llama,
    save_llava,
    save_tokenizer,
)
from tests.support.engines import assert_same, run_engine, transfer_config

TOKENS = prompt(522)
TRANSFER = transfer_config(pool_size=pools.POOL_SIZE)
FORGET = ["forget_local_cache"]


def generate(tokens=TOKENS, **options):
    return ["generate", tokens, 6, options]


def play(model, scenes, transfer=TRANSFER, **arguments):
    """The result of each scene's last step."""
    steps = [step for scene in scenes.values() for step in scene]
    results = iter(run_engine(model, transfer, steps, **arguments))
    return {name: [next(results) for _ in scene][-1] for name, scene in scenes.items()}


def hits(seen):
    return {name: result["cached"] for name, result in seen.items()}


def test_adapters_share_by_their_weights(model, tmp_path):
    path, lora = str(save_adapter(tmp_path / "adapter", seed=1)), {"enable_lora": True}
    other = str(save_adapter(tmp_path / "other", seed=3))

    def adapted(number=1, path=path, tokens=TOKENS, **fields):
        return generate(
            tokens, lora={"lora_name": "a", "lora_int_id": number, "lora_path": path, **fields}
        )

    longer = prompt(800)
    scenes = {"base": [generate()], "computed": [adapted()], "local": [adapted()]}
    first = play(model, scenes, **lora)
    assert hits(first) == {"base": 0, "computed": 0, "local": 512}
    assert first["base"]["tokens"] != first["local"]["tokens"]
    scenes = {
        "same": [adapted(7)],
        # vLLM's own cache now holds the old weights' KV, and hits on it.
        "reloaded": [["save_adapter", path, 2], adapted(7, tokens=longer, load_inplace=True)],
        "reloaded and reset": [FORGET, adapted(7)],
        "its local hit": [adapted(7)],
    }
    if not HAS_GPU:  # vLLM 0.32 takes the weights that it has under that id; 0.36 refuses.
        scenes["another path"] = [adapted(7, other)]
    second = play(model, scenes, **lora)
    assert list(hits(second).values())[:4] == [512, 512, 0, 512]
    assert_same(second["same"], first["local"])
    assert second["its local hit"]["tokens"] != first["local"]["tokens"]
    scenes = {
        "new weights": [adapted()],
        "nothing was saved from the mixed cache": [FORGET, adapted(tokens=longer)],
        "nor under a path whose weights were never read": [adapted(2, other)],
    }
    third = play(model, scenes, **lora)
    assert list(hits(third).values()) == [512, 512, 0]
    assert_same(third["new weights"], second["its local hit"])


def test_images_share_by_content_and_processing(tmp_path):
    model, tokens = save_llava(tmp_path / "model"), [*TOKENS[:300], IMAGE_TOKEN, *TOKENS[316:]]
    red, blue = ([generate(tokens, image=colour)] for colour in ("red", "blue"))
    arguments = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1}}
    first = play(model, {"computed": red, "local": red}, **arguments)
    second = play(model, {"another": blue, "same": [FORGET, *red]}, **arguments)
    assert hits(second) == {"another": 256, "same": 512}
    assert_same(second["same"], first["local"])
    with pytest.raises(AssertionError):
        assert_same(second["another"], first["local"], tolerance=1e-3)

    (file,) = model.glob("*processor_config.json")
    settings = json.loads(file.read_text())
    settings.get("image_processor", settings)["do_normalize"] = False
    file.write_text(json.dumps(settings))
    assert hits(play(model, {"processed otherwise": red}, **arguments)) == {
        "processed otherwise": 0
    }
    no_caches = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    with pytest.raises(RuntimeError, match="names an image by its request's number"):
        play(model, {}, **arguments, **no_caches)


def test_embeddings_salts_prompt_logprobs_and_several_answers(model):
    scenes = {
        "tokens": [generate()],
        "embeddings": [generate(embeddings=1)],
        "salted": [generate(cache_salt="a")],
        "several answers": [generate(sampling={"n": 3, "temperature": 1, "seed": 1})],
        "prompt logprobs": [generate(sampling={"prompt_logprobs": 0})],
    }
    arguments = {"enable_prompt_embeds": True}
    plain = play(model, {name: scene * 2 for name, scene in scenes.items()}, None, **arguments)
    play(model, scenes, **arguments)
    scenes |= {"other embeddings": [generate(embeddings=2)], "salt": [generate(cache_salt="b")]}
    seen = play(model, {name: [FORGET, *scene] for name, scene in scenes.items()}, **arguments)
    assert list(hits(seen).values()) == [512, 512, 512, 512, 0, 0, 0]
    for name, expected in plain.items():
        assert_same(seen[name], expected, tolerance=0.1 if HAS_GPU and "several" in name else 1e-4)


@pytest.mark.parametrize(("task", "hit"), [("embed", 512), ("token_embed", 0)])
def test_pooling_gives_what_it_gives_without_a_pool(tmp_path, task, hit):
    model, step = save_tokenizer(save_llama(tmp_path / "model")), ["embed", TOKENS, task]
    arguments = {"runner": "pooling", "convert": "embed", "pooler_config": {"task": task}}
    arguments["skip_tokenizer_init"] = False
    _, expected = run_engine(model, None, [step, step], **arguments)
    run_engine(model, TRANSFER, [step], **arguments)
    (seen,) = run_engine(model, TRANSFER, [step], **arguments)
    assert seen["cached"] == expected["cached"] == hit
    assert seen["values"] == pytest.approx(expected["values"], abs=1e-5)


def test_pooling_that_needs_every_token_is_refused(model):
    arguments = {"runner": "pooling", "convert": "embed", "max_num_batched_tokens": 2048}
    with pytest.raises(RuntimeError, match="this kind of pooling"):
        run_engine(model, TRANSFER, [], pooler_config={"seq_pooling_type": "MEAN"}, **arguments)
