"""Gradient norms."""

import math

from stepwatch.api.callback import Callback, read_only
from stepwatch.api.host import Statistic
from stepwatch.api.run import Run
from stepwatch.api.schedules import When


class GradMonitor(Callback):
    """Logs the global gradient norm before clipping, and whether the step was clipped.

    The keys are `grad/norm`, `grad/clipped`, `grad/norm_after_clip` and, with a loss scaler,
    `grad/overflow`.
    """

    needs = ("statistics",)

    log_layer_grad_norms: bool = False
    """If true, also log each parameter's gradient norm, as `grad_norm/<parameter>`."""

    every: When = 1
    """The steps to measure: a number of steps, a time string or a schedule."""

    _norm: Statistic | None = None

    @read_only
    def on_before_update(self, run: Run) -> None:
        self._norm = None
        if run.due(self.every):
            self._norm = run.statistic("grad_norm")
            if self._norm is None:
                run.warn("grad/norm is not logged for steps in which no parameter has a gradient")

    def on_step_end(self, run: Run) -> None:
        norm, self._norm = self._norm, None
        if norm is None:
            return
        # Reuse the float that the guards have read: it is far cheaper to work with than a tensor.
        vitals = run.update.vitals
        known = vitals.grad_norms[run.rank] if vitals else None
        total = norm.total if known is None else known
        metrics = {"grad/norm": total}
        statistics = run.host.statistics
        assert statistics is not None
        limit = statistics.clip_norm
        if limit is None:
            run.warn("grad/clipped is not logged: stepwatch knows of no clipping norm in this run")
        elif limit == math.inf or run.update.skipped:
            metrics["grad/clipped"] = 0.0
        else:
            before = total if statistics.edited_norm is None else statistics.edited_norm
            metrics["grad/clipped"] = before > limit
            metrics["grad/norm_after_clip"] = (
                min(before, limit) if isinstance(before, float) else before.clamp(max=limit)
            )
        if run.host.precision and run.host.precision.scales_loss:
            metrics["grad/overflow"] = (total < math.inf) == 0
        run.log(metrics, reduce="none")
        if self.log_layer_grad_norms:
            run.log_each("grad_norm", norm)
