import pytest
import torch
from typer.testing import CliRunner

import stepwatch as sw
from stepwatch.cli import app
from tests.support import toy
from tests.support.hosts.job import Job

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this is about having no GPU")
NAMES = ("empty_cache", "memory_observer", "gpu_monitor", "xid", "nvtx", "nsys")


def test_without_a_gpu_each_says_once_that_it_is_idle(host, run_dir, said, monkeypatch):
    monkeypatch.setenv("PATH", "")
    config = {"callbacks": {name: {"schedule": 1} for name in NAMES}}
    host.run(Job(evaluate_every=2), run_dir, config=config)

    idle = [message.split()[1] for message in said(" is idle: ")]
    assert idle == ["EmptyCache", "MemoryObserver", "GpuMonitor", "Xid", "Nvtx", "Nsys"]
    assert said("developer.nvidia.com/nsight-systems")
    (start,) = toy.manifest(run_dir)["starts"]
    assert not any(each["failures"] for each in start["callbacks"].values())
    assert sw.read_incidents(run_dir) == []


def doctor():
    lines = CliRunner().invoke(app, ["doctor"]).stdout.splitlines()
    return {line.split()[0]: " ".join(line.split()[1:]) for line in lines}


def test_doctor_says_what_works_and_why_the_rest_does_not(monkeypatch):
    monkeypatch.setenv("PATH", "")
    found = doctor()
    assert found["MemoryObserver"].startswith("idle") and "CUDA" in found["MemoryObserver"]
    assert found["Nsys"].startswith("idle nsys is not on the PATH")
    assert found["Profiler"].startswith("works on the CPU only")


def test_doctor_names_what_nvml_gives(nvml):
    nvml.missing.add("nvmlDeviceGetTotalEnergyConsumption")
    found = doctor()
    expected = "works NVML gives utilization, power_w, temperature_c, sm_clock_mhz, throttle"
    assert found["GpuMonitor"] == expected
    assert found["Xid"].startswith("works")
    assert nvml.users == 0
