"""Masks and quantization go through checkpoints and rollbacks."""

import pytest
import torch

import stepwatch as sw
from tests.compression.helpers import Seen, both, data, network, same, train, zeros
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.hosts import TRAINERS
from tests.support.hosts.job import Job


@pytest.mark.parametrize("stop", [2, 6, 7, 10])
def test_a_resume_ends_with_the_bits_of_the_unbroken_run(host, run_dir, stop):
    def run(folder, seed, *extra):
        job = Job(steps=10, accumulate=2, dropout=0.3, shuffle=True, seed=seed)
        callbacks = [sw.Compression(both()), sw.CheckpointSaver(save_interval=100), *extra]
        return host.run(job, run_dir / folder, callbacks=callbacks).model

    unbroken = run("unbroken", 1)
    run("resumed", 1, Ask("stop", stop))
    assert same(run("resumed", 2), unbroken)
    assert [each["step"] for each in toy.manifest(run_dir / "resumed")["starts"]] == [0, stop]
    losses = [toy.values(run_dir / each, "train/loss") for each in ("resumed", "unbroken")]
    assert losses[0] == losses[1]
    assert hasattr(unbroken.up.weight, "qdata") and zeros(unbroken.up.weight) >= 96


@pytest.mark.parametrize("name", TRAINERS.params)
def test_a_trainers_own_checkpoint_has_the_masks(run_dir, name):
    host = TRAINERS[name]
    unbroken = host.run(Job(steps=10), run_dir / "a", callbacks=[sw.Compression(both())]).model
    first = host.run(Job(steps=4), run_dir, callbacks=[sw.Compression(both())], saves=True)
    options = {"callbacks": [sw.Compression(both())], "checkpoint": first.checkpoint()}
    assert same(host.run(Job(steps=10), run_dir, **options).model, unbroken)


def test_pruning_half_twice_is_the_same_with_a_save_in_between(run_dir):
    def run(folder, steps):
        recipe = [
            sw.MagnitudePruningModifier(0.5, start=1, end=1),
            sw.MagnitudePruningModifier(0.75, start=4, end=4),
        ]
        return train(run_dir / folder, recipe, steps, callbacks=[sw.CheckpointSaver()])

    assert zeros(run("resumed", 3)[0].weight) == 256
    assert zeros(run("resumed", 5)[0].weight) == 384
    assert same(run("resumed", 8), run("unbroken", 8))


def test_a_weight_that_is_zero_but_not_pruned_stays_free_after_a_resume(run_dir):
    def run(folder, steps):
        model = network()
        model[0].weight.data[:, :8] = 0
        batches = [batch * (torch.arange(16) >= 8 - 8 * (i > 2)) for i, batch in enumerate(data())]
        options = {"model": model, "batches": batches, "callbacks": [sw.CheckpointSaver()]}
        return train(run_dir / folder, sw.MagnitudePruningModifier(0.25, end=0), steps, **options)

    assert zeros(run("resumed", 2)[0].weight) == 256
    resumed = run("resumed", 6)
    assert zeros(resumed[0].weight) == 128 and same(resumed, run("unbroken", 6))


def test_a_state_without_its_weights_is_noticed(run_dir, said):
    def callbacks():
        return [sw.Compression(sw.MagnitudePruningModifier(0.5, end=0))]

    state = toy.train(run_dir, 2, callbacks=callbacks()).state_dict()
    model = toy.Regressor()
    toy.train(run_dir, 3, model=model, state=state, callbacks=callbacks())
    assert said("net.0.weight does not match the mask") and zeros(model.net[0].weight) == 16


def test_a_rollback_takes_masks_and_quantization_back_with_the_weights(host, run_dir):
    class AfterRollback(sw.Callback):
        def on_rollback(self, run):
            self.zeros = run.model.up.weight.detach() == 0
            self.quantizers = len(list(run.model.up.children()))

    recipe = [
        sw.MagnitudePruningModifier(0.75, 0.25, targets="up", end=5),
        sw.QuantizationModifier(start=3, in_place=False),
    ]
    seen, after = Seen(lambda run: run.model.up.weight.detach() == 0), AfterRollback()
    callbacks = [sw.Rollback(), sw.Compression(recipe), Ask("rollback", 6), after, seen]
    host.run(Job(steps=8), run_dir, callbacks=callbacks)
    assert torch.equal(after.zeros, seen.values[0]) and after.quantizers == 0
    assert [int(each.sum()) for each in seen.values][4:] == [96] * 4
    # The last mask is chosen anew, from the restored weights.
    smallest = host.Model().up.weight.abs().flatten().argsort()[:96]
    assert seen.values[-1].flatten()[smallest].all()
    assert (run_dir / "artifacts/quantized_model.pt").exists()
