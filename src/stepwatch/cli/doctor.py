"""The text of `stepwatch doctor`."""

import contextlib
from collections.abc import Iterator

from stepwatch.gpu import driver
from stepwatch.gpu.nsys import command
from stepwatch.gpu.nvtx_ranges import why_no_nvtx
from stepwatch.gpu.xid.sources import open_sources
from stepwatch.utils.errors import StepwatchError

_Finding = tuple[bool, str]


def doctor_lines() -> Iterator[str]:
    no_cuda = driver.why_no_cuda()
    cuda = no_cuda is None, no_cuda or ""
    no_nvtx = why_no_nvtx()
    findings = {
        "TrainingStateMonitor": (True, ""),
        "ActivationMonitor": (True, ""),
        "GarbageCollector": (True, ""),
        "Profiler": (True, f"on the CPU only: {no_cuda}" if no_cuda else ""),
        "EmptyCache": cuda,
        "MemoryObserver": cuda,
        "GpuMonitor": cuda if no_cuda else _gpu_monitor(),
        "Xid": cuda if no_cuda else _xid(),
        "Nvtx": (no_nvtx is None, no_nvtx or "under a profiler, such as Nsys"),
        "Nsys": _nsys(),
    }
    for name, (works, note) in findings.items():
        yield f"{name:<21} {'works' if works else 'idle':<6} {note}".rstrip()


def _gpu_monitor() -> _Finding:
    try:
        with contextlib.closing(driver.Nvml()) as nvml:
            sample = nvml.sample(driver.device_uuid(None))
    except driver.UnavailableError as error:
        return False, str(error)
    names = dict.fromkeys(name.partition("/")[0] for name in sample)
    return bool(names), f"NVML gives {', '.join(names) or 'nothing'}"


def _xid() -> _Finding:
    sources, faults = open_sources(None)
    for source in sources:
        source.close()
    return bool(sources), f"it cannot read {'; '.join(faults)}" if faults else ""


def _nsys() -> _Finding:
    if command.find() is None:
        return False, command.HOW_TO_GET_IT
    try:
        return True, command.run("--version").strip()
    except (OSError, StepwatchError) as error:
        return False, str(error)
