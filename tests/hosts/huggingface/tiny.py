"""A tiny language model with its tokenizer, and texts for it."""

import random

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{index}" for index in range(28)]
SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}


def save(folder, cls=transformers.LlamaForCausalLM):
    vocabulary = {word: index for index, word in enumerate([*SPECIAL.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=names, **SPECIAL
    ).save_pretrained(folder)
    transformers.set_seed(0)
    cls(cls.config_class(eos_token_id=1, **SIZES)).save_pretrained(folder)
    return str(folder)


def text(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))
