import math

import pytest
import torch
from torch import nn
from torch.ao import quantization as eager

import stepwatch as sw
from tests.compression.helpers import Seen, data, network, same
from tests.support import toy
from tests.support.hosts.job import DTYPES, Job

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.ao.quantization|reduce_range)")


class Dtypes(sw.Callback):
    """What a layer returns in each step, and the gradient that reaches the loss."""

    critical = True

    def on_start(self, run):
        self.outputs, self.scales = {}, {}
        self._hook = run.model.down.register_forward_hook(
            lambda _, __, output: self.outputs.update({(run.stage, run.step): output.dtype})
        )

    def on_loss(self, run, loss):
        loss = loss.clone()
        loss.register_hook(lambda grad: self.scales.update({run.step: float(grad)}))
        return loss

    def on_close(self, run):
        self._hook.remove()


def callbacks():
    return [sw.DisableHalfPrecision(), sw.Compression(sw.QuantizationModifier(start=3)), Dtypes()]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_and_scaler_go_off_together_and_stay_off_after_a_resume(host, run_dir, precision):
    options = {"precision": precision, "accumulate": 2, "evaluate_every": 2}
    switch, _, seen = first = callbacks()
    assert switch.quant_start_epoch == math.inf
    unbroken = host.run(Job(steps=8, **options), run_dir / "unbroken", callbacks=first).model
    half, scale = DTYPES[precision], 500 if precision == "fp16" else 0.5
    assert [seen.outputs["train", step] for step in (3, 4, 8)] == [half, *[torch.float32] * 2]
    assert seen.outputs["validation", 4] == torch.float32
    assert seen.scales[3] / seen.scales[4] == scale / 0.5
    assert switch.quant_start_epoch == 0.75
    assert toy.series(run_dir / "unbroken", "quant_start_epoch") == {4: 0.75}

    for steps in (5, 8):
        switch, _, seen = later = callbacks()
        resumed = host.run(Job(steps, **options), run_dir, callbacks=[*later, sw.CheckpointSaver()])
    assert set(seen.outputs.values()) == {torch.float32} and list(seen.scales) == [6, 7, 8]
    assert switch.quant_start_epoch == 0.75
    assert same(resumed.model, unbroken)


@pytest.mark.slow
def test_compiled_code_leaves_autocast_too(host, run_dir):
    def losses(name, precision, compiled):
        recipe = sw.QuantizationModifier(scheme="W8A16", targets="up", start=2)
        callbacks = [sw.Compression(recipe), sw.DisableHalfPrecision(), Seen(_freeze)]
        host.run(
            Job(3, precision=precision, compiled=compiled), run_dir / name, callbacks=callbacks
        )
        return toy.values(run_dir / name, "train/loss")

    half, full = losses("half", "bf16", True), losses("full", "32", False)
    assert half[1] != full[1] and half[2] == full[2]


def _freeze(run):
    """Puts the first weights back, so that a later step can be compared between runs."""
    run.model.load_state_dict(type(run.model)().state_dict())


def prepare(model):
    model.qconfig = eager.get_default_qat_qconfig("x86")
    eager.prepare_qat(model, inplace=True)


def loop_with_own_qat(run_dir, callbacks):
    model = nn.Sequential(eager.QuantStub(), network())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with sw.Watch(model, optimizer, callbacks=callbacks, run_dir=run_dir, sinks=[]) as watch:
        for batch in watch.batches(data(), steps=8):
            if watch.clock.step == 3:
                prepare(model)
            with torch.autocast("cpu"):
                loss = (model(batch @ torch.eye(16)) - 1).square().mean()
            watch.backward(loss)
            watch.step()


def test_the_users_own_qat_begun_inside_a_step_no_longer_crashes(run_dir):
    with pytest.raises(RuntimeError, match=r"BFloat16|Float"):
        loop_with_own_qat(run_dir, [])
    switch = sw.DisableHalfPrecision()
    loop_with_own_qat(run_dir, [switch])
    assert switch.quant_start_epoch == 0.3
    assert len(toy.values(run_dir, "train/loss")) == 8 and not torch.is_autocast_enabled("cpu")


def test_the_users_own_quantizer_counts_once_it_is_enabled(host, run_dir):
    model = host.Model()
    model.drop = eager.FakeQuantize()
    model.drop.disable_fake_quant()
    enable = Seen(lambda run: run.model.drop.enable_fake_quant(run.step >= 3))
    switch, seen = sw.DisableHalfPrecision(), Dtypes()
    host.run(Job(precision="bf16"), run_dir, model=model, callbacks=[switch, enable, seen])
    assert list(seen.outputs.values()) == [torch.bfloat16] * 3 + [torch.float32] * 3
    assert switch.quant_start_epoch == 0.75


def test_without_quantization_it_changes_nothing(host, run_dir):
    job = Job(precision="fp16")
    watched = host.run(job, run_dir, callbacks=[sw.DisableHalfPrecision()]).model
    assert same(watched, host.run(job, run_dir).model)
