"""stepwatch's stoppers, with the metric named as in Composer."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from stepwatch.api.interval import Interval, parse_interval
from stepwatch.api.metrics import trainers_key
from stepwatch.api.run import Run
from stepwatch.guards import stoppers
from stepwatch.utils.errors import ConfigError, unknown

Comparison = str | Callable[[float, float], Any] | None

_MODES: dict[str, Literal["min", "max"]] = {
    "greater": "max",
    "gt": "max",
    "less": "min",
    "lt": "min",
}
_COUNTS = {"ep": "epoch", "ba": "step"}


def _mode(metric: str, comp: Comparison) -> Literal["min", "max"]:
    if comp is None:
        is_low = any(word in metric.lower() for word in ("loss", "error", "perplexity"))
        return "min" if is_low else "max"
    if callable(comp):
        import torch

        return "max" if comp(torch.tensor(1.0), torch.tensor(0.0)) else "min"  # type: ignore[arg-type]
    if comp.lower() not in _MODES:
        raise ConfigError(unknown("comparison", comp, _MODES))
    return _MODES[comp.lower()]


class _ComposerStopper(stoppers.Stopper):
    """Checks a training metric only at the end of each epoch, unless `checks_each_step` is set."""

    def __init__(self, *args: Any, checks_each_step: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._checks_each_step = checks_each_step
        self._arguments: dict[str, Any] = {}

    def config_arguments(self) -> dict[str, Any]:
        return self._arguments

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._times: dict[int, Any] = {}

    def on_step_end(self, run: Run) -> None:
        if self._checks_each_step or not run.clock.batch_in_epoch:
            self._times[run.step] = run.clock.latest

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        self._now = self._times.pop(step, None)
        if self.monitor.startswith("eval/"):
            self._now = run.clock
        if self._now is not None or self.monitor not in metrics:
            super().on_metrics(run, step, metrics)


class EarlyStopper(_ComposerStopper, stoppers.EarlyStopper):
    """Stops the run when more than `patience` has passed since a metric's best value.

    Args:
        monitor: The metric's name in Composer, such as `Accuracy`.
        dataloader_label: The data that the metric is computed on: `train`, `eval` or an evaluator's
            label.
        comp: Which direction is better: `greater`, `gt`, `less`, `lt`, or a function such as
            `torch.greater`. With `None`, lower is better if `monitor` contains "loss", "error" or
            "perplexity", and higher is better otherwise.
        min_delta: An improvement must be larger than this to count.
        patience: A number of epochs, or a time string in epochs or batches, such as `2ep` or
            `500ba`. With epochs, a training metric is checked only at the end of each epoch.
    """

    def __init__(
        self,
        monitor: str,
        dataloader_label: str,
        comp: Comparison = None,
        min_delta: float = 0.0,
        patience: int | str = 1,
    ) -> None:
        key, mode = trainers_key(monitor, dataloader_label), _mode(monitor, comp)
        text = f"{patience}ep" if isinstance(patience, int) else str(patience)
        allowed, unit = Interval(0, "ep") if patience == 0 else parse_interval(text)
        if unit not in _COUNTS:
            raise ConfigError(f"patience counts epochs or batches, such as '2ep'; got {patience!r}")
        super().__init__(key, mode=mode, min_delta=min_delta, checks_each_step=unit == "ba")
        self._allowed, self._unit = allowed, unit
        self._arguments = {
            "monitor": monitor,
            "dataloader_label": dataloader_label,
            "comp": "greater" if mode == "max" else "less",
            "min_delta": min_delta,
            "patience": patience,
        }

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "since": self._since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._since = state.get("since", 0)

    def _forget(self) -> None:
        super()._forget()
        self._since = self._passed = 0

    def _hear(self, value: float) -> None:
        super()._hear(value)
        now = getattr(self._now, _COUNTS[self._unit])
        self._since = self._since if self._waited else now
        self._passed = now - self._since

    def _has_waited_enough(self) -> bool:
        return bool(self._waited) and self._passed > self._allowed


class ThresholdStopper(_ComposerStopper, stoppers.ThresholdStopper):
    """Stops the run when a metric reaches a threshold.

    Args:
        monitor: The metric's name in Composer, such as `Accuracy`.
        dataloader_label: The data that the metric is computed on: `train`, `eval` or an evaluator's
            label.
        threshold: The value to reach.
        comp: Which direction is better, as in `compat.composer.EarlyStopper`.
        stop_on_batch: If true, check a training metric after every step. If false, check it at the
            end of each epoch.
    """

    def __init__(
        self,
        monitor: str,
        dataloader_label: str,
        threshold: float,
        comp: Comparison = None,
        stop_on_batch: bool = False,
    ) -> None:
        key, mode = trainers_key(monitor, dataloader_label), _mode(monitor, comp)
        super().__init__(key, threshold, mode, checks_each_step=stop_on_batch)
        self._arguments = {
            "monitor": monitor,
            "dataloader_label": dataloader_label,
            "threshold": threshold,
            "comp": "greater" if mode == "max" else "less",
            "stop_on_batch": stop_on_batch,
        }
