import sys

import pytest
import torch
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis, quantize_
from torchao.quantization.qat import QATConfig

import stepwatch as sw
from tests.compression.helpers import Seen, data, network, same, train
from tests.support import toy
from tests.support.hosts.job import Job, TinyLM
from tests.support.processes import python

FILE = "artifacts/quantized_model.pt"


def test_it_trains_and_converts_as_torchaos_own_flow_with_the_same_optimizer(run_dir):
    model, config = network(), Int8DynamicActivationIntxWeightConfig(torch.int8, PerAxis(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    for step, batch in enumerate(data(6)):
        if step == 3:
            quantize_(model, QATConfig(config, step="prepare"))
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    quantize_(model, QATConfig(config, step="convert"))
    assert same(train(run_dir, sw.QuantizationModifier(start=3), 6), model)


@pytest.mark.parametrize(
    ("options", "levels", "scales"),
    [
        ({"scheme": "W8A8"}, 256, (8, 1)),
        ({"scheme": "W4A16"}, 16, (8, 1)),
        ({"scheme": "W4A8", "group_size": 8}, 16, (8, 4)),
    ],
)
def test_the_converted_model_computes_what_was_trained(run_dir, options, levels, scales):
    probe = data(1)[0]
    seen = Seen(lambda run: run.model(probe).detach())
    model = train(run_dir, sw.QuantizationModifier(**options), callbacks=[seen])
    weight = model[2].weight
    assert weight.qdata.dtype == torch.int8 and weight.scale.shape == scales
    assert -levels // 2 <= weight.qdata.min() and levels // 2 - 1 == weight.qdata.max()
    assert torch.equal(model(probe), seen.values[-1])
    assert not [name for layer in model for name in vars(layer) if name == "forward"]


@pytest.mark.slow
def test_the_finished_model_loads_without_stepwatch(run_dir):
    recipe = [sw.MagnitudePruningModifier(0.5, end=2), sw.QuantizationModifier(scheme="W4A8")]
    model = train(run_dir, recipe)
    torch.save(model.state_dict(), "own.pt")
    torch.save((data(1)[0], model(data(1)[0])), "probe.pt")
    script = f"""
import sys, torch, torchao
sys.modules["stepwatch"] = None
x, expected = torch.load("probe.pt")
for file in ("own.pt", {str(run_dir / FILE)!r}):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
    model.load_state_dict(torch.load(file), assign=True)
    print(torch.equal(model(x), expected), int((model[0].weight.qdata == 0).sum()) >= 256)
"""
    assert python("-c", script).stdout.split() == ["True"] * 4


def test_it_starts_at_step_3_under_bf16_autocast(host, run_dir):
    job = Job(steps=8, precision="bf16", evaluate_every=4)
    host.run(job, run_dir / "float")
    compression = sw.Compression(sw.QuantizationModifier(scheme="W4A8", start=3))
    model = host.run(job, run_dir / "qat", callbacks=[compression]).model
    plain, losses = (toy.values(run_dir / name, "train/loss") for name in ("float", "qat"))
    assert losses[:3] == plain[:3] and losses[3] != plain[3]
    assert losses[-1] < 0.8 * losses[3]
    reloaded = TinyLM()
    reloaded.load_state_dict(torch.load(run_dir / "qat" / FILE), assign=True)
    assert torch.equal(reloaded.up.weight.qdata, model.up.weight.qdata)


def test_evaluating_and_saving_change_nothing(host, run_dir):
    def run(name, job, *callbacks):
        recipe = [sw.MagnitudePruningModifier(0.5, end=4), sw.QuantizationModifier(start=1)]
        return host.run(job, run_dir / name, callbacks=[sw.Compression(recipe), *callbacks]).model

    assert same(
        run("plain", Job()), run("busy", Job(evaluate_every=2), sw.CheckpointSaver(save_interval=1))
    )


def test_the_live_model_can_be_left_as_floats(run_dir):
    model = train(run_dir, sw.QuantizationModifier(in_place=False))
    assert type(model[0].weight) is nn.Parameter
    assert torch.load(run_dir / FILE)["0.weight"].qdata.dtype == torch.int8


def test_a_crash_converts_nothing(run_dir):
    model = network()
    with pytest.raises(ZeroDivisionError):
        crash = Seen(lambda run: 1 / (3 - run.step))
        train(run_dir, sw.QuantizationModifier(), model=model, callbacks=[crash])
    assert type(model[0].weight) is nn.Parameter and not list(model[0].children())


def test_torchs_transformer_evaluates_with_the_rounding(run_dir):
    def output(run):
        with torch.no_grad():
            return [run.model.train(mode)(torch.ones(1, 2, 16).cumsum(2)) for mode in (False, True)]

    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    seen = Seen(output)
    train(run_dir, sw.QuantizationModifier(scheme="W2A16"), 1, model=model, callbacks=[seen])
    torch.testing.assert_close(*seen.values[0])
    assert type(model.self_attn.out_proj.weight) is nn.Parameter


@pytest.mark.parametrize(("ignore", "tied"), [([], True), (["lm_head"], False), ([], False)])
def test_a_transformers_model_saves_and_reloads_in_its_own_way(run_dir, ignore, tied):
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    from tests.support.hosts.huggingface import trainer_for

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=16, num_attention_heads=2, tie_word_embeddings=tied, **sizes)
    trainer = trainer_for(Job(steps=2), "out", LlamaForCausalLM(config))
    recipe = [
        sw.QuantizationModifier(targets="LlamaMLP", scheme="W4A16"),
        sw.QuantizationModifier(ignore=["LlamaMLP", *ignore]),
    ]
    sw.attach(trainer, run_dir=run_dir, callbacks=[sw.Compression(recipe)], sinks=[])
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 3
    trainer.save_model("saved")
    reloaded, tokens = AutoModelForCausalLM.from_pretrained("saved"), torch.arange(9)[None]
    assert reloaded.model.layers[0].mlp.up_proj.weight.target_dtype == torch.int4
    assert torch.equal(reloaded(tokens).logits, trainer.model(tokens).logits)


def test_the_trainer_saves_a_converted_model_of_the_users_own(run_dir):
    from tests.support.hosts.huggingface import trainer_for

    trainer = trainer_for(Job(steps=2), "out")
    sw.attach(trainer, run_dir=run_dir, callbacks=[sw.Compression(sw.QuantizationModifier())])
    trainer.train()
    trainer.save_model("saved")
    saved = torch.load("saved/pytorch_model.bin")
    assert torch.equal(saved["up.weight"].qdata, trainer.model.up.weight.qdata)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (lambda: sw.QuantizationModifier(group_size=32), "16 inputs of 0 do not divide"),
        (lambda: sw.QuantizationModifier(targets="Tanh"), "'Tanh' matches no plain nn.Linear"),
        (lambda: sw.QuantizationModifier(scheme="FP8"), "as in W8A8"),
        (lambda: [sw.QuantizationModifier(), sw.QuantizationModifier(targets="2")], "target 2;"),
    ],
)
def test_what_cannot_be_quantized_is_named(run_dir, recipe, message):
    with pytest.raises(sw.ConfigError, match=message):
        train(run_dir, recipe())


def test_a_converted_model_is_not_trained_again(run_dir):
    model = train(run_dir, sw.QuantizationModifier())
    with pytest.raises(sw.ConfigError, match=r"already quantized.*in_place=False"):
        train(run_dir, sw.QuantizationModifier(), model=model)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(sw.ConfigError, match=r"pip install 'stepwatch\[torchao\]'$"):
        sw.QuantizationModifier()


def test_a_masked_language_model_keeps_its_tied_head_and_reloads(run_dir):
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = BertForMaskedLM(BertConfig(vocab_size=16, num_attention_heads=2, **sizes))
    train(run_dir, sw.QuantizationModifier(), 0, model=model)
    model.eval().save_pretrained("saved")
    tokens = torch.arange(9)[None]
    assert torch.equal(
        BertForMaskedLM.from_pretrained("saved")(tokens).logits, model(tokens).logits
    )
    assert hasattr(model.bert.encoder.layer[0].output.dense.weight, "qdata")
