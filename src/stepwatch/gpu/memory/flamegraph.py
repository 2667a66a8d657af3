"""Draws a flame graph as an SVG file that needs nothing else."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from xml.sax.saxutils import escape

from stepwatch.gpu.memory.sites import readable

_WIDTH, _ROW, _MARGIN, _CHARACTER = 1200, 17, 10, 6.7
_NARROWEST = 0.3

_Stacks = Mapping[tuple[str, ...], int]


def flamegraph(stacks: _Stacks, title: str) -> str:
    """The root is at the top, and each box is as wide as the bytes allocated under it."""
    total = sum(stacks.values())
    scale = (_WIDTH - 2 * _MARGIN) / (total or 1)
    boxes = [box for box in _boxes(stacks, 0, 0) if box[3] * scale >= _NARROWEST]
    height = (max((depth for _, depth, _, _ in boxes), default=0) + 3) * _ROW + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="monospace" font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_MARGIN}" y="{_ROW + 2}" font-size="14">'
        f"{escape(title)}: {readable(total)} reserved</text>",
    ]
    for name, depth, start, size in boxes:
        x, y, width = _MARGIN + start * scale, (depth + 2) * _ROW, size * scale
        label, room = f"{name} {readable(size)}", int((width - 6) / _CHARACTER)
        shown = label if len(label) <= room else label[: room - 1] + "…" if room > 3 else ""
        parts.append(
            f"<g><title>{escape(name)}: {size:,} bytes, {size / total:.1%}</title>"
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_ROW - 1}" '
            f'fill="{_colour(name)}" stroke="white" stroke-width="0.5"/>'
            f'<text x="{x + 3:.1f}" y="{y + _ROW - 5}">{escape(shown)}</text></g>'
        )
    return "\n".join([*parts, "</svg>"])


def _boxes(stacks: _Stacks, depth: int, start: int) -> Iterator[tuple[str, int, int, int]]:
    """Name, depth, start and size. The largest comes first."""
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
