"""The loaded state is compared with the state at the save, and what a load lost is put back."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import stepwatch as sw
from tests.support import toy
from tests.support.crashes import crash, last_resume, resume_incidents, saving
from tests.support.hosts.job import Job


def with_unsaved_buffer(model, job):
    model.register_buffer("calls", torch.zeros(()), persistent=False)
    model.up.register_forward_hook(lambda _, __, hidden: hidden + model.calls.add_(0.1))


def with_a_load_that_rounds(model, job):
    def round_it(module, *_):
        module.weight.data.copy_(module.weight.bfloat16())

    model.down.register_load_state_dict_post_hook(round_it)


class CountingAdam(torch.optim.Adam):
    """torch casts an optimizer's state to its parameter's dtype when it loads it."""

    def step(self, closure=None):
        loss = super().step(closure)
        for parameter, state in self.state.items():
            state.setdefault("total", torch.zeros((), dtype=torch.float64)).add_(1 / 3)
            parameter.data.add_(1e4 * (state["total"] - state["total"].float()))
        return loss


def with_wide_optimizer_state(model, job):
    def build(model):
        optimizer = CountingAdam(model.parameters(), 0.05)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    job.optimizer = build


class FreezesAtStepTwo(sw.Callback):
    critical = True

    def on_step_end(self, run):
        if run.step == 2:
            run.model.up.requires_grad_(False)


@pytest.mark.parametrize(
    ("prepare", "lost"),
    [
        (with_unsaved_buffer, "calls"),
        (with_a_load_that_rounds, "down.weight"),
        (with_wide_optimizer_state, "total"),
        (None, "requires_grad of"),
    ],
)
def test_what_a_load_drops_or_alters_is_put_back(host, run_dir, prepare, lost):
    def train(folder, crashes_after=None):
        job, model = Job(steps=5, seed=1), host.Model()
        callbacks = saving(3, crashes_after)
        if prepare:
            prepare(model, job)
        else:
            callbacks.append(FreezesAtStepTwo())
        return host.run(job, folder, model=model, callbacks=callbacks).model

    crash(train, run_dir, 4)
    assert toy.same_weights(train(run_dir), train(run_dir.with_name("unbroken")))
    assert resume_incidents(run_dir) == []
    assert last_resume(run_dir)["state"] == "verified"
    if not (host.__name__.endswith("huggingface") and lost == "down.weight"):
        assert any(lost in name for name in last_resume(run_dir)["put_back"])


def train_loop(run_dir, model, optimizer, crashes_after=None, after_step=lambda step: None):
    options = {"callbacks": saving(4, crashes_after), "run_dir": run_dir, "sinks": []}
    with sw.Watch(model, optimizer, **options) as watch:
        for batch in watch.batches(toy.batches(3), steps=8):
            watch.backward(model(*batch))
            watch.step()
            after_step(watch.clock.step)
    return model


def test_another_dtype_is_told(run_dir):
    def train(dtype, crashes_after=None):
        model = toy.Regressor()
        model.scale = nn.Parameter(torch.ones(1, dtype=dtype))
        train_loop(run_dir, model, torch.optim.SGD(model.parameters(), 0.01), crashes_after)

    crash(train, torch.float32, 5)
    train(torch.float64)
    (incident,) = resume_incidents(run_dir)
    assert incident["evidence"]["exact"] is False
    assert "scale" in incident["evidence"]["differs"][0]


class AdapterOnly(toy.Regressor):
    """As with PEFT, its `state_dict` leaves out the frozen base."""

    def __init__(self, base_seed):
        super().__init__(seed=base_seed)
        self.net[0].requires_grad_(False)

    def state_dict(self, *args, **kwargs):
        return {k: v for k, v in super().state_dict(*args, **kwargs).items() if "net.0" not in k}


@pytest.mark.parametrize("base_seed", [0, 1])
def test_a_frozen_base_is_not_stored_and_another_one_is_told(run_dir, base_seed):
    def train(seed, crashes_after=None):
        model = AdapterOnly(seed)
        torch.manual_seed(0)
        train_loop(run_dir, model, torch.optim.SGD(model.net[3].parameters(), 0.01), crashes_after)

    crash(train, 0, 5)
    assert b"net.0" not in (run_dir / "checkpoints/latest/.metadata").read_bytes()
    train(base_seed)
    told = [name for each in resume_incidents(run_dir) for name in each["evidence"]["differs"]]
    assert ["net.0" in name for name in told] == [True, True] * base_seed


@pytest.mark.parametrize("change", ["unfreezes", "adds_group", "prunes"])
def test_a_model_that_changed_in_mid_run_resumes_exactly(run_dir, change):
    def train(folder, crashes_after=None):
        model = toy.Regressor(dropout=0.2)
        first, last = model.net[0], model.net[3]
        first.requires_grad_(change == "prunes")
        optimizer = torch.optim.Adam((last if change == "adds_group" else model).parameters())

        def after_step(step):
            if step == 2:
                first.requires_grad_(True)
                if change == "adds_group":
                    optimizer.add_param_group({"params": first.parameters(), "lr": 0.1})
                if change == "prunes":
                    prune.l1_unstructured(first, "weight", 0.5)

        return train_loop(folder, model, optimizer, crashes_after, after_step)

    crash(train, run_dir, 6)
    assert toy.same_weights(train(run_dir), train(run_dir.with_name("unbroken")))
    assert resume_incidents(run_dir) == []


def test_a_plateau_scheduler_that_the_loop_steps_resumes_exactly(run_dir):
    def train(folder, crashes_after=None):
        model = toy.Regressor()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
        train_loop(folder, model, optimizer, crashes_after, plateau.step)
        return toy.values(folder, "lr/group0")

    crash(train, run_dir, 6)
    assert train(run_dir) == pytest.approx([1e-2] * 4 + [1e-3] * 3 + [1e-4])
    assert resume_incidents(run_dir) == []
