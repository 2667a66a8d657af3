"""Trainers that others have built on Hugging Face's."""

import math

import pytest
import transformers
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset

import stepwatch as sw
from stepwatch.api import advice
from tests.hosts.huggingface import tiny
from tests.hosts.huggingface.tiny import text
from tests.support import toy
from tests.support.faults import BadLoss, outline

pytestmark = pytest.mark.slow

ARGUMENTS = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
ARGUMENTS |= {"logging_steps": 1, "save_strategy": "no", "num_train_epochs": 1}
ARGUMENTS |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
ROWS = 22  # So the last batch is short.
LENGTHS = [3 + index % 5 for index in range(ROWS)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


def data(**columns):
    return Dataset.from_list(
        [
            {
                name: " " * (name in ("chosen", "rejected"))
                + text(size or length, 100 * len(name) + row)
                for name, size in columns.items()
            }
            for row, length in enumerate(LENGTHS)
        ]
    )


def sft(model, **options):
    config = trl.SFTConfig("out", **ARGUMENTS, **options)
    return trl.SFTTrainer(model, config, train_dataset=data(text=None))


def dpo(model):
    pairs = data(prompt=2, chosen=None, rejected=3)
    return trl.DPOTrainer(model, args=trl.DPOConfig("out", **ARGUMENTS), train_dataset=pairs)


def grpo(model):
    config = trl.GRPOConfig(
        "out", **ARGUMENTS, max_steps=3, num_generations=4, max_completion_length=5
    )
    return trl.GRPOTrainer(
        model,
        lambda completions, **_: [float(len(each)) for each in completions],
        config,
        train_dataset=data(prompt=None),
    )


def embeddings(model):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    encoder = st.SentenceTransformer(tiny.save("bert", transformers.BertModel), device="cpu")
    return st.SentenceTransformerTrainer(
        encoder,
        st.SentenceTransformerTrainingArguments("out", **ARGUMENTS),
        train_dataset=data(anchor=None, positive=9),
        loss=MultipleNegativesRankingLoss(encoder),
    )


def train(build, model, run_dir, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    trainer = build(model)
    if run_dir:
        sw.attach(trainer, run_dir=run_dir, sinks=[], **options)
    trainer.train()
    return trainer


def own_log(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


WITH_EOS = sum(LENGTHS) + ROWS
CASES = {
    "sft": (sft, ROWS, WITH_EOS),
    "padding-free": (lambda model: sft(model, padding_free=True, max_length=None), ROWS, WITH_EOS),
    "packed": (lambda model: sft(model, packing=True, max_length=16), "packs", WITH_EOS),
    "padding-free and padded": (
        lambda model: sft(model, padding_free=True, max_length=None, pad_to_multiple_of=16),
        ROWS,
        WITH_EOS,
    ),
    "dpo": (dpo, ROWS, WITH_EOS + ROWS * (2 + 2 + 3 + 1)),
    "grpo": (grpo, 24, "generated"),
    "sentence-transformers": (embeddings, ROWS, sum(LENGTHS) + 9 * ROWS),
}


@pytest.mark.parametrize("case", CASES)
def test_the_numbers_are_right_and_the_weights_are_the_same(case, model, run_dir, said):
    build, samples, tokens = CASES[case]
    bare = train(build, model, None)
    trainer = train(build, model, run_dir)
    assert toy.same_weights(trainer.model, bare.model)
    for ours, theirs in (("train/loss", "loss"), ("grad/norm", "grad_norm")):
        assert toy.values(run_dir, ours) == pytest.approx(own_log(bare, theirs), rel=1e-4, abs=1e-4)
    last = sw.read_metrics(run_dir)[-1]
    assert last["train/samples"] == (len(bare.train_dataset) if samples == "packs" else samples)
    assert last["train/tokens"] == (
        own_log(bare, "num_tokens")[-1] if tokens == "generated" else tokens
    )
    assert (said(), sw.read_incidents(run_dir)) == ([], [])


@pytest.mark.parametrize("build", [dpo, grpo, embeddings])
def test_a_nan_is_skipped(build, model, run_dir):
    trainer = train(build, model, run_dir, callbacks=[BadLoss([2])])
    assert outline(run_dir) == [(2, "nonfinite", "skip")]
    assert math.isfinite(toy.norm64(trainer.model.parameters()))


def test_advice_names_the_trainers_own_settings(model, run_dir):
    train(lambda m: sft(m, learning_rate=0.0, max_steps=70), model, run_dir)
    (finding,) = (e for e in sw.read_incidents(run_dir) if e["evidence"].get("check") == "zero_lr")
    for message in (finding["message"], str(sw.read_status(run_dir))):
        assert "Check `learning_rate`, and the schedule's `warmup_steps`" in message
        assert advice.STEP_SCHEDULER not in message
