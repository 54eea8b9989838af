"""Small generated checkpoints, whose output depends on every token of the context."""

import functools
import json
import random
import re

import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
VOCABULARY = 512
IMAGE_TOKEN = 2
SMALL_MODEL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}


def save_model(folder, family, seed=0, edit=None, **shape):
    """`edit` changes the tensors, given by name."""
    import transformers

    torch.manual_seed(seed)
    model_class = getattr(transformers, f"{family}ForCausalLM")
    model_class(model_class.config_class(**SMALL_MODEL | shape)).save_pretrained(folder)
    return _edited(folder, edit) if edit else folder


def _edited(folder, edit):
    from safetensors.torch import load_file, save_file

    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(edit(tensors), folder / "model.safetensors", {"format": "pt"})
    return folder


def save_llama(folder, seed=0, **shape):
    return save_model(folder, "Llama", seed, **shape)


def save_adapter(folder, seed):
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    shapes = {"A": (8, SMALL_MODEL["hidden_size"]), "B": (8 * SMALL_MODEL["head_dim"], 8)}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{half}.weight": (
            torch.randn(shape) / 5
        )
        for layer in range(SMALL_MODEL["num_hidden_layers"])
        for half, shape in shapes.items()
    }
    save_file(tensors, folder / "draft")
    (folder / "draft").replace(folder / "adapter_model.safetensors")
    return folder


def save_tokenizer(folder):
    """Token n is the word "wn"."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}w3 {{ message['content'] }} {% endfor %}w4"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(folder)
    return folder


def save_llava(folder):
    """An image becomes 16 tokens."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    names = ["<image>" if n == IMAGE_TOKEN else f"w{n}" for n in range(VOCABULARY)]
    words = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        transformers.PreTrainedTokenizerFast(tokenizer_object=words),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    vision = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **vision, num_hidden_layers=2, image_size=32, patch_size=8
        ),
        text_config=transformers.LlamaConfig(**SMALL_MODEL),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=16,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM expects the names that published checkpoints have.
    published = functools.partial(re.sub, r"vision_tower\.(?!vision)", "vision_tower.vision_model.")
    return _edited(folder, lambda tensors: {published(k): v for k, v in tensors.items()})


def prompt(length, seed=0):
    """With one seed, a shorter prompt is a prefix of a longer one."""
    generator = random.Random(seed)
    return [generator.randrange(3, VOCABULARY) for _ in range(length)]
