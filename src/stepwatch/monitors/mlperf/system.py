"""The description of the system that a submission ran on."""

import contextlib
import platform
import re
from pathlib import Path

import psutil

from stepwatch.api.run import Run
from stepwatch.utils.imports import versions

# From ruleset 4.0.0 on, the description spells out what the log abbreviates.
AVAILABILITY = {
    "onprem": "Available on-premise",
    "cloud": "Available cloud",
    "preview": "Preview",
    "research": "Research, Development, or Internal (RDI)",
}
# These fields are required, but cannot be detected. The checker accepts empty values.
_LEFT_TO_THE_SUBMITTER = (
    *(f"host_processor_{each}" for each in ("frequency", "caches", "interconnect")),
    *("host_memory_configuration", "host_storage_type", "host_storage_capacity"),
    *("host_networking", "host_networking_topology", "cooling", "hw_notes", "sw_notes"),
    *(f"accelerator_{each}" for each in ("host_interconnect", "frequency", "on-chip_memories")),
    *(f"accelerator_memory_{each}" for each in ("configuration", "capacity")),
    *("accelerator_interconnect", "accelerator_interconnect_topology"),
)


def default_name(run: Run, software: str = "stepwatch") -> str:
    device = re.sub(r"[^\w.-]+", "_", run.host.device.name or _processor()).strip("_")
    return f"{run.world_size}x{device}_{software}"


def describe_system(run: Run, nodes: int) -> dict[str, str]:
    found = versions(run.host.packages)
    frameworks = ", ".join(f"{name} {found[name]}" for name in run.host.packages if name in found)
    sockets, cores = len(set(_cpu_info("physical id"))), psutil.cpu_count(logical=False)
    device = run.host.device.name
    return {
        **dict.fromkeys(_LEFT_TO_THE_SUBMITTER, ""),
        "number_of_nodes": str(nodes),
        "host_processors_per_node": str(sockets or ""),
        "host_processor_model_name": _processor(),
        "host_processor_core_count": str(cores // (sockets or 1) if cores else ""),
        "host_processor_vcpu_count": str(psutil.cpu_count() or ""),
        "host_memory_capacity": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "accelerators_per_node": str(run.world_size // nodes if device else 0),
        "accelerator_model_name": device or "",
        "framework": frameworks,
        "other_software_stack": ", ".join(f"{name} {each}" for name, each in found.items()),
        "operating_system": platform.platform(),
    }


def _processor() -> str:
    return next(iter(_cpu_info("model name")), platform.processor() or platform.machine())


def _cpu_info(field: str) -> list[str]:
    with contextlib.suppress(OSError):
        return re.findall(rf"^{field}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return []
