"""What `stepwatch run` finds within a process."""

import contextlib
from pathlib import Path

import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.hosts.automatic.loops import Loops
from tests.hosts import test_turns
from tests.support import toy
from tests.support.hosts import observed
from tests.support.hosts.job import Job
from tests.support.table import is_supported
from tests.test_contract import CASES


class Process:
    is_trainers_worker = False

    def __init__(self, config=None):
        self._config, self.runs = config, 0

    def may_start(self):
        return True

    @contextlib.contextmanager
    def starting(self):
        self.runs += 1
        yield {"config": self._config, "run_dir": f"run{self.runs}"}


@contextlib.contextmanager
def found(config=None):
    backward = torch.autograd.backward
    with contextlib.closing(Loops(process := Process(config))):
        yield process
    assert torch.autograd.backward is backward
    assert not nn.modules.module._global_module_registration_hooks


def train(model, optimizer, steps=3):
    for batch in toy.batches(steps):
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def layers_of(run_dir):
    return {
        key.removeprefix("grad_norm/") for key in sw.read_metrics(run_dir)[0] if "grad_norm/" in key
    }


LAYERS = {"callbacks": {"grad_monitor": {"log_layer_grad_norms": True}}}


def test_the_model_is_the_module_that_is_called_and_not_its_holder():
    with found(LAYERS):
        model = toy.Regressor()
        holder = nn.ModuleDict({"online": model, "average": toy.Regressor()})
        optimizer = torch.optim.SGD(model.net[-1].parameters())
        train(torch.compile(holder.online, backend="eager"), optimizer)
    assert layers_of("run1") == {"net.3.weight", "net.3.bias"}
    assert toy.values("run1", "train/samples") == [4, 8, 12]


def test_each_fold_is_a_run_and_an_optimizer_of_mere_tensors_is_none():
    with found() as process:
        for steps in (2, 3):
            model = toy.Regressor()
            train(model, torch.optim.SGD(model.parameters()), steps)
            noise = torch.zeros(2, requires_grad=True)
            attack = torch.optim.Adam([noise])
            noise.sum().backward()
            attack.step()
    assert [len(sw.read_metrics(f"run{n}")) for n in range(1, process.runs + 1)] == [2, 3]
    assert "optimizer0/loss" not in sw.read_metrics("run2")[0]


def test_two_models_that_step_in_turn_are_one_run():
    with found() as process:
        rows = test_turns.by_hand(test_turns.Gan()).rows
    assert process.runs == 1
    for row, expected in zip(sw.read_metrics("run1"), rows, strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["lbfgs", "sam"])
def test_an_optimizer_with_a_closure_is_counted_from_its_first_step(kind):
    with found():
        _, firsts = test_turns.with_closures(kind, None, toy.batches(3), None)
    assert toy.values("run1", "train/loss") == pytest.approx([loss for loss, _ in firsts])


def test_checkpoints_are_refused_in_a_loop_before_its_first_update():
    model = toy.Regressor()
    with (
        found({"callbacks": {"checkpoint_saver": {}}}),
        pytest.raises(sw.UnsupportedError, match="Watch"),
    ):
        train(model, torch.optim.SGD(model.parameters()))
    assert (toy.same_weights(model, toy.Regressor()), Path("run1").exists()) == (True, False)


def test_every_callback_that_the_docs_allow_runs_without_failing():
    Path("stepwatch.yaml").write_text(
        "callbacks:\n"
        + "".join(f"  {k}: {v}\n" for k, v in dict(CASES).items() if is_supported(k, "observed"))
    )
    with found("stepwatch.yaml"):
        observed.run(Job(steps=7, accumulate=2), None, attach=False)
    (start,) = toy.manifest(Path("run1"))["starts"]
    assert (start["status"], start["end_step"]) == ("finished", 7)
    assert len(start["callbacks"]) > 20
    assert {each["failures"] for each in start["callbacks"].values()} == {0}
