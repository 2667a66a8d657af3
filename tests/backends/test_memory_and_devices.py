"""What stepwatch keeps on a device. There is no GPU here, so these check sizes and stand-ins."""

import gc
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import stepwatch as sw
from stepwatch.backends.torch import device
from stepwatch.backends.torch.state import rng
from stepwatch.backends.torch.state.buffer_pool import slabs
from tests.gpu.helpers import At
from tests.support import toy

SIZE = 100_003


class WithBuffer(toy.Regressor):
    def __init__(self, dtype=torch.float32, change=lambda model, x: None):
        super().__init__()
        self.register_buffer("large", torch.zeros(SIZE, dtype=dtype))
        self.change = change

    def forward(self, x, y):
        self.change(self, x)
        return super().forward(x, y)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.float8_e4m3fn])
def test_a_large_buffer_that_never_changes_is_not_copied(run_dir, dtype):
    def count(run):
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        counts.append(sum((each.shape, each.dtype) == ((SIZE,), dtype) for each in tensors))

    counts = []
    toy.train(run_dir, 6, model=WithBuffer(dtype), callbacks=[At(6, count)])
    assert counts == [1]


@pytest.mark.parametrize("bad_step", [1, 2, 7])
@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: model.large.add_(x.sum()),
        lambda model, x: model.large.data.add_(x.sum()),
        lambda model, x: setattr(model, "large", model.large + x.sum()),
    ],
)
def test_a_large_buffer_that_changes_is_put_back_after_a_skip(run_dir, change, bad_step):
    data, model = toy.batches(8), WithBuffer(change=change)
    expected = sum(x.sum() for step, (x, _) in enumerate(data, 1) if step != bad_step)
    data[bad_step - 1][0][0] = math.nan
    toy.train(run_dir, 8, model=model, data=data)
    torch.testing.assert_close(model.large, expected.expand(SIZE))


def test_pinned_memory_for_llamas_state_is_not_rounded_up():
    layer = [4096 * 4096] * 2 + [4096 * 1024] * 2 + [4096 * 14336] * 3 + [4096] * 2
    elements = [*layer * 32, *[128256 * 4096] * 2] * 3
    sizes = {str(index): 4 * each // 8 for index, each in enumerate(elements)}
    assert sum(size for size, _ in slabs(sizes)) < 1.01 * sum(sizes.values())


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 10**7), max_size=30))
def test_slabs_are_powers_of_two_and_hold_each_block_apart(numbers):
    sizes, placed = {str(index): each for index, each in enumerate(numbers)}, []
    for size, offsets in slabs(sizes):
        assert size & (size - 1) == 0
        end = 0
        for key, offset in offsets.items():
            assert offset >= end and offset % 64 == 0
            end = offset + sizes[key]
        assert end <= size
        placed += offsets
    assert sorted(placed) == sorted(sizes)


def gpu(index):
    return torch.device("cuda", index)


def test_offloaded_weights_count_for_the_gpu_that_computes(monkeypatch):
    monkeypatch.setattr(device.wrappers, "is_dtensor", lambda _: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    mesh = SimpleNamespace(device_type="cuda")
    weight = SimpleNamespace(device=torch.device("cpu"), device_mesh=mesh)
    assert device.devices_of(nn.Module(), [weight]) == [gpu(3)]


def test_a_model_on_several_gpus_is_seen_on_all():
    weights = [
        SimpleNamespace(device=each) for each in (torch.device("cpu"), gpu(1), gpu(0), gpu(1))
    ]
    assert device.devices_of(nn.Module(), weights) == [gpu(1), gpu(0)]
    wrapper = nn.DataParallel(nn.Module())
    wrapper.src_device_obj, wrapper.device_ids = gpu(1), [1, 2]
    assert device.devices_of(wrapper, weights[1:2]) == [gpu(1), gpu(2)]


def test_mfu_and_memory_cover_all_of_a_ranks_gpus(tmp_path, monkeypatch, fake_time):
    figures = lambda each: {"allocated_bytes": 5 + each.index, "reserved_bytes": 9 - each.index}  # noqa: E731
    monkeypatch.setattr(device, "_cuda_memory", figures)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    two = device.TorchDevice([gpu(0), gpu(1)])
    monkeypatch.setattr("stepwatch.backends.torch.backend.TorchDevice", lambda _: two)
    speed = sw.SpeedMonitor(flops_per_sample=10, peak_flops=100)
    toy.train(tmp_path, 1, callbacks=[At(1, lambda _: fake_time.sleep(1)), speed])
    (row,) = sw.read_metrics(tmp_path)
    assert row["speed/mfu"] == 4 * 10 / (2 * 100)
    assert (row["memory/allocated_bytes"], row["memory/reserved_bytes"]) == (6, 9)


def test_the_generators_of_all_gpus_are_restored(monkeypatch):
    states = {0: "a", 1: "b"}
    index = lambda each: getattr(each, "index", each)  # noqa: E731
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda each: states[index(each)])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda s, e: states.update({index(e): s}))
    saved = rng.capture(gpu(0))
    states.update({0: "moved", 1: "moved"})
    rng.restore(saved, gpu(0))
    assert states == {0: "a", 1: "b"}
    rng.restore(saved, gpu(1))  # The rank now has another GPU.
    assert states[1] == "a"
