import math

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import stepwatch as sw
from tests.support import toy
from tests.support.callbacks import Trace


def one_step(run_dir, model, loss, optimizer=None, **options):
    """The row of one step, and the gradients that the optimizer then saw."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.0)
    seen = {}
    optimizer.register_step_pre_hook(
        lambda *_: seen.update(
            {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
        )
    )
    _, watch = toy.watch(run_dir, model, optimizer, callbacks=[sw.GradMonitor(True)], **options)
    with watch:
        watch.backward(loss())
        watch.step()
    return sw.read_metrics(run_dir)[0], seen


def per_parameter(row):
    return {key[10:]: value for key, value in row.items() if key.startswith("grad_norm/")}


def weighted(**gradients):
    """A model whose parameters get exactly these gradients."""
    model = nn.ParameterDict({n: nn.Parameter(torch.zeros_like(g)) for n, g in gradients.items()})

    def loss():
        return sum((model[n] * g.conj()).real.double().sum() for n, g in gradients.items())

    return model, loss, {name: toy.norm64([g]) for name, g in gradients.items()}


def sparse():
    model = nn.ModuleDict({"table": nn.Embedding(9, 2, sparse=True), "out": nn.Linear(2, 1, False)})
    nn.init.ones_(model.table.weight), nn.init.ones_(model.out.weight)
    # Row 1 is looked up three times, so its gradient is 3 and not three times 1.
    expected = {"table.weight": math.sqrt(2 * 9 + 2), "out.weight": math.sqrt(2 * 16)}
    return model, lambda: model.out(model.table(torch.tensor([1, 1, 1, 5]))).sum(), expected


def tied():
    model = nn.ModuleDict({"embed": nn.Embedding(3, 2), "head": nn.Linear(2, 3, bias=False)})
    model.head.weight = model.embed.weight
    return (
        model,
        lambda: model.embed.weight.sum() + model.head.weight.sum(),
        {"embed.weight": 24**0.5},
    )


def frozen_and_unused():
    model, loss, expected = weighted(used=torch.tensor([3.0, 4.0]))
    model["frozen"] = nn.Parameter(torch.ones(2), requires_grad=False)
    model["unused"] = nn.Parameter(torch.ones(2))
    return model, loss, expected


def lazy():
    model = nn.LazyLinear(1)
    return model, lambda: model(torch.tensor([3.0, 4.0])).sum(), {"weight": 5, "bias": 1}


KINDS = {
    "float32": lambda: weighted(a=torch.randn(5, 3), b=torch.randn(7)),
    "float64": lambda: weighted(a=torch.full((4,), 1e100, dtype=torch.float64)),
    "bfloat16": lambda: weighted(a=torch.randn(1000).bfloat16(), b=torch.randn(3).bfloat16()),
    "float16 past its range": lambda: weighted(a=torch.full((100,), 60000.0).half()),
    "complex": lambda: weighted(a=torch.randn(6, dtype=torch.complex64)),
    "mixed": lambda: weighted(
        a=torch.randn(4),
        b=torch.randn(4).half(),
        c=torch.randn(4).double(),
        d=torch.randn(2).cfloat(),
    ),
    "scalar and empty": lambda: weighted(a=torch.tensor(-2.0), b=torch.empty(0)),
    "not contiguous": lambda: weighted(
        a=torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    ),
    "sparse": sparse,
    "tied": tied,
    "frozen and unused": frozen_and_unused,
    "lazy": lazy,
}


@pytest.mark.parametrize("kind", KINDS)
def test_norms_match_float64_for_every_kind_of_gradient(run_dir, kind):
    model, loss, expected = KINDS[kind]()
    row, _ = one_step(run_dir, model, loss)
    assert per_parameter(row) == pytest.approx(expected, rel=1e-6)
    assert row["grad/norm"] == pytest.approx(math.hypot(*expected.values()), rel=1e-6)
    assert row["grad/clipped"] == 0


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "past its range" not in kind])
def test_every_kind_of_gradient_is_clipped(run_dir, kind):
    model, loss, expected = KINDS[kind]()
    row, seen = one_step(run_dir, model, loss, clip_norm=0.25)
    assert toy.norm64(seen.values()) == pytest.approx(0.25, rel=1e-2)
    assert row["grad/norm"] == pytest.approx(math.hypot(*expected.values()), rel=1e-6)
    assert (row["grad/clipped"], row["grad/norm_after_clip"]) == (1, 0.25)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_compressed_sparse_gradient(run_dir):
    dense = torch.tensor([[3.0, 0.0], [0.0, 4.0]])
    model = nn.ParameterDict({"a": nn.Parameter(dense.to_sparse_csr())})

    class Inert(torch.optim.Optimizer):
        def step(self):
            self.seen = model["a"].grad.to_dense()

    optimizer = Inert(model.parameters(), {})
    _, watch = toy.watch(run_dir, model, optimizer, clip_norm=1.0)
    with watch:
        model["a"].grad = dense.to_sparse_csr()
        watch.step()
    assert toy.values(run_dir, "grad/norm") == [5]
    torch.testing.assert_close(optimizer.seen, dense / 5)


def test_names_are_free_of_wrappers_but_keep_a_users_own_module(run_dir):
    inner = nn.Sequential()
    inner.add_module("module", checkpoint_wrapper(nn.Linear(2, 2, bias=False)))
    inner.add_module("last", torch.compile(nn.Linear(2, 1, bias=False), backend="eager"))
    model = nn.DataParallel(torch.compile(inner, backend="eager"))
    row, _ = one_step(run_dir, model, lambda: model(torch.ones(1, 2)).sum())
    assert list(per_parameter(row)) == ["module.weight", "last.weight"]


def test_parameters_outside_the_model_or_added_later_count(run_dir):
    model, temperature = nn.Linear(1, 1, bias=False), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    _, watch = toy.watch(run_dir, model, optimizer)
    with watch:
        watch.backward(3 * model.weight.sum())
        watch.step()
        optimizer.add_param_group({"params": [temperature]})
        watch.backward(3 * model.weight.sum() + 4 * temperature)
        watch.step()
    assert toy.values(run_dir, "grad/norm") == [3, 5]


def test_a_parameter_that_no_optimizer_holds_is_left_alone(run_dir, said):
    model, loss, _ = weighted(a=torch.tensor([3.0]), b=torch.tensor([4.0]))
    _, watch = toy.watch(run_dir, model, torch.optim.SGD([model["a"]]), clip_norm=1.0)
    with watch:
        watch.backward(loss())
        watch.step()
    assert (toy.values(run_dir, "grad/norm"), model["b"].grad.item()) == ([3], 4)
    assert len(said("in none of Watch's optimizers")) == 1


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_does_not_inflate_the_norm_and_its_overflow_is_marked(run_dir, fused):
    model, loss, _ = weighted(a=torch.tensor([3.0, 4.0]))
    optimizer, trace = torch.optim.Adam(model.parameters(), fused=fused), Trace()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    _, watch = toy.watch(run_dir, model, optimizer, scaler=scaler, callbacks=[trace])
    with watch:
        for factor in (1, 1e36, 1):
            watch.backward(loss().float() * factor)
            watch.step()
    assert toy.values(run_dir, "grad/norm") == [5, math.inf, 5]
    assert toy.values(run_dir, "grad/overflow") == [0, 1, 0]
    assert trace.steps("after_update") == [1, 3]
    assert scaler.get_scale() == 512


def test_without_gradients_the_norm_is_left_out_and_never_0(run_dir, said):
    _, watch = toy.watch(run_dir, clip_norm=1.0, scaler=torch.amp.GradScaler("cpu"))
    with watch:
        watch.step()
        watch.step()
    assert [row.keys() & {"grad/norm", "train/loss"} for row in sw.read_metrics(run_dir)] == [
        set()
    ] * 2
    assert len(said("grad/norm is not logged")) == len(said("train/loss is not logged")) == 1
