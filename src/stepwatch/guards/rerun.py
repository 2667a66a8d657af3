"""`RerunGuard`: runs a step again, to tell a faulty device from bad data."""

import functools
import socket
from collections.abc import Callable
from typing import Any, Literal

from stepwatch.api.callback import Callback
from stepwatch.api.health import Drift, Outcome
from stepwatch.api.reruns import Reruns
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.api.update import Vitals, is_nonfinite
from stepwatch.diagnosis.causes import Explanation
from stepwatch.diagnosis.recorder import Diagnosis, Recorder
from stepwatch.guards.rules.attempts import Comparison, Difference, Result, by_parameter, difference
from stepwatch.guards.rules.detector import Detector
from stepwatch.utils.messages import some

_FIRST_STEP = 3
"""DDP rearranges its buckets in the first steps, and models fill their caches."""
_MOST_ATTEMPTS = 4
_MOST_IN_A_ROW = 2
_MOST_REPAIRS = 3
_ALWAYS_REPORTED = 5
_NOISY = (
    "a step's reruns agree closely, but not bit for bit. That is usual on a GPU. If the step "
    "itself advances a counter or an average, such as an EMA, each rerun advances it too."
)
_OWN_STATE = (
    "the step has {}. Its reruns may have changed the weights, and say nothing about the device"
)
_REPLACE = "Take that device out of the job, and have it tested."


class RerunGuard(Callback):
    """Runs a suspect step again before its update, with the same batch and random generators.

    If the result is the same, the data or the model caused it. If it differs beyond the run's own
    noise, the device has corrupted it, and the corrupt result is not applied. In a plain loop,
    `watch.batches()` yields the step's batches again. `guard/reruns` counts the extra attempts.
    """

    needs = ("reruns", "statistics", "updates", "vitals")
    critical = True
    restore_on_rollback = False

    every: When | None = None
    """Which sound steps to run again as well: a number of steps, a time string or a schedule. With
    `None`, only spikes and non-finite steps are run again."""
    on_drift: Literal["warn", "majority", "rollback"] = "warn"
    """What to do when `HealthCheck` finds `replica_drift`. `majority` gives all ranks the weights
    and optimizer state that most of them have, and rolls back if there is no majority. `rollback`
    always rolls back, and needs a `Rollback`."""

    _reruns: int = 0

    def __post_init__(self) -> None:
        self._detector = Detector()

    def on_start(self, run: Run) -> None:
        if not run.clock.step:
            self._detector, self._reruns = Detector(), 0
        self._launched_at = run.clock.step
        self._noise: float | None = None
        """The largest difference between sound attempts, once there have been any."""
        self._results: list[Result] = []
        self._is_scheduled = self._has_given_up = False
        self._in_a_row = self._faults = self._repairs = 0
        self._has_drawn: Callable[[], bool] | None = None
        self._unconfirmed: Callable[[], None] | None = None
        """Reports a fault, once a later step has shown that this loop can repeat a step at all."""
        if run.is_training:
            _reruns(run).start()
            run.record_check("rerun", Outcome("unchecked", "no step was run again"))

    def on_step_start(self, run: Run) -> None:
        self._is_scheduled = self.every is not None and run.due(self.every)
        _reruns(run).expect(self._is_scheduled)

    def on_attempt(self, run: Run) -> None:
        vitals = run.update.vitals
        assert vitals is not None
        if run.update.attempt == 1:
            self._results, self._comparison, self._first = [], Comparison(), vitals
            if not self._is_wanted(run, vitals):
                return
        if not self._is_possible(run):
            return
        self._add(run, Result(vitals.losses[run.rank], _reruns(run).attempt()))
        count = len(self._results)
        if count == 2 and self._comparison.agrees(0, 1, self._noise or 0.0):
            self._passed(run, self._comparison.between(0, 1))
        elif count < _MOST_ATTEMPTS:
            if count == 2:
                self._has_drawn = _reruns(run).watch_generators()
            self._reruns += 1
            _reruns(run).request()
        else:
            self._judge(run)

    def on_step_end(self, run: Run) -> None:
        self._results = []
        run.log({"guard/reruns": self._reruns}, reduce="none")
        if self.on_drift != "warn" and (drift := run.health.drift):
            run.health.drift = None
            self._repair(run, drift)

    def on_close(self, run: Run) -> None:
        if vars(self).pop("_unconfirmed", None):
            run.warn("a step's rerun differed, and the run ended before RerunGuard could tell why")

    def on_model_change(self, run: Run) -> None:
        self._detector.reset()

    def state_dict(self) -> dict[str, Any]:
        return {"detector": self._detector.state_dict(), "reruns": self._reruns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._detector.load_state_dict(state["detector"])
        self._reruns = state["reruns"]

    def _is_wanted(self, run: Run, vitals: Vitals) -> bool:
        if run.health.objective == "supervised":
            spike = self._detector.observe(run.step, vitals.loss, vitals.grad_norm).spike
        else:
            spike = self._detector.observe_norm_alone(vitals.grad_norm)
        is_suspect = spike is not None or _is_broken(vitals)
        self._in_a_row = self._in_a_row + 1 if is_suspect else 0
        if self._has_given_up or run.step - self._launched_at < _FIRST_STEP:
            return False
        is_due = self._is_scheduled or self._unconfirmed is not None
        return is_due or 0 < self._in_a_row <= _MOST_IN_A_ROW

    def _is_possible(self, run: Run) -> bool:
        reasons = run.ranks.gather(_reruns(run).why_impossible())
        if reasons:
            self._give_up(run, next(iter(reasons.values())))
        return not reasons

    def _give_up(self, run: Run, reason: str) -> None:
        self._has_given_up, self._unconfirmed = True, None
        run.warn(f"RerunGuard runs no more steps again, because {reason}")
        run.record_check("rerun", Outcome("unchecked", reason))

    def _add(self, run: Run, result: Result) -> None:
        if self._results:
            by_rank = run.ranks.gather([difference(each, result) for each in self._results])
            for earlier, each in enumerate(zip(*by_rank.values(), strict=True)):
                differences = [Difference(*of_rank) for of_rank in each]
                self._comparison.add(earlier, len(self._results), differences)
        self._results.append(result)

    def _passed(self, run: Run, noise: float) -> None:
        self._noise = max(noise, self._noise or 0.0)
        Recorder.of(run).is_repeatable(run)
        run.record_check("rerun", Outcome("passed"))
        if self._noise:
            run.warn(_NOISY)
        report, self._unconfirmed = self._unconfirmed, None
        if report:
            report()

    def _judge(self, run: Run) -> None:
        comparison, count = self._comparison, len(self._results)
        odd = comparison.odd_one(count, self._noise or 0.0)
        if reason := self._why_not_repeated(run):
            self._give_up(run, _OWN_STATE.format(reason))
        elif odd == 0 and self._noise is None and not self._unconfirmed:
            # A state that is carried from step to step also sets only the first attempt apart.
            self._unconfirmed = self._accusation(run, odd, count - 1)
        elif odd is not None and (odd or self._noise is not None):
            sound = [each for each in range(count) if each != odd]
            self._passed(run, comparison.spread(sound))
            if odd == count - 1:
                run.request_skip("the last attempt was corrupt", unanimous=True)
            self._accusation(run, odd, sound[-1])()
        elif odd is None and comparison.is_only_noise(count, self._noise):
            self._passed(run, comparison.spread(range(count)))
        elif self._noise is None:
            self._give_up(run, _OWN_STATE.format("some state of its own, as an RNN may carry"))
        else:
            run.request_skip("the attempts at the step disagree", unanimous=True)
            self._accusation(run, None, count - 1)()

    def _why_not_repeated(self, run: Run) -> str | None:
        """Return a sign that the attempts, on any rank, were not the same computation."""
        has_drawn, self._has_drawn, reason = self._has_drawn, None, None
        first, *others = (each.gradients.reductions for each in self._results)
        if has_drawn and has_drawn():
            reason = "a random generator of its own"
        elif any(each != first for each in others):
            reason = "a loss whose terms depend on a counter or another state of its own"
        return next(iter(run.ranks.gather(reason).values()), None)

    def _accusation(self, run: Run, odd: int | None, sound: int) -> Callable[[], None]:
        """Return a function that reports a fault. `odd` is `None` if no three attempts agree."""
        comparison = self._comparison
        bad = max(range(sound), key=lambda e: comparison.between(e, sound)) if odd is None else odd
        size, ranks = comparison.between(bad, sound), comparison.ranks_at_fault(bad, sound)
        device = run.host.device
        name = "cpu" if device.name is None else f"{device.name} {device.cuda_index or 0}"
        differing = by_parameter(self._results[bad], self._results[sound])
        worst = sorted(filter(differing.__getitem__, differing), key=lambda e: -differing[e])[:10]
        own = {"rank": run.rank, "node": socket.gethostname(), "device": name, "parameters": worst}
        places = list(run.ranks.gather(own if run.rank in (ranks or [0]) else None).values())
        self._faults += 1
        if run.rank or (self._faults > _ALWAYS_REPORTED and self._faults & (self._faults - 1)):
            return lambda: None
        where = some([f"rank {e['rank']} ({e['node']}, {e['device']})" for e in places])
        where = f"on {where}" if ranks else "on a rank that stepwatch cannot tell"
        how = f"by {size:.2g} of its size" if size < float("inf") else "in being finite"
        spread = comparison.spread(range(1, _MOST_ATTEMPTS)) if self._noise is None else self._noise
        noise = f"to within {spread:.1g}" if spread else "bit for bit"
        if odd is None:
            because = f"its attempts differed {how} {where}, while earlier reruns agreed {noise}"
        else:
            because = f"one attempt differed {how} {where}, and the other three agreed {noise}"
        advice = _REPLACE if ranks else "Test the job's devices and the links between them."
        is_skipped = odd in (None, _MOST_ATTEMPTS - 1)
        diagnosis = Diagnosis(Explanation("hardware", because, advice))
        evidence = {
            **diagnosis.evidence(),
            "rule": "corruption",
            "suspect_parameters": places[0]["parameters"],
            "ranks": ranks,
            "node": places[0]["node"] if ranks else None,
            "device": places[0]["device"] if ranks else None,
            "difference": size,
            "noise": spread,
            "faults": self._faults,
            "loss": self._first.loss,
            "grad_norm": self._first.grad_norm,
        }
        outcome = "The step is skipped." if is_skipped else "The sound result is applied."
        return functools.partial(
            run.report,
            "nonfinite" if _is_broken(self._first) else "spike",
            f"Step {run.step} gave different results for the same batch and weights. "
            f"{diagnosis.sentence()} {outcome} {advice}",
            action="skip" if is_skipped else "rerun",
            evidence=evidence,
            step=run.step,
            rank=ranks[0] if ranks else 0,
        )

    def _repair(self, run: Run, drift: Drift) -> None:
        self._repairs += 1
        majority = [rank for rank in range(run.world_size) if rank not in drift.ranks]
        because = f"the ranks' weights came apart after step {drift.agreed_at}"
        advice = "If the script changes weights alike on all ranks, have the devices tested."
        diagnosis = Diagnosis(Explanation("unknown", because, advice))
        if self._repairs > _MOST_REPAIRS:
            run.warn("RerunGuard leaves the ranks' weights apart, since they keep drifting")
        elif (
            self.on_drift == "majority"
            and drift.ranks
            and _reruns(run).copy_replicas_from(majority[0])
        ):
            if run.rank == 0:
                message = (
                    f"Gave rank {some(drift.ranks)} the weights and optimizer state of the "
                    f"majority, because {because}. {advice}"
                )
                evidence = {**diagnosis.evidence(), "rule": "majority", "ranks": drift.ranks}
                run.report("rollback", message, action="repair", evidence=evidence)
        elif run.health.can_roll_back:
            Recorder.of(run).rollback_cause = diagnosis
            run.health.doubt(self, drift.agreed_at + 1)
            run.request_rollback("the ranks' weights differ", unanimous=True)
        else:
            run.warn("RerunGuard cannot mend replica_drift without a majority or a Rollback()")


def _is_broken(vitals: Vitals) -> bool:
    """An fp16 overflow is ordinary."""
    return is_nonfinite(vitals.loss) or (
        is_nonfinite(vitals.grad_norm) and not any(vitals.held_back)
    )


def _reruns(run: Run) -> Reruns:
    assert run.host.reruns is not None
    return run.host.reruns
