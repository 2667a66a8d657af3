"""Compression beside other things that choose, copy or judge the weights."""

import copy
import pickle

import peft
import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn

import stepwatch as sw
from tests.compression.helpers import Seen, data, network, same, train, zeros
from tests.support import toy
from tests.support.faults import BadWeights
from tests.support.hosts import huggingface, lightning
from tests.support.hosts.job import Job, TinyLM


def test_a_best_checkpoint_from_before_the_compression_is_pointed_out(run_dir, said):
    best = {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
    trainer = huggingface.trainer_for(Job(evaluate_every=2), "out", greater_is_better=True, **best)
    recipe = [sw.MagnitudePruningModifier(0.5, start=2, end=4), sw.QuantizationModifier(start=4)]
    sw.attach(trainer, run_dir=run_dir, callbacks=[sw.Compression(recipe)], sinks=[])
    trainer.train()
    assert trainer.state.best_global_step == 2
    assert said("is NOT pruned") and said("from before QuantizationModifier started")


def test_a_moving_average_is_pruned_again(run_dir, said):
    job = Job(steps=16)
    trainer = lightning.trainer_for(
        job, ".", callbacks=[WeightAveraging(avg_fn=get_ema_avg_fn(0.6))]
    )
    pruning = sw.MagnitudePruningModifier(0.5, start=2, end=4)
    sw.attach(trainer, run_dir=run_dir, callbacks=[sw.Compression(pruning)], sinks=[])
    trainer.fit(model := lightning.model_for(job))
    assert zeros(model.up.weight) == 64 and said("masks were applied again")


def test_lora_adapters_are_left_alone_and_still_save_and_merge(run_dir, said):
    model = peft.get_peft_model(network(), peft.LoraConfig(r=2, target_modules=["0"]))
    recipe = [sw.MagnitudePruningModifier(0.5, end=0), sw.QuantizationModifier()]
    train(run_dir, recipe, model=model)
    layer = model.base_model.model[0]
    assert (zeros(layer.base_layer.weight), zeros(layer.lora_B["default"].weight)) == (256, 0)
    assert said("PEFT does not save") and said("keeps its float weights")
    model.save_pretrained("adapter")
    assert zeros(model.merge_and_unload()[0].weight) < 256


def test_a_layer_of_zeros_loses_no_whole_row(run_dir):
    model = network()
    model[2].weight.data.zero_()
    train(run_dir, sw.MagnitudePruningModifier(0.5, end=0), 2, model=model)
    assert zeros(model[2].weight) == 128 and model[2].weight.any(1).all()


def test_a_reparametrized_weight_is_refused(run_dir):
    model = network()
    nn.utils.parametrizations.weight_norm(model[0])
    with pytest.raises(sw.ConfigError, match=r"0\.parametrizations.*can give NaN"):
        train(run_dir, sw.MagnitudePruningModifier(0.5, end=0), model=model)


def test_a_teacher_inside_the_model_is_not_compressed(run_dir):
    model = lightning.Model()
    model.teacher = TinyLM()
    recipe = [sw.MagnitudePruningModifier(0.5, end=0), sw.QuantizationModifier()]
    recipe.append(sw.OutputDistillationModifier(model.teacher, targets="up"))
    lightning.run(Job(steps=2), run_dir, model=model, callbacks=[sw.Compression(recipe)])
    assert same(model.teacher, TinyLM()) and zeros(model.up.weight) >= 64


def test_a_copy_made_during_the_run_takes_nothing_of_the_run_along(run_dir):
    teacher = nn.Sequential(nn.Linear(16, 5000), nn.Linear(5000, 8))
    seen = Seen(lambda run: pickle.dumps(copy.deepcopy(run.model)))
    recipe = sw.OutputDistillationModifier(teacher)
    model = train(run_dir, recipe, 1, callbacks=[sw.DisableHalfPrecision(), seen])
    (pickled,) = seen.values
    assert len(pickled) < 20_000
    assert torch.equal(pickle.loads(pickled)(data()[0]), model(data()[0]))


def test_a_look_at_other_data_in_evaluation_mode_is_not_distilled(run_dir):
    class Probe(sw.Callback):
        def on_batch_start(self, run, batch):
            run.model.eval()(100 * batch)
            run.model.train()

    first, second = (sw.OutputDistillationModifier(network(seed=5)) for _ in range(2))
    assert same(train(run_dir, first), train(run_dir, second, callbacks=[Probe()]))


def test_kl_over_one_class_is_an_error(run_dir):
    with pytest.raises(sw.ConfigError, match="always 0"):
        train(run_dir, sw.OutputDistillationModifier(nn.Linear(16, 1)), model=nn.Linear(16, 1))


def test_a_divergence_soon_after_a_modifiers_start_is_rolled_back(run_dir):
    callbacks = [sw.Rollback(every=25), BadWeights([103], 100)]
    train(run_dir, sw.QuantizationModifier(start=100), 130, callbacks=callbacks)
    losses = toy.series(run_dir, "train/loss")
    assert losses[104] > 1000 * losses[100] and losses[130] < 5 * losses[100]


@pytest.mark.parametrize("adds", [False, True])
def test_a_recipe_that_was_edited_before_a_resume_is_followed(run_dir, said, adds):
    def first():
        return sw.MagnitudePruningModifier(0.5, targets="0", end=2)

    train(run_dir, first(), 4, callbacks=[sw.CheckpointSaver()])
    new = sw.MagnitudePruningModifier(0.75, targets="2" if adds else "0", end=6)
    model = train(run_dir, [new, first()] if adds else new, 8, callbacks=[sw.CheckpointSaver()])
    assert (zeros(model[0].weight), zeros(model[2].weight)) == ((256, 192) if adds else (384, 0))
    assert bool(said("has changed since the checkpoint")) != adds
