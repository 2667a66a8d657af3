"""Stand-ins for absent hardware, below torch's and pynvml's own Python code."""

import ctypes
import time
from collections import deque
from types import SimpleNamespace

import pynvml
import pytest
import torch

from stepwatch.gpu import driver

MIB = 2**20


def frame(name, file, line):
    return {"name": name, "filename": file, "line": line}


def snapshot():
    """As `torch.cuda.memory._snapshot` documents it."""
    main, inner = frame("<module>", "/app/train.py", 9), frame("linear", "/lib/torch/nn/f.py", 1)
    contents = [
        (600, "active_allocated", [inner, frame("attend", "/app/model.py", 40), main]),
        (200, "active_allocated", [inner, frame("attend", "/app/model.py", 40), main]),
        (100, "active_awaiting_free", [frame("a<b&c", "/app/model.py", 7), main]),
        (50, "active_allocated", []),
        (300, "inactive", []),
    ]
    blocks, address = [], 0
    for size, state, frames in contents:
        sizes = {"size": size * MIB, "requested_size": size * MIB}
        blocks.append({**sizes, "address": address, "state": state, "frames": frames})
        address += size * MIB
    segment = {"device": 0, "address": 0, "total_size": address, "stream": 0, "blocks": blocks}
    segment |= {"segment_type": "large", "allocated_size": 850 * MIB, "active_size": 950 * MIB}
    return {"segments": [segment], "device_traces": [[]]}


@pytest.fixture
def cuda(monkeypatch):
    fake = SimpleNamespace(history=[], observers=[], emptied=0)

    def empty():
        fake.emptied += 1

    def run_out():
        for observer in fake.observers:
            observer(0, 2**30, 2**34, 0)
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.00 GiB.")

    bindings = {
        "_cuda_record_memory_history": lambda *options: fake.history.append(options[:4]),
        "_cuda_isHistoryEnabled": lambda: bool(fake.history and fake.history[-1][0]),
        "_cuda_memorySnapshot": lambda *_: snapshot(),
        "_cuda_attach_out_of_memory_observer": fake.observers.append,
    }
    for name, function in bindings.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    monkeypatch.setattr(driver, "why_no_cuda", lambda: None)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "empty_cache", empty)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="ab"[index or 0])
    )
    driver._attach_observer.cache_clear()
    fake.run_out = run_out
    yield fake
    driver._attach_observer.cache_clear()


class Library:
    """libnvidia-ml's C functions, for two GPUs. The job's is the second."""

    BUS_IDS = (b"00000000:03:00.0", b"00000000:9B:00.0")

    def __init__(self):
        self.users, self.samples, self.delay_s, self.throttle = 0, 0, 0.0, 0
        self.lost = None
        self.events, self.missing, self._cells = deque(), set(), (ctypes.c_int * 2)()

    def function(self, name):
        if name in self.missing:
            return lambda *_: pynvml.NVML_ERROR_NOT_SUPPORTED
        return lambda *arguments: getattr(self, name)(*arguments) or pynvml.NVML_SUCCESS

    def _handle(self, index):
        return ctypes.cast(ctypes.byref(self._cells, 4 * index), pynvml.c_nvmlDevice_t)

    def _index(self, handle):
        return (ctypes.cast(handle, ctypes.c_void_p).value - ctypes.addressof(self._cells)) // 4

    def nvmlInitWithFlags(self, flags):
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlErrorString(self, code):
        return b"an error"

    def nvmlDeviceGetCount_v2(self, out):
        out._obj.value = 2

    def nvmlDeviceGetHandleByIndex_v2(self, index, out):
        out._obj.contents = self._handle(index.value).contents

    def nvmlDeviceGetHandleByUUID(self, uuid, out):
        out._obj.contents = self._handle([b"GPU-b", b"GPU-a"].index(uuid.value)).contents

    def nvmlDeviceGetPciInfo_v3(self, device, out):
        out._obj.busId = self.BUS_IDS[self._index(device)]

    def nvmlDeviceGetUtilizationRates(self, device, out):
        time.sleep(self.delay_s)
        out._obj.gpu = 87
        return pynvml.NVML_ERROR_GPU_IS_LOST * (self._index(device) == self.lost)

    def nvmlDeviceGetFieldValues(self, device, count, out):
        assert out._obj[0].fieldId == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
        out._obj[0].value.uiVal = pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET

    def nvmlDeviceGetPowerUsage(self, device, out):
        out._obj.value = 312_500

    def nvmlDeviceGetTotalEnergyConsumption(self, device, out):
        out._obj.value = 9_000_000 + 2000 * self.samples

    def nvmlDeviceGetTemperature(self, device, sensor, out):
        out._obj.value = 71

    def nvmlDeviceGetClockInfo(self, device, kind, out):
        out._obj.value = 1980

    def nvmlDeviceGetCurrentClocksEventReasons(self, device, out):
        out._obj.value, self.throttle = self.throttle, 0
        self.samples += 1

    nvmlDeviceGetCurrentClocksThrottleReasons = nvmlDeviceGetCurrentClocksEventReasons

    def nvmlEventSetCreate(self, out):
        pass

    def nvmlEventSetFree(self, events):
        pass

    def nvmlDeviceRegisterEvents(self, device, kinds, events):
        assert kinds.value == pynvml.nvmlEventTypeXidCriticalError

    def nvmlEventSetWait_v2(self, events, out, timeout):
        if self.lost is not None:
            return pynvml.NVML_ERROR_GPU_IS_LOST
        if not self.events:
            return pynvml.NVML_ERROR_TIMEOUT
        index, out._obj.eventData = self.events.popleft()
        out._obj.device = self._handle(index)
        return None


@pytest.fixture
def nvml(cuda, monkeypatch):
    library = Library()
    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", library.function)
    return library
