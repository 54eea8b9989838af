"""Small generated checkpoints, whose output depends on every token of the context."""

import random

import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
VOCABULARY = 512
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


def save_llama(folder, seed=0, **shape):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    LlamaForCausalLM(LlamaConfig(**SMALL_MODEL | shape)).save_pretrained(folder)
    return folder


def save_tokenizer(folder):
    """Token n is the word "wn"."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}w3 {{ message['content'] }} {% endfor %}w4"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return folder


def prompt(length, seed=0):
    """With one seed, a shorter prompt is a prefix of a longer one."""
    generator = random.Random(seed)
    return [generator.randrange(3, VOCABULARY) for _ in range(length)]
