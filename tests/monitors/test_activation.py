import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepwatch as sw
from tests.support import toy
from tests.support.faults import incidents
from tests.support.hosts.job import Job


def figures(outputs):
    values = torch.cat([each.detach().double().flatten() for each in outputs])
    return pytest.approx([math.sqrt((values**2).mean()), values.abs().max().item()], rel=1e-5)


def logged(row, name):
    return [row[f"activation_rms/{name}"], row[f"activation_max/{name}"]]


@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_rms_and_maximum_cover_all_micro_batches_of_the_due_steps(host, run_dir, precision):
    class Hooks(sw.Callback):
        def on_batch_end(self, run):
            counts[run.step, run.stage] = len(run.model.up._forward_hooks)

        def on_step_start(self, run):
            outputs[run.step] = []

    model, outputs, counts = host.Model(), {}, {}
    model.down.register_forward_hook(
        lambda _, __, out: outputs[max(outputs)].append(out) if out.requires_grad else None
    )
    job = Job(accumulate=2, precision=precision, evaluate_every=2)
    host.run(
        job, run_dir, model=model, callbacks=[sw.ActivationMonitor(3), Hooks()], defaults=False
    )

    rows = {row["step"]: row for row in sw.read_metrics(run_dir) if "activation_rms/up" in row}
    assert list(rows) == [3, 6]
    assert all(logged(row, "down") == figures(outputs[step]) for step, row in rows.items())
    assert [moment for moment, count in counts.items() if count] == [(3, "train"), (6, "train")]


def test_a_loop_of_your_own_is_seen_and_its_evaluations_are_not(run_dir):
    model, watch = toy.watch(run_dir, callbacks=[sw.ActivationMonitor(1, target=r"net\.0")])
    expected = []
    with watch:
        for x, y in toy.batches(3):
            expected.append(figures([nn.functional.linear(x, *model.net[0].parameters())]))
            watch.backward(model(x, y))
            watch.step()
            with watch.evaluating():
                model(100 * x, y)
    assert [logged(row, "net.0") for row in sw.read_metrics(run_dir)] == expected
    assert not any(key.endswith("net.1") for key in sw.read_metrics(run_dir)[0])
    assert not model.net[0]._forward_hooks


def test_the_first_module_that_is_not_finite_is_named_once(host, run_dir):
    model = host.Model()
    model.drop = nn.Threshold(100.0, math.inf)
    host.run(Job(steps=3), run_dir, model=model, callbacks=[sw.ActivationMonitor(1)])

    (incident,) = [each for each in incidents(run_dir) if "module" in each["evidence"]]
    assert (incident["step"], incident["evidence"]["module"]) == (1, "drop")
    assert "is drop, after up peaked at" in incident["message"]


def test_recomputed_and_nested_outputs_count_once(run_dir):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(4, 3)

        def forward(self, x, y):
            self.outputs = [checkpoint(self.rnn, x, use_reentrant=False)[0], self.rnn(5 * x)[0]]
            return sum(each.sum() for each in self.outputs)

    model = Model()
    toy.train(run_dir, 1, model=model, callbacks=[sw.ActivationMonitor(1)])
    assert logged(sw.read_metrics(run_dir)[0], "rnn") == figures(model.outputs)


@pytest.mark.parametrize("every", [1, 2])
def test_a_compiled_model_is_left_as_it_is_with_a_warning(run_dir, said, every):
    model = torch.compile(toy.Regressor(), backend="eager", fullgraph=True)
    toy.train(run_dir, 4, model=model, callbacks=[sw.ActivationMonitor(every)])
    assert len(said("cannot see into torch.compile")) == 1
    assert toy.values(run_dir, "activation_rms/net") == []


def test_a_target_that_matches_nothing_is_an_error(run_dir):
    with pytest.raises(sw.ConfigError, match="matches no module"):
        toy.train(run_dir, callbacks=[sw.ActivationMonitor(target="attention")])
