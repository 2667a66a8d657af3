import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import stepwatch as sw
from tests.compression.helpers import Seen, data, network, same, train, zeros
from tests.support import toy
from tests.support.hosts.job import Job, TinyLM


def pruned_at_once(run_dir, model, sparsity=None, **options):
    train(run_dir, sw.MagnitudePruningModifier(sparsity, end=0, **options), 0, model=model)
    return model


@pytest.mark.parametrize(
    ("name", "arguments", "share"),
    [
        ("linear", {}, lambda p: p),
        ("cubic", {}, lambda p: 1 - (1 - p) ** 3),
        ("polynomial", {}, lambda p: p**2),
        ("polynomial", {"exponent": 3}, lambda p: p**3),
        ("polynomial_decay", {}, lambda p: 1 - (1 - p) ** 2),
    ],
)
def test_each_curve_gives_its_exact_sparsity_and_holds_the_last(run_dir, name, arguments, share):
    seen = Seen(lambda run: zeros(run.model[0].weight))
    modifier = sw.MagnitudePruningModifier(0.9, 0.1, name, arguments, start=2, end=6)
    train(run_dir, modifier, 9, callbacks=[seen])
    rising = [math.floor((0.1 + 0.8 * share(p)) * 512 + 1e-9) for p in (0, 0.25, 0.5)]
    assert seen.values == [0, 0, *rising, 460, 460, 460, 460]


def test_multi_step_takes_the_latest_step_reached(run_dir):
    seen = Seen(lambda run: zeros(run.model[0].weight))
    steps = {"steps": [[1, 0.25], ["0.3ep", 0.5], [5, 0.75]]}
    modifier = sw.MagnitudePruningModifier(update_scheduler="multi_step", scheduler_args=steps)
    train(run_dir, modifier, 7, callbacks=[seen])
    assert seen.values == [0, 128, 128, 256, 256, 384, 384]


def test_it_trains_as_a_loop_that_masks_by_hand(run_dir):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    weights = [model[0].weight, model[2].weight]
    for step, batch in enumerate(data(8)):
        if step <= 4:
            counts = [int(0.125 * step * each.numel()) for each in weights]
            places = [w.abs().flatten().argsort()[:n] for w, n in zip(weights, counts, strict=True)]
        for weight, place in zip(weights, places, strict=True):
            weight.data.view(-1)[place] = 0
        (model(batch) - 1).square().mean().backward()
        for weight, place in zip(weights, places, strict=True):
            weight.grad.view(-1)[place] = 0
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        for weight, place in zip(weights, places, strict=True):
            weight.data.view(-1)[place] = 0
    modifier = sw.MagnitudePruningModifier(0.5, update_scheduler="linear", end=4)
    assert same(train(run_dir, modifier, 8, clip_norm=0.1), model)


@pytest.mark.parametrize("compiled", [False, True])
def test_pruned_weights_stay_zero_under_momentum_and_decay(host, run_dir, compiled):
    seen = Seen(lambda run: run.model.up.weight.detach() == 0)
    compression = sw.Compression(sw.MagnitudePruningModifier(0.5, start=2, end=2))
    job = Job(accumulate=2, compiled=compiled)
    model = host.run(job, run_dir, callbacks=[compression, seen]).model
    assert [int(each.sum()) for each in seen.values] == [0, 64, 64, 64, 64, 64]
    assert all(torch.equal(each, seen.values[1]) for each in seen.values[2:])
    assert zeros(model.embed.weight) == 44  # It is tied to the head.
    TinyLM().load_state_dict(model.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("sparsity", [0.29, 0.5, 0.999, 1.0])
def test_ties_do_not_change_the_count(run_dir, dtype, sparsity):
    model = nn.Linear(10, 10, dtype=dtype)
    model.weight.data = torch.arange(100).view(10, 10).remainder(3).add(1).to(dtype)
    before = model.weight.detach().clone()
    gone = pruned_at_once(run_dir, model, sparsity).weight == 0
    assert gone.sum() == {0.29: 29, 0.5: 50, 0.999: 99, 1.0: 100}[sparsity]
    assert sparsity == 1 or before[gone].max() <= before[~gone].min()


def test_global_pruning_is_torchs_own(run_dir):
    expected = network()
    weights = [(expected[0], "weight"), (expected[2], "weight")]
    prune.global_unstructured(weights, prune.L1Unstructured, amount=0.75)
    model = pruned_at_once(run_dir, network(), 0.75, apply_globally=True)
    assert all(torch.equal(model[i].weight, expected[i].weight) for i in (0, 2))


@pytest.mark.parametrize("make", [lambda: nn.Linear(16, 8), lambda: nn.Conv2d(4, 8, 3)])
@pytest.mark.parametrize(("structure", "dim"), [("channel", 0), ("filter", 1)])
def test_channels_and_filters_are_torchs_own(run_dir, make, structure, dim):
    model, expected = make(), make()
    expected.load_state_dict(model.state_dict())
    prune.ln_structured(expected, "weight", 0.25, n=1, dim=dim)
    pruned_at_once(run_dir, model, 0.25, mask_structure=structure)
    assert torch.equal(model.weight, expected.weight)


def test_the_blocks_of_least_magnitude_go(run_dir):
    model = nn.Linear(16, 8)
    corners = [(row, column) for row in range(0, 8, 2) for column in range(0, 16, 4)]
    blocks = [model.weight.data[row : row + 2, column : column + 4] for row, column in corners]
    blocks.sort(key=lambda block: float(block.abs().sum()))
    pruned_at_once(run_dir, model, 0.4, mask_structure="block_2,4")
    assert [zeros(block) for block in blocks] == [8] * 6 + [0] * 10


def gpt2_linear():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(6, 8)


@pytest.mark.parametrize(
    ("make", "inputs"),
    [(lambda: nn.Linear(8, 6), 1), (lambda: nn.Conv2d(8, 6, 3), 1), (gpt2_linear, 0)],
)
def test_two_of_each_four_inputs_stay(run_dir, make, inputs):
    model = make()
    before = model.weight.detach().movedim(inputs, -1).reshape(-1, 4).clone()
    after = pruned_at_once(run_dir, model, mask_structure="2:4").weight.movedim(inputs, -1)
    for old, new in zip(before.tolist(), after.reshape(-1, 4).tolist(), strict=True):
        assert {each for each in new if each} == set(sorted(old, key=abs)[2:])


def test_n_of_m_is_reached_gradually(run_dir):
    seen = Seen(lambda run: (run.model[0].weight.view(-1, 4) == 0).sum(1))
    modifier = sw.MagnitudePruningModifier(update_scheduler="linear", mask_structure="2:4", end=4)
    train(run_dir, modifier, 5, callbacks=[seen])
    assert [int(each.sum()) for each in seen.values] == [0, 64, 128, 256, 256]
    assert max(each.max() for each in seen.values) == 2


def test_a_shape_that_does_not_fit_is_named(run_dir):
    with pytest.raises(sw.ConfigError, match=r"0.weight, of shape \(32, 16\), does not divide"):
        pruned_at_once(run_dir, network(), 0.5, mask_structure="block_3,3")


@pytest.mark.parametrize(
    ("targets", "ignore", "expected"),
    [
        ("up", [], ["up.weight"]),
        (["up.bias", "re:d.*weight"], [], ["up.bias", "down.weight"]),
        (nn.Linear, "head", ["up.weight", "down.weight"]),
        ("Linear", "re:(up|down)", ["embed.weight"]),
        ("__ALL__", [], ["embed.weight", "up.weight", "down.weight"]),
    ],
)
def test_targets(run_dir, targets, ignore, expected):
    model = pruned_at_once(run_dir, TinyLM(), 0.5, targets=targets, ignore=ignore)
    assert [name for name, each in model.named_parameters() if zeros(each)] == expected


def test_each_weight_of_one_module_has_its_own_mask(run_dir):
    model = pruned_at_once(run_dir, nn.LSTM(4, 8), 0.5, targets="LSTM")
    assert (zeros(model.weight_ih_l0), zeros(model.weight_hh_l0)) == (64, 128)


def test_constant_pruning_holds_the_zeros_until_its_end(run_dir):
    model = network()
    model[0].weight.data[:, :4] = 0
    seen = Seen(lambda run: (zeros(run.model[0].weight[:, :4]), zeros(run.model[0].weight)))
    train(run_dir, sw.ConstantPruningModifier(end=3), 4, model=model, callbacks=[seen])
    assert seen.values == [(128, 128)] * 3 + [(0, 0)]


def test_the_guards_do_not_take_pruning_for_a_divergence(run_dir):
    batches = [batch + 3 for batch in data()]
    modifier = sw.MagnitudePruningModifier(0.9, start=100, end=100)
    guards = [sw.SpikeGuard(), sw.Rollback(every=25)]
    train(run_dir, modifier, 160, batches=batches, callbacks=guards)
    losses = toy.series(run_dir, "train/loss")
    assert losses[101] > 50 * losses[100]
    assert sw.read_incidents(run_dir) == []
