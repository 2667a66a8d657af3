"""A watched loop gives bit-identical results to the same loop written by hand."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import stepwatch as sw
from tests.support import toy, waits
from tests.support.processes import python
from tests.support.reads import HostReads

STEPS = 50


class Noisy(Dataset):
    """Draws from the global RNG, so that fetching a batch at another time would show."""

    def __len__(self):
        return 52

    def __getitem__(self, index):
        x = torch.randn(4) + index / 52
        return x, 3 * x.sum(0, keepdim=True)


def build(*, dtype=torch.float32, fused=False, scaled=False, split=False, compiled=None, **_):
    model = toy.Regressor(dropout=0.2, depth=2).to(dtype)
    parameters = list(model.parameters())
    # The optimizers' order is not the model's, and clipping must follow the model's.
    groups = [parameters[2:], parameters[:2]] if split else [parameters[::-1]]
    optimizers = [torch.optim.AdamW(group, lr=0.01, fused=fused) for group in groups]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.98) for each in optimizers]
    scaler = torch.amp.GradScaler("cpu", init_scale=50_000.0, growth_interval=7, enabled=scaled)
    torch.compiler.reset()
    forward = torch.compile(model, backend=compiled) if compiled else model
    random.seed(0)
    return forward, optimizers, schedulers, scaler, DataLoader(Noisy(), 4, shuffle=True)


def loss_of(model, batch, *, dtype=torch.float32, autocast=None, **_):
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        return model(batch[0].to(dtype), batch[1])


def by_hand(accumulate=3, **case):
    model, optimizers, schedulers, scaler, loader = build(**case)
    norms = []
    while True:
        for index, batch in enumerate(loader, start=1):
            scaler.scale(loss_of(model, batch, **case) / accumulate).backward()
            if index % accumulate and index < len(loader):
                continue
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0).item())
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                scaler.step(optimizer)
                scheduler.step()
                optimizer.zero_grad()
            scaler.update()
            if len(norms) == STEPS:
                return model, norms


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"accumulate": 1, "fused": True},
        {"split": True},
        {"autocast": torch.bfloat16},
        {"autocast": torch.float16, "scaled": True},
        {"autocast": torch.float16, "scaled": True, "fused": True, "split": True},
        {"dtype": torch.bfloat16},
        {"compiled": "aot_eager"},
        {"compiled": "inductor"},
    ],
    ids=str,
)
def test_weights_and_rng_are_bit_identical(run_dir, case, said):
    expected, norms = by_hand(**case)
    rng = torch.get_rng_state(), random.getstate()

    model, optimizers, schedulers, scaler, loader = build(**case)
    monitors = [sw.GradMonitor(log_layer_grad_norms=True), sw.SpeedMonitor(peak_flops=1e12)]
    with sw.Watch(
        model,
        optimizers,
        scheduler=schedulers,
        scaler=scaler,
        clip_norm=5.0,
        accumulate=case.get("accumulate", 3),
        callbacks=monitors,
        run_dir=run_dir,
    ) as watch:
        for batch in watch.batches(loader, steps=STEPS):
            watch.backward(loss_of(model, batch, **case))
            watch.step()

    assert toy.same_weights(model, expected)
    assert torch.equal(torch.get_rng_state(), rng[0])
    assert random.getstate() == rng[1]
    tolerance = 2e-2 if "dtype" in case else 0
    assert toy.values(run_dir, "grad/norm") == pytest.approx(norms, rel=tolerance, nan_ok=True)
    assert set(toy.values(run_dir, "grad/clipped")) == {0, 1}
    assert len(toy.values(run_dir, "grad_norm/net.0.weight")) == STEPS
    assert len(toy.values(run_dir, "speed/mfu")) == STEPS
    assert said() == []


@pytest.mark.slow
def test_the_first_use_in_a_process_draws_no_random_number(tmp_path):
    script = """
import random, numpy, torch
import stepwatch as sw

def states():
    return random.getstate(), str(numpy.random.get_state()), torch.get_rng_state().tolist()

model = torch.nn.Linear(1, 1)
optimizer, before = torch.optim.SGD(model.parameters()), states()
with sw.Watch(model, optimizer, callbacks=[sw.CheckpointSaver(), sw.Rollback()]) as watch:
    for x in watch.batches([torch.ones(1)] * 3, epochs=1):
        watch.backward(model(x).sum())
        watch.step()
print(states() == before)
"""
    assert python("-c", script, cwd=tmp_path).stdout.splitlines()[-1] == "True"


def test_host_reads_do_not_grow_with_the_parameters(tmp_path):
    def reads(depth, steps):
        model = toy.Regressor(depth=depth)
        monitor = sw.GradMonitor(log_layer_grad_norms=True)
        with waits.running_ahead(False), HostReads() as counter:
            toy.train(
                tmp_path / f"{depth}-{steps}",
                steps,
                model=model,
                clip_norm=1.0,
                callbacks=[monitor],
            )
        return counter.count

    # One for each flush of five steps, and the guards' one for each step.
    # HealthCheck does not look between steps 64 and 128.
    assert reads(1, 85) - reads(1, 65) == reads(50, 85) - reads(50, 65) == 4 + 20
    assert reads(250, 5) == reads(125, 5)


def test_clipping_and_monitors_share_one_norm_pass(run_dir, monkeypatch):
    passes = toy.count_norm_passes(monkeypatch)
    toy.train(run_dir, 6, clip_norm=1.0, callbacks=[sw.GradMonitor(), sw.GradMonitor(True)])
    assert len(passes) == 6

    passes.clear()
    toy.train(run_dir, 6, callbacks=[sw.GradMonitor(every=3)], defaults=False)
    assert len(passes) == 2
