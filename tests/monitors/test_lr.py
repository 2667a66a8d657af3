import pytest
import torch
from torch import nn

from tests.support import toy


@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_logged_rate_is_the_one_that_moved_the_weights(run_dir, as_tensor):
    model = nn.ParameterList([torch.zeros((), dtype=torch.float64) for _ in range(3)])
    a, b, c = model
    optimizers = [
        torch.optim.SGD([{"params": [a], "lr": 1.0}, {"params": [b], "lr": 0.25}]),
        torch.optim.SGD([c], lr=torch.tensor(8.0) if as_tensor else 8.0),
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
    _, watch = toy.watch(run_dir, model, optimizers, scheduler=schedulers)
    moves = []
    with watch:
        for _ in range(3):
            before = [each.item() for each in model]
            watch.backward(a + b + c)
            watch.step()
            moves.append([old - new.item() for old, new in zip(before, model, strict=True)])

    assert moves[0] == [1.0, 0.25, 8.0]
    for group in range(3):
        assert toy.values(run_dir, f"lr/group{group}") == [move[group] for move in moves]
