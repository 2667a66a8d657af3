"""Clipping holds whichever hook edits the gradients."""

import pytest
import torch

import stepwatch as sw
from stepwatch.compat import composer, fkat, llmcompressor, mindformers, neuralops
from stepwatch.config.registry import CALLBACKS
from tests.support import toy
from tests.support.faults import EditsGradients
from tests.support.hosts import HOSTS
from tests.support.hosts.job import Job

HOOKS = ["on_gradients", "on_phase", "on_before_update", "on_before_optimizer"]


@pytest.mark.parametrize("precision", ["32", "fp16"])
@pytest.mark.parametrize("hook", HOOKS)
def test_gradients_that_a_hook_enlarges_are_clipped(host, run_dir, hook, precision):
    edit = EditsGradients(hook)
    # Unedited, these gradients are far below the limit.
    host.run(Job(steps=3, clip=50.0, precision=precision), run_dir, callbacks=[edit])
    assert edit.applied == pytest.approx([50.0] * 3, rel=1e-5)
    assert toy.values(run_dir, "grad/clipped") == [1, 1, 1]
    assert toy.values(run_dir, "grad/norm_after_clip") == [50.0] * 3
    assert (max(toy.values(run_dir, "grad/norm")) > 50) == (hook == "on_gradients")


def test_gradients_that_a_hook_shrinks_are_not_clipped_by_their_old_norm(host, tmp_path):
    late, early = (EditsGradients(hook, 0.01) for hook in ("on_before_update", "on_gradients"))
    job = Job(steps=3, clip=0.1)
    models = [host.run(job, tmp_path / each.hook, callbacks=[each]).model for each in (late, early)]
    assert toy.same_weights(*models)
    norms = toy.values(tmp_path / late.hook, "grad/norm")
    assert late.applied == pytest.approx([0.01 * each for each in norms], rel=1e-5)
    assert min(norms) > 0.1 and toy.values(tmp_path / late.hook, "grad/clipped") == [0, 0, 0]


def test_sparse_gradients_that_a_hook_enlarges_are_clipped(run_dir):
    class Enlarge(sw.Callback):
        def on_before_update(self, run):
            run.model.weight.grad *= 1000

    model = torch.nn.Embedding(4, 2, sparse=True)
    before = model.weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with toy.watch(run_dir, model, optimizer, clip_norm=5.0, callbacks=[Enlarge()])[1] as watch:
        watch.backward(model(torch.tensor([1])).sum())
        watch.step()
    assert toy.norm64([model.weight - before]) == pytest.approx(5.0, rel=1e-5)


def test_a_subclass_does_not_inherit_the_promise_of_a_hook_that_it_overrides(run_dir):
    class Enlarging(sw.GradMonitor):
        def on_before_update(self, run):
            super().on_before_update(run)
            for parameter in run.model.parameters():
                parameter.grad.mul_(1000)

    model = toy.Regressor()
    before = [each.detach().clone() for each in model.parameters()]
    toy.train(run_dir, 1, model=model, clip_norm=100.0, callbacks=[Enlarging()])
    change = toy.norm64(now - then for now, then in zip(model.parameters(), before, strict=True))
    assert change == pytest.approx(0.01 * 100, rel=1e-4)


@pytest.mark.parametrize(("decorate", "passes"), [(sw.read_only, 1), (lambda hook: hook, 2)])
def test_a_read_only_hook_costs_no_second_pass(host, run_dir, monkeypatch, decorate, passes):
    class Reads(sw.Callback):
        @decorate
        def on_before_update(self, run):
            assert run.grad_norm > 0

    calls = toy.count_norm_passes(monkeypatch)
    host.run(Job(steps=3), run_dir, callbacks=[Reads()])
    assert len(calls) == 3 * passes


def test_only_compression_costs_a_second_pass_among_the_built_ins():
    modules = (composer, fkat, llmcompressor, mindformers, neuralops)
    classes = [getattr(module, name) for module in modules for name in module.__all__]
    unmarked = {
        cls
        for cls in [*CALLBACKS.built_in.values(), *classes]
        for hook in HOOKS[1:]
        if getattr(cls, hook, getattr(sw.Callback, hook)) is not getattr(sw.Callback, hook)
        and not getattr(getattr(cls, hook), "is_read_only", False)
    }
    assert unmarked == {sw.Compression}  # It calls users' modifiers, which may edit gradients.


@pytest.mark.parametrize("hook", ["on_gradients", "on_before_update"])
def test_a_hook_may_clear_the_gradients_under_a_scaler(run_dir, hook):
    def clear(self, run):
        if run.step == 2:
            run.optimizers[0].zero_grad()

    model = torch.nn.Linear(1, 1, bias=False)
    options = {"scaler": torch.amp.GradScaler("cpu"), "clip_norm": 10.0}
    callback = type("Clears", (sw.Callback,), {hook: clear, "critical": True})()
    changes = []
    with toy.watch(run_dir, model, callbacks=[callback], **options)[1] as watch:
        for ones in watch.batches([torch.ones(1, 1)] * 3):
            before = model.weight.item()
            watch.backward(model(ones).sum())
            watch.step()
            changes.append(model.weight.item() - before)
    assert changes == pytest.approx([-0.01, 0, -0.01], abs=1e-6)
    assert toy.series(run_dir, "grad/norm_after_clip").get(2, 0) == 0


@pytest.mark.slow
def test_what_lightnings_own_hook_leaves_is_what_is_clipped_and_logged(tmp_path):
    lightning = HOSTS["lightning"]

    class Shrinks(lightning.Model):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad.mul_(0.01)

    job = Job(steps=3, clip=0.1)
    bare, watched = (
        lightning.run(job, tmp_path / "run", model=Shrinks(), attach=each).model
        for each in (False, True)
    )
    assert toy.same_weights(bare, watched)
    norms, clipped = (toy.values(tmp_path / "run", f"grad/norm{k}") for k in ("", "_after_clip"))
    assert min(norms) > 0.1 and clipped == pytest.approx([0.01 * each for each in norms], rel=1e-5)
