"""The dataclasses from which Composer built its callbacks."""

import abc
import os
from typing import Any, ClassVar

from stepwatch.api.callback import Callback
from stepwatch.compat.composer import _monitors, _saver
from stepwatch.utils.configurable import Configurable, fields_of


class CallbackHparams(Configurable, abc.ABC):
    @abc.abstractmethod
    def initialize_object(self) -> Callback:
        """The callback, for `attach`."""


class _Hparams(CallbackHparams):
    _builds: ClassVar[type[Callback]]

    def initialize_object(self) -> Callback:
        return self._builds(**{name: getattr(self, name) for name in fields_of(type(self))})


class GradMonitorHparams(_Hparams):
    _builds = _monitors.GradMonitor

    log_layer_grad_norms: bool = False


class LRMonitorHparams(_Hparams):
    _builds = _monitors.LRMonitor


class MemoryMonitorHparams(_Hparams):
    _builds = _monitors.MemoryMonitor


class SpeedMonitorHparams(_Hparams):
    _builds = _monitors.SpeedMonitor

    window_size: int = 100


class MLPerfCallbackHparams(_Hparams):
    _builds = _monitors.MLPerfCallback

    root_folder: str | os.PathLike[str]
    index: int
    benchmark: str = "resnet"
    target: float = 0.759
    division: str = "open"
    metric_name: str = "Accuracy"
    metric_label: str = "eval"
    submitter: str = "unnamed"
    system_name: str | None = None
    status: str = "onprem"
    cache_clear_cmd: str | None = None
    host_processors_per_node: int | None = None


class CheckpointSaverHparams(_Hparams):
    _builds = _saver.CheckpointSaver

    save_folder: str | os.PathLike[str] = "{run_name}/checkpoints"
    filename: str = "ep{epoch}-ba{batch}-rank{rank}"
    artifact_name: str | None = "{run_name}/checkpoints/ep{epoch}-ba{batch}-rank{rank}"
    latest_filename: str | None = "latest-rank{rank}"
    overwrite: bool = False
    weights_only: bool = False
    save_interval: Any = "1ep"
    num_checkpoints_to_keep: int = -1
