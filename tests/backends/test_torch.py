"""The trainer capabilities that callbacks use to change a run."""

import copy

import pytest
import torch

import stepwatch as sw
from tests.support import toy


class Rewind(sw.Callback):
    needs = ("snapshots",)
    critical = True

    def on_step_end(self, run):
        if run.step == 2:
            self.snapshot = run.host.snapshots.take()
            self.then = copy.deepcopy((run.model, run.optimizers[0].state_dict()["state"]))
        elif run.step in (4, 6):
            run.request_rollback()

    def on_rollback(self, run):
        run.host.snapshots.restore(self.snapshot)


def test_a_snapshot_restores_weights_buffers_and_optimizer_state_twice(run_dir):
    model, rewind = toy.Regressor(), Rewind()
    model.net.insert(1, torch.nn.BatchNorm1d(8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    toy.train(run_dir, 6, model=model, optimizer=optimizer, scheduler=scheduler, callbacks=[rewind])

    assert toy.same_weights(model, rewind.then[0])
    torch.testing.assert_close(optimizer.state_dict()["state"], rewind.then[1], rtol=0, atol=0)
    assert optimizer.param_groups[0]["lr"] == 0.5**6


def test_a_scaled_learning_rate_is_used_and_does_not_compound_under_a_scheduler(run_dir):
    class Halve(sw.Callback):
        def on_step_end(self, run):
            run.host.learning_rates.scale(0.5)

    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)
    start = model.weight.item()
    data = [(torch.ones(1, 1),)] * 3
    toy.train(
        run_dir,
        3,
        data=data,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        callbacks=[Halve()],
    )

    assert toy.values(run_dir, "lr/group0") == pytest.approx([1.0, 0.05, 0.005])
    assert start - model.weight.item() == pytest.approx(1.055)
