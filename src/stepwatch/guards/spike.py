"""`SpikeGuard`: detects single bad steps and lasting divergence."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from stepwatch.api.callback import ResultsNeeded, read_only
from stepwatch.api.host import Capability
from stepwatch.api.metrics import never_appeared, reward_key
from stepwatch.api.run import Run, report_missing_metric
from stepwatch.api.update import Vitals
from stepwatch.diagnosis.recorder import Recorder
from stepwatch.guards.diagnosing import DiagnosingGuard
from stepwatch.guards.episodes import Finding, FoldedDivergences, on_ranks
from stepwatch.guards.rules.detector import LOSS_RISE, NORM_RATIO, Detector, Spike, guard_outcomes
from stepwatch.guards.rules.loss import Divergence
from stepwatch.guards.rules.metric import Collapse, MetricLevel
from stepwatch.utils.configurable import Positive
from stepwatch.utils.messages import some


class SpikeGuard(DiagnosingGuard):
    """Skips a step whose gradient norm or loss spikes, and detects a diverging loss.

    A divergence is always reported, and triggers a rollback if the run has a `Rollback`. The
    `SpikeGuard` that is on by default has the action `warn`. In reinforcement learning and GANs it
    ignores the loss, and can guard a metric instead.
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
    monitor: str | None = None
    """A metric to guard, such as a reward. If it collapses, that is a divergence. In reinforcement
    learning, the default is a metric with a usual name, such as `reward` or `episode_return`."""
    mode: Literal["min", "max"] = "max"
    """`max` if higher values of `monitor` are better, or `min` if lower ones are."""
    keep_batch: bool = False
    """If true, save the batch that starts each of the first ten streaks of spikes to
    `artifacts/spike/`. `torch.load` returns a list of the step's micro-batches."""
    show_text: bool = True
    """If true, and if the trainer has a tokenizer, an incident in the run folder quotes the start
    of its three most suspect samples. Sinks never get that text."""

    def __post_init__(self) -> None:
        self._metric: MetricLevel | None
        self._forget()
        self._divergence: Divergence | Collapse | None = None
        self._warnings = FoldedDivergences()

    def on_start(self, run: Run) -> None:
        if not run.clock.step:
            self._forget()
        self._divergence = None
        self._warnings = FoldedDivergences()
        self._keys: set[str] = set()
        self._checked: object = None
        self._begin(
            run, "spike", self.action, keeps_batch=self.keep_batch, shows_text=self.show_text
        )

    def on_stage_start(self, run: Run) -> None:
        super().on_stage_start(run)
        self._update_health(run)

    @read_only
    def on_before_update(self, run: Run) -> None:
        vitals, recorder = run.update.vitals, Recorder.of(run)
        assert vitals is not None
        detector = self._detector_of(run.update.optimizer or 0)
        recorder.step_is_measured(run)
        if run.health.objective == "supervised":
            found = detector.observe(run.step, vitals.loss, vitals.grad_norm, _learning_rate(run))
            spike, self._divergence = found.spike, found.divergence or self._divergence
        else:
            spike = detector.observe_norm_alone(vitals.grad_norm)
        if since := detector.raised_since or (spike and run.step):
            recorder.doubt(run, since)
        if spike:
            self._episodes_of(run).add(run, lambda: self._examine(run, vitals, spike))
            if self.action == "skip":
                run.request_skip(str(spike), unanimous=True)
        else:
            self._episodes_of(run).end(run)
        if run.clock.progress == 1:
            detector.loss.judge_rollback()
        self._update_health(run)

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        is_learning_by_reward = run.health.objective == "reinforcement"
        if not self._metric and is_learning_by_reward and (key := reward_key(metrics)):
            self._metric = MetricLevel(key, is_higher_better=True)
        metric = self._metric
        if metric and metric.key in metrics:
            self._divergence = metric.observe(step, metrics[metric.key]) or self._divergence
            self._update_health(run)
        if self.monitor and self.monitor not in self._keys:
            self._keys.update(metrics)

    def on_step_end(self, run: Run) -> None:
        self._recorder.step_ends(run)
        self._batches.clear()
        if self._divergence:
            self._report_divergence(run, can_roll_back=run.health.can_roll_back)

    def on_finish(self, run: Run) -> None:
        self._report_divergence(run, can_roll_back=False)
        key, metric = self.monitor, self._metric
        if key and metric and not metric.is_armed and run.is_training and not run.is_stopping:
            fault = never_appeared(self, key, self._keys)
            if fault and not run.may_log_later(key):
                report_missing_metric(run, key, fault)

    def on_close(self, run: Run) -> None:
        self._end(run)
        self._warnings.close(run)

    def state_dict(self) -> dict[str, Any]:
        return {
            **self._detectors[0].state_dict(),
            "metric": self._metric and self._metric.state_dict(),
            "in_turn": [[i, each.state_dict()] for i, each in self._detectors.items() if i],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, own in [(0, state), *state.get("in_turn", ())]:
            self._detector_of(optimizer).load_state_dict(own)
        if saved := state.get("metric"):
            self._metric = self._metric or MetricLevel(saved["key"], is_higher_better=True)
            self._metric.load_state_dict(saved)

    def get_needs(self) -> tuple[Capability, ...]:
        return (*(("statistics",) if self.action == "warn" else self.needs), "vitals")

    def results_needed(self, run: Run) -> ResultsNeeded:
        acts = self.action == "skip" or run.health.can_roll_back
        return "now" if acts or self._must_see_step(run) else "later"

    def on_after_rollback(self, run: Run) -> None:
        self._divergence = None
        self._recorder.rolled_back(run)
        for optimizer, detector in self._detectors.items():
            detector.rolled_back(None if optimizer else run.health.restored_loss_level)
        if self._metric:
            self._metric.rolled_back(run.step)
        self._update_health(run)

    def on_model_change(self, run: Run) -> None:
        for detector in self._detectors.values():
            if not detector.has_diverged:
                detector.reset()

    def _detector_of(self, optimizer: int) -> Detector:
        if optimizer not in self._detectors:
            self._detectors[optimizer] = Detector(self.norm_ratio, self.loss_rise)
        return self._detectors[optimizer]

    def _forget(self) -> None:
        self._detectors = {0: Detector(self.norm_ratio, self.loss_rise)}
        self._metric = None
        if self.monitor:
            self._metric = MetricLevel(self.monitor, is_higher_better=self.mode == "max")

    def _report_divergence(self, run: Run, *, can_roll_back: bool) -> None:
        divergence, self._divergence = self._divergence, None
        if divergence is None:
            return
        for episodes in self._all_episodes.values():
            episodes.end(run)
        diagnosis = Recorder.in_trouble(run).diagnose(run, divergence.since)
        evidence = {**diagnosis.evidence(), "rule": "divergence", **divergence._asdict()}
        if can_roll_back:
            run.request_rollback(str(divergence), unanimous=True)
            if run.rank == 0:
                message = (
                    f"Divergence: {divergence}. {diagnosis.sentence()} The run rolls back. "
                    f"{diagnosis.advice}"
                )
                run.report("spike", message, action="rollback", evidence=evidence)
        else:
            self._warnings.add(run, str(divergence), diagnosis, evidence)

    def _update_health(self, run: Run) -> None:
        detector, metric, health = self._detectors[0], self._metric, run.health
        health.loss_level = detector.loss.level
        if len(self._detectors) > 1:
            detector = max(self._detectors.values(), key=_concern)
        health.needless_rollbacks, health.is_judging_rollback = 0, False
        for each in self._detectors.values():
            health.needless_rollbacks += each.loss.needless_rollbacks
            health.is_judging_rollback |= each.loss.is_judging_rollback
        # A raised loss that is not yet a divergence only matters for delaying snapshots.
        since = detector.raised_since if detector.has_diverged or health.can_roll_back else None
        if metric:
            health.needless_rollbacks += metric.needless_rollbacks
            health.is_judging_rollback |= metric.is_judging_rollback
            if metric.has_diverged or health.can_roll_back:
                since = min(filter(None, (since, metric.raised_since)), default=None)
        health.doubt(self, since)
        is_open = detector.recovers_below is not None or bool(metric and metric.has_diverged)
        checked = detector.is_armed, is_open, health.objective, metric and metric.is_armed
        if run.is_training and checked != self._checked:
            self._checked = checked
            outcomes = guard_outcomes(detector, metric, health.why_loss_is_no_measure)
            for name, outcome in outcomes.items():
                run.record_check(name, outcome)

    def _examine(self, run: Run, vitals: Vitals, spike: Spike) -> Finding:
        evidence = {"rule": "spike", **spike._asdict()}
        evidence |= {"loss": vitals.loss, "grad_norm": vitals.grad_norm}
        problem = str(spike)
        if norm := run.statistic("grad_norm"):
            values = run.host.arrays.fetch([run.host.arrays.hold(norm.values)])()
            largest = sorted(zip(values, norm.names, strict=True), reverse=True)[:3]
            evidence["largest_gradients"] = {name: value for value, name in largest}
        losses = {rank: loss for rank, loss in enumerate(vitals.losses) if loss is not None}
        rank = max(losses, key=losses.__getitem__, default=0)
        if len(losses) > 1:
            problem += f", and the loss was highest{on_ranks([rank], run.world_size)}"
        diagnose = Recorder.of(run).examine(run)
        notes = ['SpikeGuard(action="skip") skips such steps.'] * (self.action == "warn")
        if files := self._keep_batches(run, "spike", Recorder.of(run).suspect_ranks(run)):
            evidence["batches"] = files
            notes.append(f"The batch is in {some(files)}.")
        return Finding(problem, diagnose, evidence, rank, " ".join(notes))


def _concern(detector: Detector) -> tuple[bool, ...]:
    is_open, is_raised = detector.recovers_below is not None, detector.raised_since is not None
    return detector.has_diverged, is_open, is_raised, not detector.is_armed


def _learning_rate(run: Run) -> float | None:
    """Return the update's first learning rate, unless it is a tensor: reading that would sync."""
    rates = run.host.learning_rates.current() if run.host.learning_rates else ()
    rates = rates[run.update.groups.start :] if run.update.groups else rates
    return float(rates[0]) if rates and isinstance(rates[0], int | float) else None
