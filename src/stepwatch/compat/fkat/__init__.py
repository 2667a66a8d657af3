"""fkat's callbacks and schedules for Lightning."""

from stepwatch.compat.fkat._callbacks import (
    EmptyCache,
    LightningAction,
    MemoryObserver,
    Nsys,
    Nvtx,
    Xid,
)
from stepwatch.compat.fkat._schedules import (
    Always,
    CombinedSchedule,
    Elapsed,
    Every,
    Fixed,
    GlobalRank,
    HasTag,
    InvertedSchedule,
    LocalRank,
    Never,
    Schedule,
)

__all__ = [
    "Always",
    "CombinedSchedule",
    "Elapsed",
    "EmptyCache",
    "Every",
    "Fixed",
    "GlobalRank",
    "HasTag",
    "InvertedSchedule",
    "LightningAction",
    "LocalRank",
    "MemoryObserver",
    "Never",
    "Nsys",
    "Nvtx",
    "Schedule",
    "Xid",
]

# run.json records each class by its module, so use this public path, which never changes.
for _name in __all__:
    globals()[_name].__module__ = __name__
