"""Works out from the sentinels' reports which rank causes a hang."""

import math
import re
from collections.abc import Mapping
from typing import Any

from stepwatch.utils.messages import some

Report = Mapping[str, Any]

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_PHASE_TEXT = {
    "data": "waiting for data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "sync": "in a collective",
    "optimizer": "in the optimizer's step",
    "between": "between batches",
    "evaluation": "in an evaluation",
    "saving": "saving",
    "idle": "outside the steps",
}
_LEVEL = ", so check what they share, such as the network or the storage."
_BLIND = (
    " on its CPU, so the cause is a stuck GPU or the network. With TORCH_NCCL_ENABLE_TIMING=1, "
    "stepwatch can tell which, and name the GPU."
)


def innermost_frame(stacks: str, thread: int) -> str | None:
    """Return the function and line that a thread is in, from the output of `faulthandler`."""
    header = re.search(rf"hread 0x0*{thread:x} ", stacks)
    frame = header and _FRAME.search(stacks, header.end())
    return f"{frame[3]} ({frame[1]}:{frame[2]})" if frame else None


def behind(reports: Mapping[int, Report], world_size: int) -> list[int]:
    """Return the ranks that are furthest behind or sent no report. Empty if all are level."""

    def progress(rank: int) -> tuple[int, ...]:
        # A waiting rank still answers, and has begun a collective that the stuck rank has not.
        report = reports[rank]
        on_device = report.get("on_device", -1)  # A CPU runs ahead of its device, by any amount.
        return on_device, report["collectives"], report["step"], report["in_step"]

    last = min(map(progress, reports))
    ranks = [rank for rank in sorted(reports) if progress(rank) == last]
    if len(ranks) < len(reports) or world_size == 1:
        return ranks
    return [rank for rank in range(world_size) if rank not in reports]


def diagnose(reports: Mapping[int, Report], world_size: int, writer: int) -> dict[str, Any]:
    """Return the incident's `step`, `rank` and `evidence`, and the start of its `message`."""
    ranks = behind(reports, world_size)
    rank = ranks[0] if ranks else writer
    report = reports.get(rank, reports[writer])
    place = f"in step {report['step']}, {_PHASE_TEXT[report['phase']]}"
    place += f", at {report['frame']}" if report["frame"] else ""
    if world_size == 1:
        finding = f"The run hangs {place}."
    elif not ranks:
        is_blind = report.get("is_queued") and "on_device" not in report
        finding = f"All ranks hang {place}. No rank is behind{_BLIND if is_blind else _LEVEL}"
    elif rank not in reports:
        finding = f"Rank {some(ranks)} is silent, so its node may be gone. The others wait {place}."
    else:
        also = f" So does rank {some(ranks[1:])}." if ranks[1:] else ""
        finding = f"Rank {rank} is behind: it hangs {place}.{also}"
    if ranks and rank in reports and report["collectives"] > report.get("on_device", math.inf):
        finding += " Its GPU has not reached a collective that it has queued, so check that GPU."
    if rank in reports and report["collectives"] < 0:
        finding += " It does not answer: a native call holds the GIL, or the process is stopped."
    own = reports[writer]
    return {
        "step": report["step"],
        "rank": rank,
        "message": f"{finding} There has been no progress for {own['stalled_s']:.0f} s, "
        f"and the timeout is {own['limit_s']:.3g} s.",
        "evidence": {"behind": ranks, "ranks": {str(r): reports[r] for r in sorted(reports)}},
    }
