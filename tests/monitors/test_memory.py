"""The CUDA and MPS cases stub torch's readings: they test the wiring, not a device."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import stepwatch as sw
from stepwatch.backends.torch.device import TorchDevice
from tests.support import toy


@pytest.mark.parametrize("has_proc", [True, False])
def test_rss_follows_an_allocation(run_dir, monkeypatch, has_proc):
    if not has_proc:
        monkeypatch.setattr("stepwatch.utils.process_memory._STATM", "/absent")
    model, watch = toy.watch(run_dir)
    with watch:
        for step, batch in enumerate(watch.batches(toy.batches(3))):
            ballast = b"x" * (200 << 20) if step == 2 else b""
            watch.backward(model(*batch))
            watch.step()
        kernel_kb = int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    _, before, after = toy.values(run_dir, "memory/rss_bytes")
    assert after - before == pytest.approx(len(ballast), rel=0.05)
    assert after == pytest.approx(kernel_kb * 1024, rel=0.02)
    assert [key for key in sw.read_metrics(run_dir)[0] if "memory/" in key] == ["memory/rss_bytes"]


def test_nothing_is_read_on_steps_that_are_not_due(run_dir, monkeypatch):
    reads = []
    monkeypatch.setattr(TorchDevice, "memory", lambda self: reads.append(1) or {})
    toy.train(run_dir, 10, callbacks=[sw.MemoryMonitor(every=5)], defaults=False)
    assert (len(reads), list(toy.series(run_dir, "memory/rss_bytes"))) == (2, [5, 10])


def test_cuda_figures_are_current_and_peak_and_not_lifetime_totals(monkeypatch):
    def stat(base):
        return {
            "all": {"current": base, "peak": base + 1, "allocated": base + 2, "freed": base + 3}
        }

    names = [
        "allocated_bytes",
        "reserved_bytes",
        "active_bytes",
        "inactive_split_bytes",
        "allocation",
    ]
    assert all(f'("{name}", ' in inspect.getsource(torch.cuda.memory_summary) for name in names)
    stats = {name: stat(10 * number) for number, name in enumerate(names, start=1)}
    stats["num_alloc_retries"] = 7
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: stats)
    assert TorchDevice([torch.device("cuda")]).memory() == {
        "allocated_bytes": 10,
        "peak_allocated_bytes": 11,
        "reserved_bytes": 20,
        "peak_reserved_bytes": 21,
        "active_bytes": 30,
        "peak_active_bytes": 31,
        "inactive_bytes": 40,
        "peak_inactive_bytes": 41,
        "alloc_requests": 52,
        "free_requests": 53,
        "alloc_retries": 7,
    }


def test_mps_figures(monkeypatch):
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 3)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 5)
    assert TorchDevice([torch.device("mps")]).memory() == {
        "allocated_bytes": 3,
        "reserved_bytes": 5,
    }
