import contextlib
import re
import sqlite3
import string
import sys

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import stepwatch as sw
from examples.ema_callback import EMA
from examples.sqlite_sink import SQLite
from tests.hosts.ranks.launch import run_script
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.faults import BadWeights
from tests.support.processes import ROOT, python, torchrun

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


def test_plain_loop():
    assert "step 280" in run_script(EXAMPLES / "plain_loop.py")
    assert toy.series("runs/plain_loop", "eval/accuracy")[280] > 0.9


@pytest.mark.parametrize(
    "name", ["observed_loop", "accelerate_loop", "fabric_loop", "unedited", "pipeline"]
)
def test_each_way_in_learns(name):
    script = EXAMPLES / f"{name}.py"
    if name == "unedited":
        python("-m", "stepwatch", "run", "--", sys.executable, script)
    else:
        {"pipeline": torchrun, "observed_loop": python}.get(name, run_script)(script)
    assert min(toy.values(f"runs/{name}", "train/loss")[-10:]) < 0.2
    assert sw.read_status(f"runs/{name}")["health"] == "healthy"


def test_gan():
    run_script(EXAMPLES / "gan.py")
    assert len(toy.values("runs/gan", "optimizer1/grad_norm")) == 256
    assert sw.read_incidents("runs/gan") == []


def test_several_ranks():
    torchrun(EXAMPLES / "several_ranks.py")
    assert toy.values("runs/several_ranks", "train/samples")[-1] == 3 * 4096
    assert toy.values("runs/several_ranks", "train/loss")[-1] < 0.3


def test_lightning_trainer():
    run_script(EXAMPLES / "lightning_trainer.py")
    assert toy.series("runs/lightning_trainer", "eval/accuracy")[280] > 0.9
    assert len(toy.values("runs/lightning_trainer", "grad_norm/net.0.weight")) == 280


def test_huggingface_trainer_on_a_small_local_model():
    letters = {letter: index for index, letter in enumerate(["<end>", *string.printable])}
    tokenizer = Tokenizer(models.BPE(letters, merges=[]))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained("model")
    sizes = {"vocab_size": len(letters), "n_layer": 1, "n_head": 2, "n_embd": 32}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained("model")

    run_script(EXAMPLES / "huggingface_trainer.py", "--model", "model")
    losses = toy.series("runs/huggingface_trainer", "eval/loss")
    assert losses[20] < losses[10]
    assert len(toy.values("runs/huggingface_trainer", "grad_norm/transformer.wte.weight")) == 20


def test_compressed_digits_stay_near_the_dense_model():
    lines = run_script(EXAMPLES / "compress_digits.py").splitlines()[2:]
    dense, one_shot, gradual = ([*map(float, re.findall(r"\| ([\d.]+)", line))] for line in lines)
    assert gradual[0] >= dense[0] - 1.5 > one_shot[0]
    assert gradual[1] >= 90 and gradual[2] < dense[2] / 3


def test_the_ema_and_the_sqlite_sink_run():
    assert "loss of the average" in run_script(EXAMPLES / "ema_callback.py")
    assert "steps: 160\nincidents: [(50, 'nonfinite', 'skip')]" in (
        run_script(EXAMPLES / "sqlite_sink.py")
    )


def test_the_ema_and_the_sqlite_sink_survive_a_resume_and_a_rollback(tmp_path):
    def train(name, steps, *callbacks):
        callbacks = [sw.CheckpointSaver(save_interval=100), EMA(0.5), *callbacks]
        toy.train(tmp_path / name, steps, callbacks=callbacks, sinks=[SQLite()])
        return torch.load(tmp_path / name / "artifacts" / "ema.pt")

    unbroken = train("unbroken", 20)
    train("resumed", 9)
    (tmp_path / "resumed" / "metrics.db").unlink()  # As if a kill had taken the queued rows.
    torch.testing.assert_close(train("resumed", 20), unbroken, rtol=0, atol=0)
    healed = train("healed", 45, sw.Rollback(20), BadWeights([43]), Ask("rollback", 45))
    torch.testing.assert_close(healed, unbroken, rtol=0, atol=0)
    with contextlib.closing(sqlite3.connect(tmp_path / "resumed" / "metrics.db")) as db:
        stored = db.execute("SELECT step, value FROM metrics WHERE key = 'train/loss'").fetchall()
    assert sorted(stored) == list(toy.series(tmp_path / "unbroken", "train/loss").items())
