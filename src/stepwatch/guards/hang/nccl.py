"""How far a rank's GPU has got. NCCL's own count rises when a collective is only queued."""

import json
import sys
from typing import Any


def progress() -> dict[str, Any]:
    """Return fields for a sentinel's report, from torch's flight recorder. Empty without NCCL.

    ProcessGroupNCCL's watchdog thread notes the last collective that has started on the GPU, but
    only if TORCH_NCCL_ENABLE_TIMING has it record start events. Otherwise that number is -1.
    """
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), "_dump_nccl_trace_json", None)
    groups = json.loads(dump(includeCollectives=False)).get("pg_status", {}) if dump else {}
    if not groups:
        return {}
    queued, started, completed = (
        [int(group[f"last_{stage}_collective"]) for group in groups.values()]
        for stage in ("enqueued", "started", "completed")
    )
    found: dict[str, Any] = {"is_queued": True, "collectives": sum(max(0, n) for n in queued)}
    if max(started) >= 0:
        found["on_device"] = sum(max(0, *pair) for pair in zip(started, completed, strict=True))
    return found
