"""One small regression job in MindSpore, and its twin in torch."""

import mindspore as ms
import numpy as np
from mindspore import nn

MODES = {"pynative": ms.PYNATIVE_MODE, "graph": ms.GRAPH_MODE}
BATCH, STEPS_PER_EPOCH = 8, 4
SHAPES = {"up.weight": (16, 6), "up.bias": (16,), "down.weight": (3, 16), "down.bias": (3,)}


def first_weights():
    draw = np.random.default_rng(0).standard_normal
    return {name: 0.3 * draw(shape, np.float32) for name, shape in SHAPES.items()}


def samples():
    inputs = np.random.default_rng(1).standard_normal((BATCH * STEPS_PER_EPOCH, 6), np.float32)
    return inputs, np.sin(inputs[:, :3])


def rates(steps=40):
    return [0.05 * 0.9**step for step in range(steps)]


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Dense(6, 16), nn.Dense(16, 3)
        for parameter, value in zip(self.get_parameters(), first_weights().values(), strict=True):
            parameter.set_data(ms.Tensor(value))

    def construct(self, inputs):
        return self.down(self.up(inputs).tanh())


def dataset(*, shuffle=False, rank=0, ranks=1):
    own = tuple(each[rank::ranks] for each in samples())
    return ms.dataset.NumpySlicesDataset(own, shuffle=shuffle).batch(BATCH // ranks)


def optimizer_for(network):
    return nn.AdamWeightDecay(network.trainable_params(), rates(), eps=1e-8)


def model_for(network=None, optimizer=None, **arguments):
    network = network or Net()
    optimizer = optimizer or optimizer_for(network)
    return ms.train.Model(network, nn.MSELoss(), optimizer, metrics={"loss"}, **arguments)


def weights(model):
    return {each.name: each.asnumpy().tobytes() for each in model.train_network.get_parameters()}


def expected_rows(steps, *, rank=0, ranks=1):
    """In float64 by torch's autograd, with MindSpore's Adam, which corrects no bias, by hand."""
    import torch

    def gradients_of(inputs, targets):
        hidden = (inputs @ now["up.weight"].T + now["up.bias"]).tanh()
        loss = (hidden @ now["down.weight"].T + now["down.bias"] - targets).square().mean()
        return loss.item(), dict(
            zip(now, torch.autograd.grad(loss, list(now.values())), strict=True)
        )

    def each_norm(group, tensors):
        return {f"{group}/{name}": each.norm().item() for name, each in tensors.items()}

    def whole_norm(tensors):
        return torch.cat([each.flatten() for each in tensors.values()]).norm().item()

    now = {k: torch.tensor(v).double().requires_grad_() for k, v in first_weights().items()}
    first = second = dict.fromkeys(now, 0)
    batches = list(
        zip(*(torch.tensor(each).double().split(BATCH) for each in samples()), strict=True)
    )
    rows = []
    for step, rate in enumerate(rates(steps)):
        batch = batches[step % STEPS_PER_EPOCH]
        loss, grads = gradients_of(*batch)
        local_loss, local = gradients_of(*(each[rank::ranks] for each in batch))
        first = {k: 0.9 * first[k] + 0.1 * grads[k] for k in now}
        second = {k: 0.999 * second[k] + 0.001 * grads[k] ** 2 for k in now}
        before, now = now, {k: now[k] - rate * first[k] / (second[k].sqrt() + 1e-8) for k in now}
        row = {"train/loss": loss, "grad/norm": whole_norm(grads), "lr/group0": rate}
        row |= {"local_loss": local_loss, "device_local_norm": whole_norm(local)}
        row |= {"weight_norm": whole_norm(now), "train/samples": BATCH * (step + 1)}
        row |= each_norm("grad_norm", grads) | each_norm("local_norm", local)
        row |= each_norm("adam_m_norm", first) | each_norm("adam_v_norm", second)
        row |= each_norm("update_ratio", {k: (now[k] - before[k]) / before[k].norm() for k in now})
        for name in ("up.weight", "down.weight"):
            squares = torch.linalg.svdvals(now[name]).square()
            row[f"weight_eigenvalue/{name}"] = squares[0].item()
            row[f"weight_stable_rank/{name}"] = (squares.sum() / squares[0]).item()
        rows.append(row)
        now = {name: each.detach().requires_grad_() for name, each in now.items()}
    return rows
