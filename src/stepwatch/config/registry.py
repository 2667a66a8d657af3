"""The names by which a configuration refers to callbacks and sinks."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from stepwatch.api.callback import Callback
from stepwatch.api.sink import Sink
from stepwatch.checkpoint.preemption import Preemption
from stepwatch.checkpoint.saver import CheckpointSaver
from stepwatch.compression.callback import Compression
from stepwatch.compression.half_precision import DisableHalfPrecision
from stepwatch.compression.low_rank import LowRankMonitor
from stepwatch.compression.monitor import CompressionMonitor
from stepwatch.gpu.empty_cache import EmptyCache
from stepwatch.gpu.garbage import GarbageCollector
from stepwatch.gpu.gpu_monitor import GpuMonitor
from stepwatch.gpu.memory.observer import MemoryObserver
from stepwatch.gpu.nsys.capture import Nsys
from stepwatch.gpu.nvtx_ranges import Nvtx
from stepwatch.gpu.profiler import Profiler
from stepwatch.gpu.xid.callback import Xid
from stepwatch.guards.hang.watchdog import HangWatchdog
from stepwatch.guards.nonfinite import NonFiniteGuard
from stepwatch.guards.rerun import RerunGuard
from stepwatch.guards.rollback import Rollback
from stepwatch.guards.spike import SpikeGuard
from stepwatch.guards.stoppers import EarlyStopper, ThresholdStopper
from stepwatch.guards.straggler import StragglerDetector
from stepwatch.health.callback import HealthCheck
from stepwatch.monitors.activation import ActivationMonitor
from stepwatch.monitors.grad import GradMonitor
from stepwatch.monitors.lr import LRMonitor
from stepwatch.monitors.memory import MemoryMonitor
from stepwatch.monitors.mlperf.callback import MLPerfCallback
from stepwatch.monitors.speed import SpeedMonitor
from stepwatch.monitors.training_state.monitor import TrainingStateMonitor
from stepwatch.sinks.console import Console
from stepwatch.sinks.csv_file import CSV
from stepwatch.sinks.mlflow import MLflow
from stepwatch.sinks.prometheus import Prometheus
from stepwatch.sinks.tensorboard import TensorBoard
from stepwatch.sinks.trainer_loggers import TrainerLoggers
from stepwatch.sinks.wandb import WandB
from stepwatch.sinks.webhook import Webhook
from stepwatch.utils.configurable import Configurable
from stepwatch.utils.errors import ConfigError, describe, unknown
from stepwatch.utils.imports import import_object, import_path, is_import_path

# Other ways to put a class name into snake_case.
_ALIASES = {
    "tensor_board": "tensorboard",
    "nonfinite_guard": "non_finite_guard",
    "mlperf": "mlperf_callback",
    "ml_perf_callback": "mlperf_callback",
    "wand_b": "wandb",
    "ml_flow": "mlflow",
}


@dataclass(frozen=True)
class Registry:
    """Finds a class by its built-in name, its entry point or its import path."""

    section: str
    base: type[Configurable]
    built_in: Mapping[str, type[Configurable]]

    @property
    def noun(self) -> str:
        return self.base.__name__.lower()

    def names(self) -> list[str]:
        return [*self.built_in, *sorted(self._plugins().keys() - self.built_in.keys())]

    def find(self, name: Any) -> type[Configurable]:
        found: Any = self.built_in.get(_ALIASES.get(name, name))
        if found is None and (plugin := self._plugins().get(name)):
            try:
                found = plugin.load()
            except Exception as error:
                raise ConfigError(f"cannot load {plugin.value}: {describe(error)}") from None
        if found is None and is_import_path(name):
            found = import_object(name)
        if found is None:
            raise ConfigError(self._not_found(name))
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise ConfigError(f"{name} is not a subclass of stepwatch.{self.base.__name__}")
        return found

    def name_of(self, cls: type) -> str:
        return next((name for name, each in self.built_in.items() if each is cls), import_path(cls))

    def _plugins(self) -> dict[str, Any]:
        return {point.name: point for point in entry_points(group=f"stepwatch.{self.section}")}

    def _not_found(self, name: Any) -> str:
        other = SINKS if self is CALLBACKS else CALLBACKS
        if name in other.built_in:
            return f"{name!r} is a {other.noun}; it belongs under '{other.section}:'"
        return unknown(self.noun, name, self.names())


CALLBACKS = Registry(
    "callbacks",
    Callback,
    {
        "grad_monitor": GradMonitor,
        "lr_monitor": LRMonitor,
        "speed_monitor": SpeedMonitor,
        "memory_monitor": MemoryMonitor,
        "activation_monitor": ActivationMonitor,
        "training_state_monitor": TrainingStateMonitor,
        "mlperf_callback": MLPerfCallback,
        "non_finite_guard": NonFiniteGuard,
        "spike_guard": SpikeGuard,
        "health_check": HealthCheck,
        "rollback": Rollback,
        "rerun_guard": RerunGuard,
        "hang_watchdog": HangWatchdog,
        "straggler_detector": StragglerDetector,
        "early_stopper": EarlyStopper,
        "threshold_stopper": ThresholdStopper,
        "checkpoint_saver": CheckpointSaver,
        "preemption": Preemption,
        "compression": Compression,
        "disable_half_precision": DisableHalfPrecision,
        "compression_monitor": CompressionMonitor,
        "low_rank_monitor": LowRankMonitor,
        "empty_cache": EmptyCache,
        "garbage_collector": GarbageCollector,
        "gpu_monitor": GpuMonitor,
        "memory_observer": MemoryObserver,
        "nsys": Nsys,
        "nvtx": Nvtx,
        "profiler": Profiler,
        "xid": Xid,
    },
)
SINKS = Registry(
    "sinks",
    Sink,
    {
        "console": Console,
        "tensorboard": TensorBoard,
        "trainer_loggers": TrainerLoggers,
        "csv": CSV,
        "wandb": WandB,
        "mlflow": MLflow,
        "prometheus": Prometheus,
        "webhook": Webhook,
    },
)


def defaults() -> list[Callback]:
    """Return new instances of the callbacks that every run has unless `defaults` is false.

    They are `GradMonitor`, `LRMonitor`, `SpeedMonitor`, `MemoryMonitor`, `NonFiniteGuard`,
    `SpikeGuard(action="warn")` and `HealthCheck`. A callback that you pass replaces the default of
    its class.
    """
    return [
        GradMonitor(),
        LRMonitor(),
        SpeedMonitor(),
        MemoryMonitor(),
        NonFiniteGuard(),
        SpikeGuard(action="warn"),
        HealthCheck(),
    ]
