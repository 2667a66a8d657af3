"""What only real hardware can show."""

import math
import pickle

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.cuda import _memory_viz

import stepwatch as sw
from stepwatch.backends.torch.device import TorchDevice
from stepwatch.backends.torch.state.buffer_pool import BufferPool
from stepwatch.guards.hang import nccl
from tests.gpu.helpers import At, artifacts, one_rank
from tests.monitors.truth import everything
from tests.support import toy
from tests.support.faults import incidents
from tests.support.processes import wait_until

pytestmark = pytest.mark.gpu


def train(run_dir, steps, callbacks):
    model = toy.Regressor().cuda()
    data = [(x.cuda(), y.cuda()) for x, y in toy.batches(12)]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    options = {"model": model, "optimizer": optimizer, "data": data, "defaults": False}
    toy.train(run_dir, steps, callbacks=callbacks, **options)


def test_a_real_oom_names_the_line_that_holds_the_memory(run_dir):
    def hoard(run):
        total = torch.cuda.mem_get_info()[1]
        return [torch.empty(total // 7, dtype=torch.uint8, device="cuda") for _ in range(8)]

    with pytest.raises(torch.OutOfMemoryError):
        train(run_dir, 3, [sw.MemoryObserver(), At(2, hoard)])
    (incident,) = incidents(run_dir, "oom")
    assert "test_on_a_gpu.py" in incident["evidence"]["sites"][0]["site"]
    assert not torch._C._cuda_isHistoryEnabled()


def test_a_real_snapshot_has_a_bounded_history_and_opens_in_the_viewer(run_dir):
    train(run_dir, 4, [sw.MemoryObserver(snapshot_pickle=True, schedule=4, max_entries=50)])
    assert artifacts(run_dir) == ["memory/rank0-step4.pickle", "memory/rank0-step4.svg"]
    snapshot = pickle.loads((run_dir / "artifacts/memory/rank0-step4.pickle").read_bytes())
    assert 0 < len(snapshot["device_traces"][torch.cuda.current_device()]) <= 50
    assert "<html" in _memory_viz.trace_plot(snapshot)


def test_nvml_reads_this_device(run_dir):
    monitor = sw.GpuMonitor(interval=0.05)
    train(run_dir, 2, [monitor, At(2, lambda _: wait_until(monitor._sampler.take))])
    assert 0 < toy.values(run_dir, "gpu/temperature_c")[-1] < 120


def test_the_diagnostics_add_no_device_sync(run_dir):
    callbacks = [
        sw.TrainingStateMonitor(everything(stable_rank_config=None)),
        sw.ActivationMonitor(2),
        *(sw.MemoryObserver(), sw.GpuMonitor(), sw.Xid(), sw.Nvtx(), sw.GarbageCollector(4)),
        At(2, lambda _: torch.cuda.set_sync_debug_mode("error")),
        At(12, lambda _: torch.cuda.set_sync_debug_mode("default")),
    ]
    try:
        train(run_dir, 12, callbacks)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    costs = toy.manifest(run_dir)["starts"][0]["callbacks"]
    assert {name: each["failures"] for name, each in costs.items() if each["failures"]} == {}
    assert len(toy.values(run_dir, "weight_norm")) == 12


def test_pruning_distillation_and_quantization_on_the_device(run_dir):
    pytest.importorskip("torchao")
    model = toy.Regressor().cuda()
    recipe = [
        sw.MagnitudePruningModifier(0.5, apply_globally=True, end=3),
        sw.OutputDistillationModifier(toy.Regressor(seed=1), targets="net"),
        sw.QuantizationModifier(start=4),
    ]
    data = [(x.cuda(), y.cuda()) for x, y in toy.batches(12)]
    toy.train(run_dir, model=model, data=data, callbacks=[sw.Compression(recipe)])
    assert sum(int((model.net[i].weight.qdata == 0).sum()) for i in (0, 3)) >= 20
    assert len(toy.values(run_dir, "distill/loss")) == 6


def test_cuda_figures_on_a_real_device():
    held = torch.empty(1 << 20, device="cuda")
    figures = TorchDevice([held.device]).memory()
    assert figures["allocated_bytes"] == torch.cuda.memory_allocated()
    assert figures["peak_reserved_bytes"] == torch.cuda.max_memory_reserved()


def test_monitors_never_synchronise_the_device(run_dir):
    model = toy.Regressor().cuda()
    data = [(x.cuda(), y.cuda()) for x, y in toy.batches(12)]
    monitors = [sw.GradMonitor(True), sw.LRMonitor(), sw.SpeedMonitor(), sw.MemoryMonitor()]
    _, watch = toy.watch(run_dir, model, clip_norm=1.0, callbacks=monitors, defaults=False)
    with watch:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for batch in watch.batches(data):
                watch.backward(model(*batch))
                watch.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(toy.values(run_dir, "grad/norm")) == 12
    assert toy.values(run_dir, "memory/peak_allocated_bytes")[-1] > 0


def test_a_default_step_waits_for_no_event_of_its_own(run_dir, monkeypatch):
    """`set_sync_debug_mode` does not see events."""
    model, waited = toy.Regressor().cuda(), []
    data = [(x.cuda(), y.cuda()) for x, y in toy.batches(100)]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    record = torch.cuda.Event.record

    def recording(event, *args):
        event.step = watch.clock.step
        record(event, *args)

    def waiting(event, synchronize=torch.cuda.Event.synchronize):
        waited.append((watch.clock.step, event.step))
        synchronize(event)

    monkeypatch.setattr(torch.cuda.Event, "record", recording)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", waiting)
    _, watch = toy.watch(run_dir, model, optimizer, clip_norm=1.0)
    with watch:
        try:
            for batch in watch.batches(data):
                torch.cuda.set_sync_debug_mode("error" if 70 <= watch.clock.step < 90 else 0)
                watch.backward(model(*batch))
                watch.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert {now - then for now, then in waited if 70 <= now < 90} == {1}
    costs = toy.manifest(run_dir)["starts"][0]["callbacks"]
    assert not any(each["failures"] for each in costs.values())


def test_the_device_skips_a_step_whose_loss_is_on_the_cpu(run_dir):
    model = toy.Regressor().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    _, watch = toy.watch(run_dir, model, optimizer, callbacks=[sw.NonFiniteGuard()], defaults=False)
    with watch:
        for step, (x, y) in enumerate(watch.batches(toy.batches(12)), start=1):
            watch.backward(model(x.cuda(), y.cuda()).cpu() + (math.inf if step == 9 else 0))
            assert bool(watch.step()) == (step != 9)


def test_a_saves_buffers_are_pinned_and_hardly_larger_than_the_state():
    state = {str(index): torch.ones(600_000, device="cuda") for index in range(100)}
    before = psutil.Process().memory_info().rss
    buffers = BufferPool().buffers_like(state)
    assert all(each.is_pinned() for each in buffers.values())
    assert psutil.Process().memory_info().rss - before < 1.2 * 100 * 2_400_000


def test_nccl_tells_how_far_the_gpu_has_got(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ENABLE_TIMING", "1")
    with one_rank("cuda"):
        dist.all_reduce(torch.ones(1, device="cuda"))
        wait_until(
            lambda: nccl.progress().get("on_device") == nccl.progress()["collectives"] > 0, 10
        )
