"""`SpikeGuard`: detects single bad steps and lasting divergence."""

from typing import Annotated, Any, Literal

import pydantic

from stepwatch.api.callback import Callback, read_only
from stepwatch.api.host import Capability
from stepwatch.api.run import Run
from stepwatch.api.update import Vitals
from stepwatch.guards.episodes import Episodes, Finding, on_ranks
from stepwatch.guards.rules.detector import LOSS_RISE, NORM_RATIO, Detector, Spike
from stepwatch.guards.rules.loss import Divergence
from stepwatch.utils.configurable import Positive
from stepwatch.utils.messages import some


class SpikeGuard(Callback):
    """Skips a step whose gradient norm or loss spikes, and detects a diverging loss.

    A divergence is always reported, and triggers a rollback if the run has a `Rollback`. The
    `SpikeGuard` that is on by default has the action `warn`.
    """

    needs = ("statistics", "updates")
    critical = True

    action: Literal["skip", "warn"] = "skip"
    """What to do with a spike. `skip` drops the update, and `warn` reports the step but applies
    the update. This does not affect what happens on a divergence."""
    norm_ratio: Annotated[Positive, pydantic.Field(gt=1)] = NORM_RATIO
    """A gradient norm is a spike only if it exceeds this multiple of the recent median. It must be
    above 1. In a noisy run, the guard sets a higher limit."""
    loss_rise: Positive = LOSS_RISE
    """A lasting rise of the loss is a divergence only if it exceeds this fraction of the loss: 0.08
    means 8%. In a noisy run, the guard sets a higher limit."""

    def __post_init__(self) -> None:
        self._detector = Detector(self.norm_ratio, self.loss_rise)
        self._divergence: Divergence | None = None
        self._episodes = Episodes("spike", self.action)

    def on_start(self, run: Run) -> None:
        if not run.clock.step:
            self._detector = Detector(self.norm_ratio, self.loss_rise)
        self._divergence, self._episodes = None, Episodes("spike", self.action)

    def on_stage_start(self, run: Run) -> None:
        self._update_health(run)

    @read_only
    def on_before_update(self, run: Run) -> None:
        vitals = run.update.vitals
        assert vitals is not None
        found = self._detector.observe(run.step, vitals.loss, vitals.grad_norm, _learning_rate(run))
        spike, self._divergence = found
        if spike:
            self._episodes.add(run, lambda: self._examine(run, vitals, spike))
            if self.action == "skip":
                run.request_skip(str(spike), unanimous=True)
        else:
            self._episodes.end(run)
        self._update_health(run)

    def on_step_end(self, run: Run) -> None:
        divergence, self._divergence = self._divergence, None
        if divergence is None:
            return
        self._episodes.end(run)
        reason = str(divergence)
        if run.health.can_roll_back:
            action, advice = "rollback", "The run rolls back."
            run.request_rollback(reason, unanimous=True)
        else:
            action = "warn"
            advice = (
                "Unless the data has changed, resume from an earlier checkpoint with a lower "
                "learning rate, or add Rollback() to recover automatically."
            )
        if run.rank == 0:
            evidence = {"rule": "divergence", **divergence._asdict()}
            message = f"Divergence: {reason}. {advice}"
            run.report("spike", message, action=action, evidence=evidence)

    def on_close(self, run: Run) -> None:
        self._episodes.close(run)

    def state_dict(self) -> dict[str, Any]:
        return self._detector.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._detector.load_state_dict(state)

    def get_needs(self) -> tuple[Capability, ...]:
        return (*(("statistics",) if self.action == "warn" else self.needs), "vitals")

    def on_after_rollback(self, run: Run) -> None:
        self._detector.rolled_back(run.health.restored_loss_level)

    def on_model_change(self, run: Run) -> None:
        if not self._detector.has_diverged:
            self._detector.reset()

    def _update_health(self, run: Run) -> None:
        detector, health = self._detector, run.health
        health.loss_level = detector.loss.level
        health.needless_rollbacks = detector.loss.needless_rollbacks
        # A raised loss that is not yet a divergence only matters for delaying snapshots.
        counts = detector.has_diverged or health.can_roll_back
        health.doubt(self, detector.raised_since if counts else None)

    def _examine(self, run: Run, vitals: Vitals, spike: Spike) -> Finding:
        evidence = {"rule": "spike", **spike._asdict()}
        evidence |= {"loss": vitals.loss, "grad_norm": vitals.grad_norm}
        problem = str(spike)
        if norm := run.statistic("grad_norm"):
            values = run.host.arrays.fetch([run.host.arrays.hold(norm.values)])()
            largest = sorted(zip(values, norm.names, strict=True), reverse=True)[:3]
            evidence["largest_gradients"] = {name: value for value, name in largest}
            problem += f"; the largest gradients were in {some([name for _, name in largest])}"
        losses = {rank: loss for rank, loss in enumerate(vitals.losses) if loss is not None}
        rank = max(losses, key=losses.__getitem__, default=0)
        if len(losses) > 1:
            problem += f", and the loss was highest{on_ranks([rank], run.world_size)}"
        advice = "If spikes recur, look at the data of those steps, or lower the learning rate."
        if self.action == "warn":
            advice += ' SpikeGuard(action="skip") skips such steps.'
        return Finding(problem, advice, evidence, rank)


def _learning_rate(run: Run) -> float | None:
    """Return the first group's learning rate, unless it is a tensor: reading that would sync."""
    rates = run.host.learning_rates.current() if run.host.learning_rates else ()
    return float(rates[0]) if rates and isinstance(rates[0], int | float) else None
