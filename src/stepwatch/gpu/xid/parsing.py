"""Xid errors in the kernel's log."""

import re
from typing import NamedTuple

from stepwatch.gpu.driver import FELL_OFF_THE_BUS

_ADDRESS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?({_ADDRESS})[^)]*\): (\d{{1,9}})\b,?\s*(.*)")
_LOST = re.compile(rf"NVRM: GPU (?:at )?(?:PCI:)?({_ADDRESS})(?:\.\d)?:? (.*fallen off the bus.*)")
_PROCESS = re.compile(r"(?:pid=(?:(\d+)|'[^']*'|[^,]*),\s*)?(?:name=([^,]*),\s*)?(.*)")


class XidError(NamedTuple):
    """One Xid error of one GPU. A function in `Xid`'s `actions` receives it.

    Attributes:
        code: The Xid code.
        gpu: The GPU's PCI address, such as `0000:9b:00`. Empty if it is unknown.
        text: The driver's description of the error, if any.
        pid: The ID of the process that the driver names, if any.
        process: That process's name, if known.
    """

    code: int
    gpu: str
    text: str = ""
    pid: int | None = None
    process: str | None = None


def address(bus_id: str) -> str:
    """Convert a PCI address, such as NVML's `00000000:9B:00.0`, to the kernel's `0000:9b:00`."""
    if not bus_id:
        return ""
    domain, bus, device = bus_id.partition(".")[0].lower().split(":")
    return f"{int(domain, 16):04x}:{bus}:{device}"


def parse(line: str) -> XidError | None:
    if found := _XID.search(line):
        rest = _PROCESS.match(found[3].strip())
        assert rest is not None
        pid, name, text = rest.groups()
        process = None if name == "<unknown>" else name
        return XidError(int(found[2]), address(found[1]), text, int(pid) if pid else None, process)
    if found := _LOST.search(line):
        return XidError(FELL_OFF_THE_BUS, address(found[1]), found[2].strip())
    return None
