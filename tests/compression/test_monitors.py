import pytest
import torch
from torch import nn

import stepwatch as sw
from tests.compression.helpers import both, zeros
from tests.support import toy
from tests.support.hosts.job import Job


@pytest.mark.parametrize("place", [0, 1])
def test_sparsity_share_and_size_are_those_of_the_model(host, run_dir, place):
    callbacks = [sw.Compression(both())]
    callbacks.insert(place, sw.CompressionMonitor(every=2, per_layer=True))
    model = host.run(Job(steps=9), run_dir, callbacks=callbacks).model
    parameters, matrices = 88 + 128 + 16 + 128 + 8 + 1, 88 + 128 + 128
    rows = {row["step"]: row for row in sw.read_metrics(run_dir)}
    assert list(toy.series(run_dir, "compression/sparsity")) == [2, 4, 6, 8, 9]
    assert rows[6]["compression/sparsity"] == pytest.approx(192 / matrices)
    assert (rows[6]["sparsity/up.weight"], rows[6]["sparsity/embed.weight"]) == (0.75, 0)
    assert rows[9]["sparsity/down.weight"] == zeros(model.down.weight) / 128
    assert toy.values(run_dir, "compression/quantized_share") == [0] * 3 + [256 / parameters] * 2
    assert rows[8]["compression/stored_bytes"] == 4 * parameters
    # A byte for each weight, and a scale and a zero point for each of the 24 rows.
    assert rows[9]["compression/stored_bytes"] == 4 * (parameters - 256) + 256 + 24 * 5


class SVDLinearLayer(nn.Module):
    def __init__(self, in_buffers=False):
        super().__init__()
        self.in_features, self.out_features, self.rank = 20, 30, 4
        self.bias = nn.Parameter(torch.zeros(30))
        if in_buffers:
            self.register_buffer("A", torch.ones(30, 4))
            self.register_buffer("B", torch.ones(4, 20))
        else:
            self.U, self.V = nn.Parameter(torch.ones(30, 4)), nn.Parameter(torch.ones(4, 20))

    @property
    def weight(self):
        raise AssertionError("this would multiply the factors out")


class Mine(SVDLinearLayer):
    pass


class FactorisedLinear_CUR(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(20, 5, bias=False), nn.Linear(5, 30)
        self.lora_A, self.lora_B = nn.Parameter(torch.ones(2, 20)), nn.Parameter(torch.ones(30, 2))
        self.down.requires_grad_(False)


class CompressedAttentionLayer(nn.Module):
    def __init__(self):
        super().__init__()
        for name, outputs, rank in [("qkv", 30, 3), ("out", 10, 2)]:
            shapes = {"U_{}": (outputs, rank), "S_{}_sqrt": (rank,), "Vh_{}": (rank, 10)}
            for key, shape in shapes.items():
                setattr(self, key.format(name), nn.Parameter(torch.ones(shape), False))
        self.register_buffer("bias", torch.ones(1, 1, 8, 8))


class Bottleneck(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(20, 6, bias=False), nn.Linear(6, 30, bias=False))


def measured(run_dir, layers, **options):
    model = toy.Regressor()
    model.extra = nn.ModuleList(layers)
    toy.train(run_dir, 1, model=model, callbacks=[sw.LowRankMonitor(**options)])
    return sw.read_metrics(run_dir)[0]


@pytest.mark.parametrize(
    ("make", "inside", "dense", "stored", "ranks"),
    [
        (SVDLinearLayer, 230, 600, 200, {"": 4}),
        (lambda: Mine(in_buffers=True), 230, 600, 200, {"": 4}),
        (FactorisedLinear_CUR, 380, 600, 350, {"": 5}),
        (CompressedAttentionLayer, 165, 400, 165, {".qkv": 3, ".out": 2}),
        (Bottleneck, 300, 600, 300, {"": 6}),
    ],
)
def test_each_kind_of_factorised_layer(run_dir, make, inside, dense, stored, ranks):
    row = measured(run_dir, [make()], classes=[Bottleneck])
    assert (row["svd_layers"], row["compression_ratio"]) == (1, inside / (inside + 49))
    assert row["low_rank/dense_parameters"] == dense
    assert row["low_rank/saving"] == 1 - stored / dense
    found = {key: value for key, value in row.items() if key.startswith("layer_rank/")}
    assert found == {f"layer_rank/extra.0{suffix}": rank for suffix, rank in ranks.items()}


def test_nested_and_shared_layers_count_once(run_dir):
    outer, shared = CompressedAttentionLayer(), SVDLinearLayer()
    outer.inner = shared
    row = measured(run_dir, [outer, shared])
    assert (row["svd_layers"], row["compression_ratio"]) == (2, 395 / (395 + 49))
    assert row["low_rank/saving"] == 1 - 365 / 1000


def test_without_such_layers_nothing_is_logged(run_dir, said):
    assert "svd_layers" not in measured(run_dir, [Bottleneck()])
    assert said("finds no factorised layer")
