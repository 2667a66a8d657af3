"""Where the memory in a snapshot was allocated."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from stepwatch.gpu.driver import Snapshot

NO_STACK = "(no Python stack: the backward pass, or before the run started)"
_LIBRARY = re.compile(r"[/\\](torch|stepwatch)[/\\]|^<")


def stacks(snapshot: Snapshot) -> Counter[tuple[str, ...]]:
    """Reserved bytes by device, state and frames, outermost first."""
    sizes: Counter[tuple[str, ...]] = Counter()
    for device, block in _blocks(snapshot):
        path = [f"cuda:{device}", "free" if block["state"] == "inactive" else "allocated"]
        if block["state"] != "inactive":
            path += [_label(frame) for frame in reversed(_python_frames(block))] or [NO_STACK]
        sizes[tuple(path)] += block["size"]
    return sizes


def largest_sites(snapshot: Snapshot, count: int) -> list[tuple[str, int]]:
    """Each site is the innermost line that is not torch's own."""
    sizes: Counter[str] = Counter()
    for _, block in _blocks(snapshot):
        if block["state"] != "inactive":
            frames = _python_frames(block)
            own = [frame for frame in frames if not _LIBRARY.search(frame["filename"])] or frames
            sizes[_label(own[0]) if own else NO_STACK] += block["size"]
    return sizes.most_common(count)


def totals(snapshot: Snapshot) -> tuple[int, int]:
    """Allocated and reserved bytes."""
    blocks = [block for _, block in _blocks(snapshot)]
    allocated = sum(block["size"] for block in blocks if block["state"] != "inactive")
    return allocated, sum(block["size"] for block in blocks)


def readable(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _blocks(snapshot: Snapshot) -> Iterator[tuple[int, Mapping[str, Any]]]:
    for segment in snapshot["segments"]:
        for block in segment["blocks"]:
            yield segment.get("device", 0), block


def _python_frames(block: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Innermost first."""
    frames = block.get("frames", ())
    return [each for each in frames if each["filename"].endswith((".py", ">"))]


def _label(frame: Mapping[str, Any]) -> str:
    file = re.split(r"[/\\]", frame["filename"])[-1]
    return f"{frame['name']} ({file}:{frame['line']})"
