"""Summarises an allocator snapshot: its totals, its largest allocation sites and a flame graph."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any
from xml.sax.saxutils import escape

from stepwatch.gpu.driver import Snapshot

NO_STACK = "(no Python stack: the backward pass, or before the run started)"
_LIBRARY = re.compile(r"[/\\](torch|stepwatch)[/\\]|^<")
_WIDTH, _ROW, _MARGIN, _CHARACTER_WIDTH = 1200, 17, 10, 6.7
_MIN_BOX_WIDTH = 0.3

_Stacks = Mapping[tuple[str, ...], int]


def stacks(snapshot: Snapshot) -> Counter[tuple[str, ...]]:
    """Return the reserved bytes by path: device, state, then frames from the outermost."""
    sizes: Counter[tuple[str, ...]] = Counter()
    for device, block in _blocks(snapshot):
        path = [f"cuda:{device}", "free" if block["state"] == "inactive" else "allocated"]
        if block["state"] != "inactive":
            path += [_label(frame) for frame in reversed(_python_frames(block))] or [NO_STACK]
        sizes[tuple(path)] += block["size"]
    return sizes


def largest_sites(snapshot: Snapshot, count: int) -> list[tuple[str, int]]:
    """Return the lines that hold the most memory, skipping frames inside torch and stepwatch."""
    sizes: Counter[str] = Counter()
    for _, block in _blocks(snapshot):
        if block["state"] != "inactive":
            frames = _python_frames(block)
            own = [frame for frame in frames if not _LIBRARY.search(frame["filename"])] or frames
            sizes[_label(own[0]) if own else NO_STACK] += block["size"]
    return sizes.most_common(count)


def totals(snapshot: Snapshot) -> tuple[int, int]:
    """Return the allocated and the reserved bytes."""
    blocks = [block for _, block in _blocks(snapshot)]
    allocated = sum(block["size"] for block in blocks if block["state"] != "inactive")
    return allocated, sum(block["size"] for block in blocks)


def format_bytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _blocks(snapshot: Snapshot) -> Iterator[tuple[int, Mapping[str, Any]]]:
    for segment in snapshot["segments"]:
        for block in segment["blocks"]:
            yield segment.get("device", 0), block


def _python_frames(block: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the Python frames of a block's stack, innermost first."""
    frames = block.get("frames", ())
    return [each for each in frames if each["filename"].endswith((".py", ">"))]


def _label(frame: Mapping[str, Any]) -> str:
    file = re.split(r"[/\\]", frame["filename"])[-1]
    return f"{frame['name']} ({file}:{frame['line']})"


def flamegraph(stacks: _Stacks, title: str) -> str:
    """Return a self-contained SVG, with the root at the top and widths in proportion to bytes."""
    total = sum(stacks.values())
    scale = (_WIDTH - 2 * _MARGIN) / (total or 1)
    boxes = [box for box in _boxes(stacks, 0, 0) if box[3] * scale >= _MIN_BOX_WIDTH]
    height = (max((depth for _, depth, _, _ in boxes), default=0) + 3) * _ROW + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="monospace" font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_MARGIN}" y="{_ROW + 2}" font-size="14">'
        f"{escape(title)}: {format_bytes(total)} reserved</text>",
    ]
    for name, depth, start, size in boxes:
        x, y, width = _MARGIN + start * scale, (depth + 2) * _ROW, size * scale
        label, limit = f"{name} {format_bytes(size)}", int((width - 6) / _CHARACTER_WIDTH)
        shown = label if len(label) <= limit else label[: limit - 1] + "…" if limit > 3 else ""
        parts.append(
            f"<g><title>{escape(name)}: {size:,} bytes, {size / total:.1%}</title>"
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_ROW - 1}" '
            f'fill="{_colour(name)}" stroke="white" stroke-width="0.5"/>'
            f'<text x="{x + 3:.1f}" y="{y + _ROW - 5}">{escape(shown)}</text></g>'
        )
    return "\n".join([*parts, "</svg>"])


def _boxes(stacks: _Stacks, depth: int, start: int) -> Iterator[tuple[str, int, int, int]]:
    """Yield each box's name, depth, start and size. Among siblings, the largest comes first."""
    children: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
    for path, size in stacks.items():
        if len(path) > depth:
            children[path[depth]][path] = size
    for name, below in sorted(children.items(), key=lambda item: -sum(item[1].values())):
        size = sum(below.values())
        yield name, depth, start, size
        yield from _boxes(below, depth + 1, start)
        start += size


def _colour(name: str) -> str:
    if name == "free":
        return "#d0d0d0"
    shade = zlib.crc32(name.encode())
    return f"#f5{130 + shade % 90:02x}{60 + (shade >> 8) % 60:02x}"
