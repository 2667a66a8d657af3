"""The values, in both of MindSpore's modes."""

import math

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops

import stepwatch as sw
from stepwatch.backends.mindspore.arrays import norms, small_norms
from stepwatch.backends.mindspore.device import MindSporeDevice
from stepwatch.backends.mindspore.inspector import top_eigenvalue_and_stable_rank
from tests.monitors.truth import everything
from tests.support import toy
from tests.support.hosts.mindspore import (
    Net,
    dataset,
    expected_rows,
    first_weights,
    model_for,
    optimizer_for,
    samples,
    weights,
)

pytestmark = pytest.mark.mindspore


def monitors():
    return [sw.GradMonitor(log_layer_grad_norms=True), sw.TrainingStateMonitor(everything())]


def assert_rows(run_dir, expected, **where):
    rows = sw.read_metrics(run_dir, **where)
    assert [{key: row.get(key) for key in expected[0]} for row in rows] == [
        pytest.approx(row, rel=2e-4) for row in expected
    ]


def test_every_value_is_that_of_float64_and_no_weight_changes(mode, run_dir, said):
    model, bare = model_for(), model_for()
    sw.attach(model, run_dir=run_dir, callbacks=monitors())
    model.train(2, dataset())
    bare.train(2, dataset())
    assert_rows(run_dir, expected_rows(8))
    assert weights(model) == weights(bare)
    assert toy.values(run_dir, "grad/clipped") == [0] * 8
    assert said() == said("NonFiniteGuard needs updates") != []


def test_the_same_network_gives_the_same_norms_in_torch(mode, tmp_path):
    network = Net()
    model = model_for(network, nn.SGD(network.trainable_params(), 0.1, momentum=0.9))
    sw.attach(model, run_dir=tmp_path / "mindspore", callbacks=[sw.GradMonitor(True)])
    model.train(2, dataset())

    twin = torch.nn.ModuleDict({"up": torch.nn.Linear(6, 16), "down": torch.nn.Linear(16, 3)})
    twin.load_state_dict({name: torch.tensor(each) for name, each in first_weights().items()})
    batches = list(zip(*(torch.tensor(each).split(8) for each in samples()), strict=True))
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    options = {"run_dir": tmp_path / "torch", "callbacks": [sw.GradMonitor(True)]}
    with sw.Watch(twin, optimizer, **options) as watch:
        for inputs, targets in watch.batches(batches, epochs=2):
            watch.backward((twin.down(twin.up(inputs).tanh()) - targets).square().mean())
            watch.step()

    ours, theirs = (
        [
            {k: v for k, v in row.items() if k.startswith(("grad", "train/", "lr/"))}
            for row in sw.read_metrics(tmp_path / name)
        ]
        for name in ("mindspore", "torch")
    )
    assert (len(ours), len(ours[0])) == (8, 9)
    assert ours == [pytest.approx(row, rel=1e-5) for row in theirs]


def test_a_graph_that_was_compiled_before_is_compiled_again(mode, run_dir):
    model = model_for()
    model.train(1, dataset())
    sw.attach(model, run_dir=run_dir)
    model.train(1, dataset())
    expected = [row["grad/norm"] for row in expected_rows(8)[4:]]
    assert toy.values(run_dir, "grad/norm") == pytest.approx(expected, rel=2e-4)


class NeverOverflowing(nn.TrainOneStepWithLossScaleCell):
    """MindSpore's own check for an overflow needs an accelerator."""

    def get_overflow_status(self, status, gradients):
        return gradients[0].sum() > math.inf


@pytest.mark.parametrize("kind", ["fixed", "dynamic"])
def test_a_loss_scale_is_in_no_norm(mode, run_dir, kind):
    network = Net()
    if kind == "fixed":
        optimizer = nn.Momentum(network.trainable_params(), 0.1, 0.9, loss_scale=1024.0)
        manager = ms.amp.FixedLossScaleManager(1024.0, drop_overflow_update=False)
        model = model_for(network, optimizer, loss_scale_manager=manager)
    else:
        update = nn.DynamicLossScaleUpdateCell(1024.0, 2, 100)
        with_loss = nn.WithLossCell(network, nn.MSELoss())
        model = ms.train.Model(NeverOverflowing(with_loss, optimizer_for(network), update))
    sw.attach(model, run_dir=run_dir, callbacks=[sw.GradMonitor(True)])
    model.train(1, dataset())
    row, expected = sw.read_metrics(run_dir)[0], expected_rows(1)[0]
    for key in ("train/loss", "grad/norm", "grad_norm/up.bias"):
        assert row[key] == pytest.approx(expected[key], rel=1e-5)


class Clipping(nn.TrainOneStepCell):
    reduces = True

    def construct(self, *inputs):
        loss, gradients = (
            self.network(*inputs),
            self.grad_no_sens(self.network, self.weights)(*inputs),
        )
        if self.reduces:
            gradients = self.grad_reducer(gradients)
        return ops.depend(loss, self.optimizer(ops.clip_by_global_norm(gradients, 0.01)))


def custom_model(**arguments):
    network = Net()
    with_loss = nn.WithLossCell(network, nn.MSELoss())
    return ms.train.Model(Clipping(with_loss, optimizer_for(network), **arguments))


@pytest.mark.parametrize("reduces", [True, False])
def test_a_step_of_the_users_own_gives_the_norm_before_clipping_or_none(run_dir, said, reduces):
    model = custom_model()
    model.train_network.reduces = reduces
    sw.attach(model, run_dir=run_dir)
    model.train(1, dataset())
    expected = [expected_rows(1)[0]["grad/norm"]] * reduces
    assert toy.values(run_dir, "grad/norm")[:1] == pytest.approx(expected)
    assert toy.values(run_dir, "grad/clipped") == []
    assert said("grad/clipped is not logged" if reduces else "did not call its grad_reducer")


def test_a_step_of_the_users_own_that_scales_the_loss_is_not_guessed_at():
    with pytest.raises(sw.UnsupportedError, match="Clipping scales the loss"):
        sw.attach(custom_model(sens=8.0), callbacks=[sw.GradMonitor()])


def test_each_group_has_the_rate_that_the_step_used(mode, run_dir):
    network = Net()
    decaying = {"params": network.up.trainable_params(), "lr": nn.ExponentialDecayLR(0.1, 0.5, 1)}
    groups = [decaying, {"params": network.down.trainable_params()}]
    model = model_for(network, nn.Adam(groups, 0.01))
    sw.attach(model, run_dir=run_dir)
    model.train(1, dataset())
    assert toy.values(run_dir, "lr/group0") == pytest.approx([0.1, 0.05, 0.025, 0.0125])
    assert toy.values(run_dir, "lr/group1") == pytest.approx([0.01] * 4)


def test_speed_leaves_out_evaluation_and_counts_the_wait_for_data(run_dir, fake_time, monkeypatch):
    class Slow(sw.Callback):
        def on_batch_end(self, run):
            fake_time.sleep(1.5 if run.stage == "train" else 100)

    iterator = ms.train.dataset_helper._DatasetIterNormal
    fetch = iterator.__next__
    monkeypatch.setattr(iterator, "__next__", lambda self: (fetch(self), fake_time.sleep(0.5))[0])
    model = model_for()
    sw.attach(model, run_dir=run_dir, callbacks=[Slow()])
    model.fit(2, dataset(), dataset())
    assert toy.values(run_dir, "speed/samples_per_s") == pytest.approx([4] * 8)
    assert toy.values(run_dir, "speed/data_wait_s") == pytest.approx([0.5] * 8)
    assert toy.values(run_dir, "time/eta_s") == pytest.approx(list(range(14, -1, -2)))
    assert min(toy.values(run_dir, "memory/rss_bytes")) > 1e8


def test_an_accelerators_memory_comes_under_our_keys(monkeypatch):
    figures = {key: index for index, key in enumerate(ms.runtime.memory_stats())}
    monkeypatch.setattr(ms, "get_context", lambda _: "Ascend")  # There is none here.
    monkeypatch.setattr(ms.runtime, "memory_stats", lambda: figures)
    memory = MindSporeDevice().memory()
    assert len(memory) == 4
    assert memory["peak_allocated_bytes"] == figures["max_allocated_memory"]


def test_only_scalars_leave_the_device(run_dir, monkeypatch):
    def note(tensor):
        shapes.append(tensor.shape)
        return to_numpy(tensor)

    shapes, to_numpy, model = [], ms.Tensor.asnumpy, model_for()
    sampling = sw.HealthCheck(ignore=["not_updating", "repeated_data"])  # These take samples.
    sw.attach(model, run_dir=run_dir, callbacks=[*monitors(), sampling])
    monkeypatch.setattr(ms.Tensor, "asnumpy", note)
    model.train(1, dataset())
    logged = sum(len(row) for row in sw.read_metrics(run_dir))
    assert max(map(len, shapes)) == 1
    marks = 2 * 4 * len(model.train_network.trainable_params())  # At the start and at the end.
    assert 100 < sum(map(math.prod, shapes)) <= logged + marks


def test_norms_of_large_half_and_tiny_values():
    large = np.random.default_rng(0).standard_normal(5_000_000, np.float32)
    found = norms([ms.Tensor(large), ops.full((4,), 60000, dtype=ms.float16)]).asnumpy()
    assert found == pytest.approx([np.linalg.norm(large.astype(float)), 120000], rel=1e-4)
    tiny = small_norms([ops.full((4,), 1e-25, dtype=ms.float32), ops.zeros(2)]).asnumpy()
    assert tiny == pytest.approx([2e-25, 0], rel=1e-5, abs=0)


@pytest.mark.parametrize("iterations", [None, 10])
def test_the_spectrum_of_awkward_matrices(iterations):
    def measure(matrix):
        return top_eigenvalue_and_stable_rank(ms.Tensor(matrix, ms.float32), iterations).asnumpy()

    random = np.random.default_rng(0).standard_normal((200, 50)) + (1 if iterations else 0)
    squares = np.linalg.svd(random, compute_uv=False) ** 2
    assert measure(random) == pytest.approx([squares[0], squares.sum() / squares[0]], rel=1e-4)
    assert measure(3 * np.eye(5)) == pytest.approx([9, 5], rel=1e-5)
    assert list(measure(np.zeros((2, 3)))) == [0, 0]
    assert np.isnan(measure(np.full((2, 2), np.nan))).all()


def test_experts_count_one_by_one_and_a_kernel_as_one_matrix(run_dir):
    class Mixed(Net):
        def __init__(self):
            super().__init__()
            self.experts = ms.Parameter(ops.stack([ops.eye(3), ops.ones((3, 3))]), name="experts")
            self.conv = nn.Conv2d(2, 4, 3, weight_init="ones")

    network = Mixed()
    model = model_for(network, nn.SGD(network.trainable_params(), 0.1))
    config = {"stable_rank_config": {"format": "log", "step_interval": 4}}
    sw.attach(model, run_dir=run_dir, callbacks=[sw.TrainingStateMonitor(config)])
    model.train(1, dataset())
    names = ["experts/expert_0", "experts/expert_1", "experts/expert_mean", "conv.weight"]
    row = sw.read_metrics(run_dir)[-1]
    assert [row[f"weight_stable_rank/{name}"] for name in names] == pytest.approx([3, 1, 2, 1])
