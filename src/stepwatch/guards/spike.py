"""`SpikeGuard`: single bad steps, and lasting divergence."""

from typing import Annotated, Any, Literal

import pydantic

from stepwatch.api.callback import Callback, read_only
from stepwatch.api.host import Capability
from stepwatch.api.run import Run
from stepwatch.api.update import Vitals
from stepwatch.guards.episodes import Episodes, Finding, on_ranks
from stepwatch.guards.rules.judge import LOSS_RISE, NORM_RATIO, Judge, Spike
from stepwatch.guards.rules.loss_level import Divergence
from stepwatch.utils.configurable import Positive
from stepwatch.utils.messages import some


class SpikeGuard(Callback):
    """Skips a step whose gradient norm or loss is far out of line, and notices a divergence."""

    needs = ("statistics", "updates", "vitals")
    critical = True

    action: Literal["skip", "warn"] = "skip"
    """For a single bad step. A divergence goes to `Rollback` if there is one, and is reported."""
    norm_ratio: Annotated[Positive, pydantic.Field(gt=1)] = NORM_RATIO
    """A spike's norm is at least this many times the recent median; more in a noisy run."""
    loss_rise: Positive = LOSS_RISE
    """A divergence is a lasting rise by at least this share of the loss; more in a noisy run."""

    def __post_init__(self) -> None:
        self._judge = Judge(self.norm_ratio, self.loss_rise)
        self._divergence: Divergence | None = None
        self._episodes = Episodes("spike", self.action)

    def on_start(self, run: Run) -> None:
        if not run.clock.step:
            self._judge = Judge(self.norm_ratio, self.loss_rise)
        self._divergence, self._episodes = None, Episodes("spike", self.action)

    def on_stage_start(self, run: Run) -> None:
        self._share_doubt(run)

    @read_only
    def on_before_update(self, run: Run) -> None:
        vitals = run.update.vitals
        assert vitals is not None
        verdict = self._judge.observe(run.step, vitals.loss, vitals.grad_norm, _rate(run))
        spike, self._divergence = verdict
        if spike:
            self._episodes.add(run, lambda: self._examine(run, vitals, spike))
            if self.action == "skip":
                run.request_skip(str(spike), unanimous=True)
        else:
            self._episodes.end(run)
        self._share_doubt(run)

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
                "Unless the data has changed, go on from an earlier checkpoint with a lower "
                "learning rate. Rollback() does that by itself."
            )
        if run.rank == 0:
            evidence = {"rule": "divergence", **divergence._asdict()}
            message = f"Divergence: {reason}. {advice}"
            run.report("spike", message, action=action, evidence=evidence)

    def on_close(self, run: Run) -> None:
        self._episodes.close(run)

    def state_dict(self) -> dict[str, Any]:
        return self._judge.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._judge.load_state_dict(state)

    def get_needs(self) -> tuple[Capability, ...]:
        return ("statistics", "vitals") if self.action == "warn" else self.needs

    def on_after_rollback(self, run: Run) -> None:
        self._judge.rolled_back(run.health.restored_loss_level)

    def on_model_change(self, run: Run) -> None:
        if not self._judge.has_diverged:
            self._judge.start_afresh()

    def _share_doubt(self, run: Run) -> None:
        judge, health = self._judge, run.health
        health.loss_level = judge.loss.level
        health.needless_rollbacks = judge.loss.needless_rollbacks
        # A mere suspicion holds back snapshots, and is of no use without them.
        counts = judge.has_diverged or health.can_roll_back
        health.doubt(self, judge.raised_since if counts else None)

    def _examine(self, run: Run, vitals: Vitals, spike: Spike) -> Finding:
        evidence = {"rule": "spike", **spike._asdict()}
        evidence |= {"loss": vitals.loss, "grad_norm": vitals.grad_norm}
        verdict = str(spike)
        if norm := run.statistic("grad_norm"):
            values = run.host.arrays.fetch([run.host.arrays.hold(norm.values)])()
            largest = sorted(zip(values, norm.names, strict=True), reverse=True)[:3]
            evidence["largest_gradients"] = {name: value for value, name in largest}
            verdict += f"; the largest gradients were of {some([name for _, name in largest])}"
        losses = {rank: loss for rank, loss in enumerate(vitals.losses) if loss is not None}
        rank = max(losses, key=losses.__getitem__, default=0)
        if len(losses) > 1:
            verdict += f", and the loss was highest{on_ranks([rank], run.world_size)}"
        advice = "If it comes again, look at that step's data, or lower the learning rate."
        if self.action == "warn":
            advice += ' SpikeGuard(action="skip") leaves such steps out.'
        return Finding(verdict, advice, evidence, rank)


def _rate(run: Run) -> float | None:
    """The first group's, unless it is a tensor, which would cost a host read."""
    rates = run.host.learning_rates.current() if run.host.learning_rates else ()
    return float(rates[0]) if rates and isinstance(rates[0], int | float) else None
