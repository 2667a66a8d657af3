"""`HealthCheck`: runs the checks, and reports each finding once."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from stepwatch.api.callback import Callback, ResultsNeeded, read_only
from stepwatch.api.health import Outcome
from stepwatch.api.metrics import eval_loss_key
from stepwatch.api.run import Run
from stepwatch.api.update import is_nonfinite
from stepwatch.diagnosis.recorder import Recorder
from stepwatch.health import curves
from stepwatch.health.check import FIRST_STEPS, Check, is_sampled, steps_until_look, unchecked
from stepwatch.health.data import RepeatedData, SameData
from stepwatch.health.gradients import NoGradient, StaleGradients, learning_rates
from stepwatch.health.logits import LogitGrowth
from stepwatch.health.memory import MemoryGrowth
from stepwatch.health.modes import EvalMode, TrainMode
from stepwatch.health.updates import NotOptimized, NotUpdating
from stepwatch.health.weights import NonFiniteWeights, ReplicaDrift
from stepwatch.run_folder.readers import read_incidents
from stepwatch.utils.errors import ConfigError, describe, unknown

_CHECKS: tuple[type[Check], ...] = (
    *(NoGradient, NotOptimized, NotUpdating, StaleGradients, EvalMode, TrainMode),
    *(SameData, RepeatedData, ReplicaDrift, MemoryGrowth, NonFiniteWeights, LogitGrowth),
)
NAMES = (*(each.name for each in _CHECKS), *curves.NAMES)
_EVENTS = [name for name, each in vars(Check).items() if callable(each) and name[0] != "_"]
_STOP_LEARNING = ("no_gradient", "not_optimized", "not_updating", "nonfinite_weights")
_ROLLBACK_MENDS = ("blow_up", "norm_growth", "nonfinite_weights", "logit_growth")
_ALIKE_ON_ALL_RANKS = (SameData.name, ReplicaDrift.name)
_FIRST_GATHER = 8
_WORST_LAST = ("passed", "unchecked", "open")


class HealthCheck(Callback):
    """Finds silent bugs and ruined runs, such as layers that never train. It only reports.

    Each finding gets one incident of the kind `finding`. Until its condition ends, the run's
    verdict is not `healthy`.
    """

    needs = ("vitals",)
    restore_on_rollback = False

    ignore: Sequence[str] = ()
    """The names of the checks to switch off, such as `["train_mode"]`."""

    def __post_init__(self) -> None:
        for name in self.ignore:
            if name not in NAMES:
                raise ConfigError(unknown("check", name, NAMES))
        self._curves = curves.Curves()
        self._forget_launch()

    def _forget_launch(self) -> None:
        self._first_step, self._is_sampled = 0, False
        self._checks: list[Check] = []
        self._listeners: dict[str, list[Check]] = {}
        self._turns: Counter[int] = Counter()
        self._on_other_ranks: dict[str, tuple[int, Outcome]] = {}
        self._reported: set[str] = set()
        self._evaluation_key: str | None = None

    def on_start(self, run: Run) -> None:
        if not run.clock.step:
            self._curves = curves.Curves()
        self._forget_launch()
        self._first_step = run.clock.step
        if not run.is_training:
            return
        if run.rank == 0 and run.clock.step:
            self._reported = _reported_before(run)
        for cls in (each for each in _CHECKS if each.name not in self.ignore):
            check = cls(run, run.host.probe) if run.host.probe else None
            reason = check.why_impossible() if check else f"{run.host.name} does not show its model"
            if check and not reason:
                self._checks.append(check)
            else:
                run.record_check(cls.name, unchecked(reason or ""))
        for name in self.ignore:
            run.record_check(name, Outcome("ignored"))
        self._list_listeners()

    def _list_listeners(self) -> None:
        self._listeners = {
            event: [c for c in self._checks if getattr(type(c), event) is not getattr(Check, event)]
            for event in _EVENTS
        }

    def on_stage_start(self, run: Run) -> None:
        self._call("training_starts" if run.stage == "train" else "evaluation_starts")

    def on_step_start(self, run: Run) -> None:
        self._is_sampled = is_sampled(run.step - self._first_step)
        if self._is_sampled:
            self._call("step_starts", run.step - self._first_step)

    def on_batch_start(self, run: Run, batch: Any) -> None:
        if self._is_sampled and run.stage == "train":
            self._call("batch_starts", run.step - self._first_step, batch)

    @read_only
    def on_before_update(self, run: Run) -> None:
        count, vitals = run.step - self._first_step, run.update.vitals
        assert vitals is not None
        is_first, turn = not run.update.turns, run.update.optimizer
        has_news = turn is not None and self._take_turn(run, turn)
        is_look = is_first and not steps_until_look(count)
        if (is_first and is_sampled(count)) or is_nonfinite(vitals.loss):
            self._call("measure", count)
        if is_look:
            self._call("look", count)
            if count >= _FIRST_GATHER:
                self._compare(run)
            clock = run.clock
            left = clock.steps_left
            self._curves.total_steps = None if left is None else clock.step + round(left)
        if not turn and all(each.optimizer for each in run.update.turns):
            rate = max([each for each in learning_rates(run) if each is not None], default=None)
            has_news |= self._curves.add(run.step, vitals.loss, vitals.grad_norm, rate)
        if is_look or has_news:
            self._publish(run)

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        if not run.is_training:
            return
        key = self._evaluation_key = self._evaluation_key or eval_loss_key(metrics)
        if key is None and run.stage == "validation":  # Of several sets, follow the first.
            losses = (each for each in metrics if each.startswith("eval/") and "loss" in each)
            key = self._evaluation_key = next(losses, None)
        if key is not None and key in metrics:
            self._curves.add_evaluation(step, metrics[key])
            self._publish(run)

    def on_stage_end(self, run: Run) -> None:
        if run.stage != "train" and run.is_training:
            self._call("evaluation_ends")
            self._publish(run)

    def on_after_rollback(self, run: Run) -> None:
        self._curves.rolled_back(run.health.restored_step)
        self._call("weights_restored")
        self._on_other_ranks = {}
        self._publish(run)

    def on_model_change(self, run: Run) -> None:
        self._curves.model_changed()

    def on_finish(self, run: Run) -> None:
        if count := run.clock.step - self._first_step:
            self._call("finish", count)
            self._compare(run)
            self._publish(run, is_final=True)

    def on_close(self, run: Run) -> None:
        if run.clock.step > self._first_step and self._listeners:
            self._publish(run, is_closing=True)
        for check in self._checks:
            check.close()
        self._forget_launch()

    def results_needed(self, run: Run) -> ResultsNeeded:
        count = run.step - self._first_step
        return "later" if count > FIRST_STEPS and steps_until_look(count) else "now"

    def state_dict(self) -> dict[str, Any]:
        return self._curves.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._curves.load_state_dict(state)

    def _take_turn(self, run: Run, optimizer: int) -> bool:
        """Run that optimizer's own checks, and return whether they have looked."""
        if not self._turns:
            for shared in [each for each in self._checks if each.is_per_optimizer]:
                shared.close()
                self._checks.remove(shared)
                for index in range(len(run.optimizers)):
                    self._checks.append(own := type(shared)(run, shared.probe))
                    own.optimizer = index
            self._list_listeners()
        self._turns[optimizer] += 1
        count = self._turns[optimizer]
        if is_sampled(count):
            self._call("measure", count, turn=optimizer)
        if is_look := not steps_until_look(count):
            self._call("look", count, turn=optimizer)
        return is_look

    def _call(self, event: str, *args: Any, turn: int | None = None) -> dict[str, Any]:
        """A check that fails is dropped. Raising would leave the other ranks in a collective."""
        results = {}
        for check in self._listeners.get(event, ()):
            if check.optimizer != turn and event in ("measure", "look"):
                continue
            try:
                results[check.name] = getattr(check, event)(*args)
            except Exception as error:
                check.outcome = unchecked(f"it failed ({describe(error)[:200]})")
                check.run.warn_here(f"HealthCheck drops {check.name}: {check.outcome.text}")
                self._listeners = {
                    name: [each for each in checks if each is not check]
                    for name, checks in self._listeners.items()
                }
        return results

    def _compare(self, run: Run) -> None:
        """Exchange what the checks compare, and the ranks' findings."""
        if run.world_size == 1:
            return
        own = (each for each in self._checks if each.name not in _ALIKE_ON_ALL_RANKS)
        found = {each.name: each.outcome for each in own if each.outcome.state == "open"}
        by_rank = run.ranks.gather([self._call("share"), list(found)])
        for check in self._checks:
            shared = {rank: each[0].get(check.name) for rank, each in by_rank.items()}
            check.compare({rank: each for rank, each in shared.items() if each is not None})
        first = {name: rank for rank, (_, names) in reversed(by_rank.items()) for name in names}
        known = {k: each for k, each in self._on_other_ranks.items() if first.get(k)}
        if new := [name for name, rank in first.items() if rank and name not in known]:
            mine = {name: found[name] for name in new if first[name] == run.rank}
            for rank, findings in run.ranks.gather(mine or None).items():
                known |= {name: (rank, Outcome(*each)) for name, each in findings.items()}
        self._on_other_ranks = known

    def _publish(self, run: Run, *, is_final: bool = False, is_closing: bool = False) -> None:
        outcomes = {check.name: (0, check.outcome) for check in self._checks}
        for check in sorted(self._checks, key=lambda each: _WORST_LAST.index(each.outcome.state)):
            outcomes[check.name] = 0, check.outcome
        for name, theirs in self._on_other_ranks.items():
            outcomes[name] = outcomes[name] if outcomes[name][1].state == "open" else theirs
        self._curves.is_explained = any(
            outcome.state == "open" and outcome.evidence.get("share", 1) > 0.5
            for name, (_, outcome) in outcomes.items()
            if name in _STOP_LEARNING
        )
        if is_final:
            self._curves.judge(is_final=True)
        if run.rank:
            return
        for name, outcome in self._curves.outcomes(run.health.why_loss_is_no_measure).items():
            if name not in self.ignore:
                outcomes[name] = 0, outcome
        is_in_hand = run.health.can_roll_back and run.health.doubted_since is not None
        for name, (rank, outcome) in outcomes.items():
            if outcome.state == "open" and name not in self._reported:
                if name in _ROLLBACK_MENDS and is_in_hand and not (is_final or is_closing):
                    continue
                self._report(run, name, rank, outcome)
            run.record_check(name, outcome)

    def _report(self, run: Run, name: str, rank: int, outcome: Outcome) -> None:
        self._reported.add(name)
        evidence = {"check": name, **outcome.evidence}
        if name == ReplicaDrift.name:
            rank = next(iter(evidence["ranks"]), 0)
        text = outcome.text
        if name == "blow_up":
            diagnosis = Recorder.of(run).diagnose_rise(run, 1.5 * evidence["first_loss"])
            if diagnosis.explanation.cause != "unknown":
                what = text.partition(" Usually")[0]
                text = f"{what} {diagnosis.sentence()} {diagnosis.advice}"
                evidence = {**diagnosis.evidence(), **evidence}
        run.report("finding", text, action="warn", evidence=evidence, rank=rank)


def _reported_before(run: Run) -> set[str]:
    """Not from the checkpoint, which may be older than a finding."""
    with contextlib.suppress(Exception):  # Rank 0 must not drop out of the collectives.
        findings = (each for each in read_incidents(run.folder) if each["kind"] == "finding")
        return {each["evidence"].get("check") for each in findings}
    return set()
