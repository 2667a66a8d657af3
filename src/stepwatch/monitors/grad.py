"""Gradient norms."""

import math

from stepwatch.api.callback import Callback, ResultsNeeded, read_only
from stepwatch.api.optimization import Statistic
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.api.update import Turn


class GradMonitor(Callback):
    """Logs the global gradient norm before clipping, and whether the step was clipped.

    The keys are `grad/norm`, `grad/clipped`, `grad/norm_after_clip` and, with a loss scaler,
    `grad/overflow`. Optimizers that step in turn each get `optimizer<i>/grad_norm` and so on.
    """

    needs = ("statistics",)

    log_layer_grad_norms: bool = False
    """If true, also log each parameter's gradient norm, as `grad_norm/<parameter>`."""

    every: When = 1
    """The steps to measure: a number of steps, a time string or a schedule."""

    def __post_init__(self) -> None:
        self._norms: dict[int | None, Statistic] = {}
        """By the optimizer whose turn it was."""

    @read_only
    def on_before_update(self, run: Run) -> None:
        if not run.update.turns:
            self._norms = {}
        if run.due(self.every):
            if norm := run.statistic("grad_norm"):
                self._norms[run.update.optimizer] = norm
            else:
                run.warn("grad/norm is not logged for steps in which no parameter has a gradient")

    def on_step_end(self, run: Run) -> None:
        norms, self._norms = self._norms, {}
        update, statistics = run.update, run.host.statistics
        assert statistics is not None
        clipping = statistics.clip_norm, statistics.edited_norm
        turns = update.turns or [Turn(None, None, update.vitals, update.skipped, *clipping)]
        for turn in reversed(turns):  # If an optimizer has stepped twice, its later norm is kept.
            if norm := norms.pop(turn.optimizer, None):
                self._log(run, turn, norm)

    def results_needed(self, run: Run) -> ResultsNeeded:
        return "later"

    def _log(self, run: Run, turn: Turn, norm: Statistic) -> None:
        # Reuse the float that the guards have read: it is far cheaper to work with than a tensor.
        known = turn.vitals.grad_norms[run.rank] if turn.vitals else None
        total = norm.total if known is None else known
        metrics, limit = {"grad/norm": total}, turn.clip_norm
        if limit is None:
            run.warn("grad/clipped is not logged: stepwatch knows of no clipping norm in this run")
        elif limit == math.inf or turn.skipped:
            metrics["grad/clipped"] = 0.0
        else:
            before = total if turn.edited_norm is None else turn.edited_norm
            metrics["grad/clipped"] = before > limit
            metrics["grad/norm_after_clip"] = (
                min(before, limit) if isinstance(before, float) else before.clamp(max=limit)
            )
        if run.host.precision and run.host.precision.scales_loss:
            metrics["grad/overflow"] = (total < math.inf) == 0
        if not turn.optimizer:
            run.log(metrics, reduce="none")
        if turn.optimizer is not None:
            own = {
                f"optimizer{turn.optimizer}/{k.replace('/', '_')}": v for k, v in metrics.items()
            }
            run.log(own, reduce="none")
        if self.log_layer_grad_norms:
            run.log_each("grad_norm", norm)
