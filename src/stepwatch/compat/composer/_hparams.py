"""The dataclasses from which Composer built its callbacks."""

import abc
import os
from typing import Any, ClassVar

from stepwatch.api.callback import Callback
from stepwatch.compat.composer import _monitors, _saver
from stepwatch.utils.configurable import Configurable, fields_of


class CallbackHparams(Configurable, abc.ABC):
    """The base class of Composer's `*Hparams`: the settings from which one callback is built."""

    @abc.abstractmethod
    def initialize_object(self) -> Callback:
        """Build and return the callback, to pass to `attach`."""


class _Hparams(CallbackHparams):
    _builds: ClassVar[type[Callback]]

    def initialize_object(self) -> Callback:
        return self._builds(**{name: getattr(self, name) for name in fields_of(type(self))})


class GradMonitorHparams(_Hparams):
    """Builds a `compat.composer.GradMonitor`."""

    _builds = _monitors.GradMonitor

    log_layer_grad_norms: bool = False
    """If true, also log each parameter's gradient norm, as `layer_grad_l2_norm/<parameter>`."""


class LRMonitorHparams(_Hparams):
    """Builds a `compat.composer.LRMonitor`."""

    _builds = _monitors.LRMonitor


class MemoryMonitorHparams(_Hparams):
    """Builds a `compat.composer.MemoryMonitor`."""

    _builds = _monitors.MemoryMonitor


class SpeedMonitorHparams(_Hparams):
    """Builds a `compat.composer.SpeedMonitor`."""

    _builds = _monitors.SpeedMonitor

    window_size: int = 100
    """The number of recent steps over which throughput is averaged."""


class MLPerfCallbackHparams(_Hparams):
    """Builds a `compat.composer.MLPerfCallback`."""

    _builds = _monitors.MLPerfCallback

    root_folder: str | os.PathLike[str]
    """The submission's folder, in which `results/` and `systems/` are written."""
    index: int
    """The number of this run within the submission, from 0."""
    benchmark: str = "resnet"
    """The benchmark's name in the MLPerf rules."""
    target: float = 0.759
    """The value that the metric must reach for the run to succeed."""
    division: str = "open"
    """`open` or `closed`."""
    metric_name: str = "Accuracy"
    """The name of the evaluation metric that is compared with `target`. Case is ignored."""
    metric_label: str = "eval"
    """The label of the evaluation set that the metric comes from."""
    submitter: str = "unnamed"
    """The name of the submitting organisation."""
    system_name: str | None = None
    """The system's name. If unset, it is built from the number of ranks and the device's name."""
    status: str = "onprem"
    """The system's availability: `onprem`, `cloud`, `preview` or `research`."""
    cache_clear_cmd: str | None = None
    """A command that clears the caches. It runs once on each node, without a shell. If unset, none
    is run."""
    host_processors_per_node: int | None = None
    """The number of CPUs per node, for the system description. If unset, they are counted."""


class CheckpointSaverHparams(_Hparams):
    """Builds a `compat.composer.CheckpointSaver`."""

    _builds = _saver.CheckpointSaver

    save_folder: str | os.PathLike[str] = "{run_name}/checkpoints"
    """The path or fsspec URL of the folder that holds the checkpoints."""
    filename: str = "ep{epoch}-ba{batch}-rank{rank}"
    """The name of each checkpoint's folder, as a template."""
    artifact_name: str | None = "{run_name}/checkpoints/ep{epoch}-ba{batch}-rank{rank}"
    """Each checkpoint's name in the sinks that take files, as a template. With `None`, those sinks
    get no checkpoints."""
    latest_filename: str | None = "latest-rank{rank}"
    """The name of the link to the newest checkpoint. With `None`, there is no link."""
    overwrite: bool = False
    """If true, the run may start in a folder that has checkpoints from later steps."""
    weights_only: bool = False
    """If true, save only the model. A run never resumes from such a checkpoint."""
    save_interval: Any = "1ep"
    """When to save: a number of epochs, a time string, a schedule, or a function of `(state,
    event)` that returns whether to save."""
    num_checkpoints_to_keep: int = -1
    """How many of the newest checkpoints to keep. -1 keeps all, and 0 deletes each one once a sink
    has stored it."""
