"""Composer's `*Hparams`, and the callbacks that they and its YAML files build."""

from stepwatch.compat.composer._hparams import (
    CallbackHparams,
    CheckpointSaverHparams,
    GradMonitorHparams,
    LRMonitorHparams,
    MemoryMonitorHparams,
    MLPerfCallbackHparams,
    SpeedMonitorHparams,
)
from stepwatch.compat.composer._monitors import (
    GradMonitor,
    LRMonitor,
    MemoryMonitor,
    MLPerfCallback,
    SpeedMonitor,
)
from stepwatch.compat.composer._saver import CheckpointSaver, Event
from stepwatch.compat.composer._stoppers import EarlyStopper, ThresholdStopper

__all__ = [
    "CallbackHparams",
    "CheckpointSaver",
    "CheckpointSaverHparams",
    "EarlyStopper",
    "Event",
    "GradMonitor",
    "GradMonitorHparams",
    "LRMonitor",
    "LRMonitorHparams",
    "MLPerfCallback",
    "MLPerfCallbackHparams",
    "MemoryMonitor",
    "MemoryMonitorHparams",
    "SpeedMonitor",
    "SpeedMonitorHparams",
    "ThresholdStopper",
]

# run.json records each class by its module, so use this public path, which never changes.
for _name in __all__:
    globals()[_name].__module__ = __name__
