"""A loop that asks `batches()` for one epoch at a time, and has code after each."""

from pathlib import Path

import pytest
import torch

import stepwatch as sw
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.crashes import crash, resume_incidents, saving


def train(run_dir, crashes_after=None, *others, lr=0.01):
    model = toy.Regressor()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    halving = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    callbacks = [*saving("1ep", crashes_after), *others]
    with toy.watch(run_dir, model, optimizer, state={"s": halving}, callbacks=callbacks)[
        1
    ] as watch:
        for epoch in range(watch.clock.epoch, 4):
            for batch in watch.batches(toy.batches(3), epochs=epoch + 1):
                watch.backward(model(*batch))
                watch.step()
            halving.step()
    return toy.digest(model)


def test_each_save_waits_for_the_code_after_its_epoch(run_dir, said):
    for step in (4, 7, 10):
        crash(train, run_dir, step)
    assert train(run_dir) == train("unbroken")
    assert toy.checkpoints(run_dir) == ["ep1-ba3", "ep2-ba6", "ep3-ba9", "ep4-ba12"]
    assert resume_incidents(run_dir) == said("be exact") == []


@pytest.mark.parametrize("step", [3, 6])
def test_a_preemption_at_an_epochs_end_is_exact_or_told(run_dir, said, step):
    """In the first epoch, nothing shows yet that the script will ask for another."""
    with pytest.raises(SystemExit):
        train(run_dir, None, Ask("preemption", step), sw.Preemption())
    is_exact = train(run_dir) == train("unbroken")
    assert (is_exact, len(said("may not be exact"))) == (step == 6, step == 3)


def test_another_rate_gets_a_run_of_its_own():
    assert [train(None), train(None, lr=0.001)] == [train("first"), train("second", lr=0.001)]
    assert len(list(Path("runs").iterdir())) == 2
