import re
import string

import pytest
from tokenizers import Tokenizer, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from tests.support import toy
from tests.support.processes import ROOT, python, torchrun

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


def test_plain_loop():
    assert "step 280" in python(EXAMPLES / "plain_loop.py").stdout
    assert toy.series("runs/plain_loop", "eval/accuracy")[280] > 0.9


def test_several_ranks():
    torchrun(EXAMPLES / "several_ranks.py")
    assert toy.values("runs/several_ranks", "train/samples")[-1] == 3 * 4096
    assert toy.values("runs/several_ranks", "train/loss")[-1] < 0.3


def test_lightning_trainer():
    python(EXAMPLES / "lightning_trainer.py")
    assert toy.series("runs/lightning_trainer", "eval/accuracy")[280] > 0.9
    assert len(toy.values("runs/lightning_trainer", "grad_norm/net.0.weight")) == 280


def test_huggingface_trainer_on_a_small_local_model():
    letters = {letter: index for index, letter in enumerate(["<end>", *string.printable])}
    tokenizer = Tokenizer(models.BPE(letters, merges=[]))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained("model")
    sizes = {"vocab_size": len(letters), "n_layer": 1, "n_head": 2, "n_embd": 32}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained("model")

    python(EXAMPLES / "huggingface_trainer.py", "--model", "model")
    losses = toy.series("runs/huggingface_trainer", "eval/loss")
    assert losses[20] < losses[10]
    assert len(toy.values("runs/huggingface_trainer", "grad_norm/transformer.wte.weight")) == 20


def test_compressed_digits_stay_near_the_dense_model():
    lines = python(EXAMPLES / "compress_digits.py").stdout.splitlines()[2:]
    dense, one_shot, gradual = ([*map(float, re.findall(r"\| ([\d.]+)", line))] for line in lines)
    assert gradual[0] >= dense[0] - 1.5 > one_shot[0]
    assert gradual[1] >= 90 and gradual[2] < dense[2] / 3
