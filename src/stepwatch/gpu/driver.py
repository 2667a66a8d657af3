"""All calls that the GPU diagnostics make into CUDA and NVML. Importing this loads neither."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

# Xid codes
FELL_OFF_THE_BUS, RECOVERY_CHANGED = 79, 154

Snapshot = Mapping[str, Any]
"""An allocator snapshot, in the format of `torch.cuda.memory._snapshot`."""

_THROTTLE_REASONS = {
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
}
# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings do not name.
_RECOVERY_ACTION_FIELD = 230
_oom_listeners: list[Callable[[], None]] = []


class UnavailableError(Exception):
    """A feature is not available on this machine. The message says why."""


def _cuda() -> Any:
    import torch

    return torch.cuda


def why_no_cuda() -> str | None:
    import torch

    if torch.cuda.is_available():
        return None
    is_cpu_build = torch.version.cuda is None and torch.version.hip is None
    return "this torch is built without CUDA" if is_cpu_build else "there is no CUDA device"


def device_uuid(index: int | None) -> str:
    """Return the UUID. NVML's indices differ from CUDA's and ignore CUDA_VISIBLE_DEVICES."""
    return f"GPU-{_cuda().get_device_properties(index).uuid}"


def devices_in_use() -> list[int]:
    """Return the indices of the devices on which this process holds memory."""
    cuda = _cuda()
    count = cuda.device_count() if cuda.is_initialized() else 0
    return [index for index in range(count) if cuda.memory_reserved(index)]


def empty_cache() -> None:
    _cuda().empty_cache()


def synchronize() -> None:
    if _cuda().is_initialized():
        _cuda().synchronize()


def is_recording_history() -> bool:
    import torch

    torch.cuda.init()  # The binding below would otherwise read an uninitialised allocator.
    return bool(torch._C._cuda_isHistoryEnabled())


def record_history(options: Mapping[str, Any] | None) -> None:
    """Start recording the allocator's history. `None` stops the recording and discards it."""
    _cuda().memory._record_memory_history(**({"enabled": None} if options is None else options))


def snapshot() -> Snapshot:
    found: Snapshot = _cuda().memory._snapshot()
    return found


def on_out_of_memory(listener: Callable[[], None]) -> Callable[[], None]:
    """Call `listener` inside each failing allocation. Return a function that removes it."""
    _attach_observer()
    _oom_listeners.append(listener)
    return functools.partial(_oom_listeners.remove, listener)


@functools.cache
def _attach_observer() -> None:
    """Attach a single observer for the life of the process, because torch cannot detach one."""
    import torch

    def observe(*_: int) -> None:
        for listener in _oom_listeners:
            with contextlib.suppress(Exception):  # A listener's error must not replace the OOM.
                listener()

    torch._C._cuda_attach_out_of_memory_observer(observe)  # type: ignore[attr-defined]


def on_tensor_cycle(listener: Callable[[str], None]) -> Callable[[], None]:
    """Call `listener` with an HTML page per cycle. This also starts the allocator's history."""
    from torch.utils.viz._cycles import observe_tensor_cycles

    remove: Callable[[], None] = observe_tensor_cycles(listener)
    return remove


def operator_ranges(*, record_shapes: bool) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that emits an NVTX range for each torch operator."""
    import torch

    ranges: contextlib.AbstractContextManager[Any] = torch.autograd.profiler.emit_nvtx(
        record_shapes=record_shapes
    )
    return ranges


class XidEvent(NamedTuple):
    code: int
    bus_id: str
    recovery: int | None = None
    """For Xid 154, the action that the driver now asks for."""


class Nvml:
    """A session with NVML, which is reference-counted. Any thread may use it."""

    def __init__(self) -> None:
        try:
            import pynvml
        except ImportError:
            raise UnavailableError("nvidia-ml-py is not installed") from None
        self._nvml: Any = pynvml
        self._events: Any = None
        self._watched: list[tuple[Any, str]] = []
        with self._translate_errors():
            pynvml.nvmlInit()

    def close(self) -> None:
        with contextlib.suppress(self._nvml.NVMLError):
            if self._events is not None:
                self._nvml.nvmlEventSetFree(self._events)
            self._nvml.nvmlShutdown()

    def bus_id(self, uuid: str) -> str:
        with self._translate_errors():
            return self._bus_id(self._nvml.nvmlDeviceGetHandleByUUID(uuid))

    def sample(self, uuid: str) -> dict[str, float]:
        """Return the readings by metric name, without those that the device does not support."""
        nvml, readings = self._nvml, {}
        with self._translate_errors():
            device = nvml.nvmlDeviceGetHandleByUUID(uuid)
        readers: dict[str, Callable[[], float]] = {
            "utilization": lambda: nvml.nvmlDeviceGetUtilizationRates(device).gpu / 100,
            "power_w": lambda: nvml.nvmlDeviceGetPowerUsage(device) / 1000,
            "energy_j": lambda: nvml.nvmlDeviceGetTotalEnergyConsumption(device) / 1000,
            "temperature_c": lambda: nvml.nvmlDeviceGetTemperature(
                device, nvml.NVML_TEMPERATURE_GPU
            ),
            "sm_clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(device, nvml.NVML_CLOCK_SM),
        }
        for name, read in readers.items():
            with contextlib.suppress(nvml.NVMLError):
                readings[name] = float(read())
        # Drivers before 535 have only the second name.
        for function in ("ClocksEventReasons", "ClocksThrottleReasons"):
            with contextlib.suppress(nvml.NVMLError):
                mask = getattr(nvml, f"nvmlDeviceGetCurrent{function}")(device)
                reasons = _THROTTLE_REASONS.items()
                return readings | {f"throttle/{k}": float(bool(mask & bit)) for k, bit in reasons}
        return readings

    def listen_for_xids(self) -> None:
        """Subscribe to Xid events on every device that allows it."""
        nvml, failures = self._nvml, []
        with self._translate_errors():
            self._events = nvml.nvmlEventSetCreate()
            count = nvml.nvmlDeviceGetCount()
        for index in range(count):
            try:
                device = nvml.nvmlDeviceGetHandleByIndex(index)
                nvml.nvmlDeviceRegisterEvents(
                    device, nvml.nvmlEventTypeXidCriticalError, self._events
                )
                self._watched.append((device, self._bus_id(device)))
            except nvml.NVMLError as error:
                failures.append(str(error))
        if len(failures) == count:
            raise UnavailableError(f"NVML gives no events ({', '.join(set(failures)) or 'no GPU'})")

    def next_xids(self) -> list[XidEvent]:
        """Return new events without blocking. A lost GPU is reported again on every call."""
        nvml = self._nvml
        try:
            event = nvml.nvmlEventSetWait_v2(self._events, 0)
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_TIMEOUT:
                return []
            if error.value != nvml.NVML_ERROR_GPU_IS_LOST:
                raise UnavailableError(f"NVML: {error}") from None
            lost = [bus_id for device, bus_id in self._watched if self._is_lost(device)]
            return [XidEvent(FELL_OFF_THE_BUS, bus_id) for bus_id in lost or [""]]
        code, bus_id, recovery = int(event.eventData), "", None
        with contextlib.suppress(nvml.NVMLError):
            bus_id = self._bus_id(event.device)
            if code == RECOVERY_CHANGED:
                (field,) = nvml.nvmlDeviceGetFieldValues(event.device, [_RECOVERY_ACTION_FIELD])
                recovery = field.value.uiVal if field.nvmlReturn == nvml.NVML_SUCCESS else None
        return [XidEvent(code, bus_id, recovery)]

    def _is_lost(self, device: Any) -> bool:
        try:
            self._nvml.nvmlDeviceGetUtilizationRates(device)
        except self._nvml.NVMLError as error:
            return bool(error.value == self._nvml.NVML_ERROR_GPU_IS_LOST)
        return False

    def _bus_id(self, device: Any) -> str:
        bus_id = self._nvml.nvmlDeviceGetPciInfo(device).busId
        return str(bus_id.decode() if isinstance(bus_id, bytes) else bus_id)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self._nvml.NVMLError as error:
            raise UnavailableError(f"NVML: {error}") from None


def is_out_of_memory(error: BaseException | None) -> bool:
    """Detect an OOM, also if a trainer wrapped it or a library raised its own error for it."""
    kind = getattr(sys.modules.get("torch"), "OutOfMemoryError", ())
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        mentions_oom = isinstance(error, RuntimeError) and "out of memory" in str(error)
        if isinstance(error, kind) or mentions_oom:
            return True
        error = error.__cause__ or error.__context__
    return False
