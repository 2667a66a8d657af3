"""Training callbacks that show what a run is doing, for any trainer."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepwatch.api.callback import Callback as Callback
    from stepwatch.api.callback import read_only as read_only
    from stepwatch.api.health import Outcome as Outcome
    from stepwatch.api.records import Checkpoint as Checkpoint
    from stepwatch.api.records import Incident as Incident
    from stepwatch.api.records import Row as Row
    from stepwatch.api.run import Run as Run
    from stepwatch.api.schedules import Always as Always
    from stepwatch.api.schedules import Elapsed as Elapsed
    from stepwatch.api.schedules import Every as Every
    from stepwatch.api.schedules import Fixed as Fixed
    from stepwatch.api.schedules import GlobalRank as GlobalRank
    from stepwatch.api.schedules import LocalRank as LocalRank
    from stepwatch.api.schedules import Moment as Moment
    from stepwatch.api.schedules import Never as Never
    from stepwatch.api.schedules import Schedule as Schedule
    from stepwatch.api.schedules import When as When
    from stepwatch.api.sink import RunInfo as RunInfo
    from stepwatch.api.sink import Sink as Sink
    from stepwatch.checkpoint.inspection import latest_checkpoint as latest_checkpoint
    from stepwatch.checkpoint.preemption import Preemption as Preemption
    from stepwatch.checkpoint.saver import CheckpointSaver as CheckpointSaver
    from stepwatch.compression.callback import Compression as Compression
    from stepwatch.compression.distillation.modifier import (
        OutputDistillationModifier as OutputDistillationModifier,
    )
    from stepwatch.compression.half_precision import DisableHalfPrecision as DisableHalfPrecision
    from stepwatch.compression.low_rank import LowRankMonitor as LowRankMonitor
    from stepwatch.compression.modifier import Modifier as Modifier
    from stepwatch.compression.monitor import CompressionMonitor as CompressionMonitor
    from stepwatch.compression.pruning.constant import (
        ConstantPruningModifier as ConstantPruningModifier,
    )
    from stepwatch.compression.pruning.magnitude import (
        MagnitudePruningModifier as MagnitudePruningModifier,
    )
    from stepwatch.compression.quantization.modifier import (
        QuantizationModifier as QuantizationModifier,
    )
    from stepwatch.config.registry import defaults as defaults
    from stepwatch.gpu.empty_cache import EmptyCache as EmptyCache
    from stepwatch.gpu.garbage import GarbageCollector as GarbageCollector
    from stepwatch.gpu.gpu_monitor import GpuMonitor as GpuMonitor
    from stepwatch.gpu.memory.observer import MemoryObserver as MemoryObserver
    from stepwatch.gpu.nsys.capture import Nsys as Nsys
    from stepwatch.gpu.nvtx_ranges import Nvtx as Nvtx
    from stepwatch.gpu.profiler import Profiler as Profiler
    from stepwatch.gpu.xid.callback import Xid as Xid
    from stepwatch.guards.hang.watchdog import HangWatchdog as HangWatchdog
    from stepwatch.guards.nonfinite import NonFiniteGuard as NonFiniteGuard
    from stepwatch.guards.rerun import RerunGuard as RerunGuard
    from stepwatch.guards.rollback import Rollback as Rollback
    from stepwatch.guards.spike import SpikeGuard as SpikeGuard
    from stepwatch.guards.stoppers import EarlyStopper as EarlyStopper
    from stepwatch.guards.stoppers import ThresholdStopper as ThresholdStopper
    from stepwatch.guards.straggler import StragglerDetector as StragglerDetector
    from stepwatch.health.callback import HealthCheck as HealthCheck
    from stepwatch.hosts.attach import attach as attach
    from stepwatch.hosts.common.attachment import Handle as Handle
    from stepwatch.hosts.composer.adapter import ComposerCallback as ComposerCallback
    from stepwatch.hosts.lightning.standalone import (
        PyTorchLightningCallback as PyTorchLightningCallback,
    )
    from stepwatch.hosts.lightning.unified import LightningCallback as LightningCallback
    from stepwatch.hosts.loop.watch import Watch as Watch
    from stepwatch.hosts.mindspore.adapter import MindSporeCallback as MindSporeCallback
    from stepwatch.hosts.observed.observe import Observer as Observer
    from stepwatch.hosts.observed.observe import observe as observe
    from stepwatch.monitors.activation import ActivationMonitor as ActivationMonitor
    from stepwatch.monitors.grad import GradMonitor as GradMonitor
    from stepwatch.monitors.lr import LRMonitor as LRMonitor
    from stepwatch.monitors.memory import MemoryMonitor as MemoryMonitor
    from stepwatch.monitors.mlperf.callback import MLPerfCallback as MLPerfCallback
    from stepwatch.monitors.speed import SpeedMonitor as SpeedMonitor
    from stepwatch.monitors.training_state.monitor import (
        TrainingStateMonitor as TrainingStateMonitor,
    )
    from stepwatch.report.file import write_report as write_report
    from stepwatch.run_folder.readers import read_incidents as read_incidents
    from stepwatch.run_folder.readers import read_metrics as read_metrics
    from stepwatch.sinks.console import Console as Console
    from stepwatch.sinks.csv_file import CSV as CSV
    from stepwatch.sinks.mlflow import MLflow as MLflow
    from stepwatch.sinks.prometheus import Prometheus as Prometheus
    from stepwatch.sinks.tensorboard import TensorBoard as TensorBoard
    from stepwatch.sinks.trainer_loggers import TrainerLoggers as TrainerLoggers
    from stepwatch.sinks.wandb import WandB as WandB
    from stepwatch.sinks.webhook import Webhook as Webhook
    from stepwatch.utils.errors import CheckpointError as CheckpointError
    from stepwatch.utils.errors import ConfigError as ConfigError
    from stepwatch.utils.errors import GuardError as GuardError
    from stepwatch.utils.errors import RunFolderError as RunFolderError
    from stepwatch.utils.errors import StepwatchError as StepwatchError
    from stepwatch.utils.errors import UnsupportedError as UnsupportedError
    from stepwatch.verdict.status import read_status as read_status

# Names are imported on first use, so that the command line and the readers do without torch.
_EXPORTS = {
    "checkpoint.inspection": ("latest_checkpoint",),
    "checkpoint.preemption": ("Preemption",),
    "checkpoint.saver": ("CheckpointSaver",),
    "compression.callback": ("Compression",),
    "compression.distillation.modifier": ("OutputDistillationModifier",),
    "compression.half_precision": ("DisableHalfPrecision",),
    "compression.low_rank": ("LowRankMonitor",),
    "compression.modifier": ("Modifier",),
    "compression.monitor": ("CompressionMonitor",),
    "compression.pruning.constant": ("ConstantPruningModifier",),
    "compression.pruning.magnitude": ("MagnitudePruningModifier",),
    "compression.quantization.modifier": ("QuantizationModifier",),
    "config.registry": ("defaults",),
    "api.callback": ("Callback", "read_only"),
    "utils.errors": (
        "CheckpointError",
        "ConfigError",
        "GuardError",
        "RunFolderError",
        "StepwatchError",
        "UnsupportedError",
    ),
    "run_folder.readers": ("read_incidents", "read_metrics"),
    "verdict.status": ("read_status",),
    "report.file": ("write_report",),
    "api.health": ("Outcome",),
    "api.records": ("Checkpoint", "Incident", "Row"),
    "api.run": ("Run",),
    "api.schedules": (
        "Always",
        "Elapsed",
        "Every",
        "Fixed",
        "GlobalRank",
        "LocalRank",
        "Moment",
        "Never",
        "Schedule",
        "When",
    ),
    "api.sink": ("RunInfo", "Sink"),
    "gpu.empty_cache": ("EmptyCache",),
    "gpu.garbage": ("GarbageCollector",),
    "gpu.gpu_monitor": ("GpuMonitor",),
    "gpu.memory.observer": ("MemoryObserver",),
    "gpu.nsys.capture": ("Nsys",),
    "gpu.nvtx_ranges": ("Nvtx",),
    "gpu.profiler": ("Profiler",),
    "gpu.xid.callback": ("Xid",),
    "guards.hang.watchdog": ("HangWatchdog",),
    "guards.nonfinite": ("NonFiniteGuard",),
    "guards.rerun": ("RerunGuard",),
    "guards.rollback": ("Rollback",),
    "guards.spike": ("SpikeGuard",),
    "guards.stoppers": ("EarlyStopper", "ThresholdStopper"),
    "guards.straggler": ("StragglerDetector",),
    "health.callback": ("HealthCheck",),
    "hosts.attach": ("attach",),
    "hosts.composer.adapter": ("ComposerCallback",),
    "hosts.lightning.standalone": ("PyTorchLightningCallback",),
    "hosts.lightning.unified": ("LightningCallback",),
    "hosts.loop.watch": ("Watch",),
    "hosts.mindspore.adapter": ("MindSporeCallback",),
    "hosts.observed.observe": ("Observer", "observe"),
    "hosts.common.attachment": ("Handle",),
    "monitors.activation": ("ActivationMonitor",),
    "monitors.training_state.monitor": ("TrainingStateMonitor",),
    "monitors.grad": ("GradMonitor",),
    "monitors.lr": ("LRMonitor",),
    "monitors.memory": ("MemoryMonitor",),
    "monitors.speed": ("SpeedMonitor",),
    "monitors.mlperf.callback": ("MLPerfCallback",),
    "sinks.console": ("Console",),
    "sinks.csv_file": ("CSV",),
    "sinks.mlflow": ("MLflow",),
    "sinks.prometheus": ("Prometheus",),
    "sinks.wandb": ("WandB",),
    "sinks.webhook": ("Webhook",),
    "sinks.tensorboard": ("TensorBoard",),
    "sinks.trainer_loggers": ("TrainerLoggers",),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
# These subclass a trainer's own callback, so `import *` leaves them out.
_PACKAGE_OF = {
    "ComposerCallback": "composer",
    "LightningCallback": "lightning",
    "MindSporeCallback": "mindspore",
    "PyTorchLightningCallback": "pytorch_lightning",
}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF.keys() - _PACKAGE_OF.keys())

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if package := _PACKAGE_OF.get(name):
            import_module(f"{__name__}.utils.imports").require_extra(
                package, package.replace("_", "-")
            )
        state = random.getstate()  # The script may have seeded it, and importing rich draws.
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        random.setstate(state)
        return value

    def __dir__() -> list[str]:
        return __all__
