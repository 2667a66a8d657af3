import pytest
import torch

from stepwatch.backends.torch import backend, device
from tests.gpu.conftest import cuda as cuda

MIB = 2**20


@pytest.fixture
def allocator(monkeypatch):
    """A CUDA allocator's figures, which say that far more was ever allocated than is now."""
    now = {"allocated_bytes": 3, "reserved_bytes": 8, "active_bytes": 4, "inactive_split_bytes": 1}
    stats = {
        name: {"all": {"current": size * MIB, "peak": 9 * MIB, "allocated": 999 * MIB}}
        for name, size in now.items()
    }
    stats["allocation"] = {"all": {"allocated": 70, "freed": 60}}
    monkeypatch.setattr(
        backend, "TorchDevice", lambda _: device.TorchDevice([torch.device("cuda", 0)])
    )
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU")
    monkeypatch.setattr(
        torch.cuda, "memory_stats_as_nested_dict", lambda _: {**stats, "num_alloc_retries": 2}
    )
