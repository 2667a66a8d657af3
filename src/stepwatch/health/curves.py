"""The checks that need only a run's curves. `HealthCheck` and `stepwatch replay` share them."""

import math
import statistics
from typing import Any

from stepwatch.api import advice
from stepwatch.api.health import Outcome
from stepwatch.health.check import PASSED, TOO_SHORT, fault, unchecked
from stepwatch.health.progress import judge_overfitting, judge_progress
from stepwatch.health.series import WINDOW, Series, log_noise

NAMES = ("zero_lr", "blow_up", "norm_growth", "loss_collapse", "not_learning", "overfitting")
_NEED_A_FALLING_LOSS = NAMES[1:]
_EXPLOSION, _RISE, _RECOVERED = 10, 2, 1.25
_LUCKIEST = 1e4
"""How far below the others a first loss can be by chance."""
_NORM_GROWTH = 100
_VANISHED = 1e-9
_STUCK_STEPS, _MIN_VALUES = 32, 5
_JUDGE_EVERY, _MAX_EVALUATIONS = 16, 256


class Curves:
    """Takes the values of each logged step. Its rules count steps, so a log may be thinned."""

    def __init__(self) -> None:
        self.total_steps: int | None = None
        self.is_explained = False
        """Whether another check has found why the run does not learn."""
        self._loss, self._norm = Series(), Series()
        self._evaluations: list[list[float]] = []
        """The step, the evaluation loss and the training loss."""
        self._found: dict[str, Outcome] = {}
        self._step = self._count = 0
        self._sees_start = True
        self._rate: float | None = None
        self._highest_rate = 0.0
        self._rate_rose_at = 0
        self._zero_rates: list[int] = []
        """The first step and the number of values of the current streak."""
        self._zero_losses: list[int] = []
        self._before_zeros: list[float] = []
        self._log_noise = 0.0
        """A running mean, since among a long run's many windows some are quiet by chance."""

    def outcomes(self, why_loss_is_no_measure: str | None) -> dict[str, Outcome]:
        missing = {
            "zero_lr": self._rate is None and "no learning rate is known",
            "norm_growth": not self._norm.count and "no gradient norm is known",
            "overfitting": not self._evaluations and "no evaluation loss is logged",
        }
        outcomes = {}
        for name in NAMES:
            reason = missing.get(
                name, not self._loss.count and "stepwatch got no finite training loss"
            )
            if name in _NEED_A_FALLING_LOSS:
                reason = why_loss_is_no_measure or reason
            outcomes[name] = unchecked(reason) if reason else self._found.get(name, TOO_SHORT)
        return outcomes

    def add(self, step: int, loss: float | None, norm: float | None, rate: float | None) -> bool:
        """`rate` is that of the group with the highest. Returns whether the rules were applied."""
        self._count += 1
        if self._count == 2:
            self._sees_start &= self._step <= 3 * (step - self._step)
        self._step = step
        if rate is not None:
            self.add_rate(step, rate)
        if loss is not None and math.isfinite(loss):
            if loss == 0 and not self._zero_losses:
                self._before_zeros = self._loss.last(16)
            self._zero_losses = _extended(self._zero_losses, step) if loss == 0 else []
            self._loss.add(step, loss)
        if norm is not None and 0 < norm < math.inf:
            self._norm.add(step, norm)
        every = _JUDGE_EVERY if self._count <= 1024 else 4 * _JUDGE_EVERY
        is_due = self._count <= 2 * WINDOW or self._count % every == 0
        if is_due:
            self._log_noise += (log_noise(self._loss.last(WINDOW)) - self._log_noise) / 8
            self.judge()
        return is_due

    def add_evaluation(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            return
        recent = self._loss.last(8)
        earlier = [each for each in self._evaluations if each[0] < step]
        if len(earlier) >= _MAX_EVALUATIONS:
            best = min(earlier, key=lambda each: each[1])
            earlier = [each for index, each in enumerate(earlier) if index % 2 or each is best]
        level = [statistics.median(recent)] if recent else []
        self._evaluations = [*earlier, [step, loss, *level]]
        self._judge_overfitting()

    def rolled_back(self, restored_step: int | None) -> None:
        for name in ("blow_up", "norm_growth"):  # Those weights are gone.
            self._keep(name, PASSED)
        self._loss.forget_latest()
        self._norm.forget_latest()
        if restored_step is not None:
            self._evaluations = [each for each in self._evaluations if each[0] <= restored_step]
            self._judge_overfitting()

    def model_changed(self) -> None:
        self._loss, self._norm, self._evaluations, self._sees_start = Series(), Series(), [], False

    def judge(self, *, is_final: bool = False) -> None:
        self._keep("zero_lr", self._judge_rate(is_final))
        if not self._loss.latest:
            return
        self._keep("blow_up", self._judge_blow_up(is_final))
        self._keep("norm_growth", self._judge_norm())
        self._keep("loss_collapse", self._judge_collapse(is_final))
        causes = [self._found.get(name, PASSED) for name in ("zero_lr", "blow_up", "loss_collapse")]
        if self.is_explained or any(each.state == "open" for each in causes):
            self._keep("not_learning", unchecked("another finding explains the loss"))
        elif not self._sees_start:
            self._keep("not_learning", unchecked("the first losses are unknown"))
        else:
            is_warming_up = self._rate_rose_at > 0.75 * self._step
            self._keep(
                "not_learning",
                judge_progress(
                    self._loss,
                    self._evaluations,
                    total_steps=self.total_steps,
                    is_final=is_final,
                    is_warming_up=is_warming_up,
                ),
            )

    def _keep(self, name: str, outcome: Outcome | None) -> None:
        """`None` changes nothing, and only a pass closes a finding."""
        is_open = self._found.get(name, PASSED).state == "open"
        if outcome is not None and not (is_open and outcome.state == "unchecked"):
            self._found[name] = outcome

    def add_rate(self, step: int, rate: float) -> None:
        if rate > self._highest_rate:
            self._rate_rose_at = 0 if self._rate is None else step
            self._highest_rate = rate
        self._rate, is_zero = rate, rate <= _VANISHED * self._highest_rate
        self._zero_rates = _extended(self._zero_rates, step) if is_zero else []

    def _judge_overfitting(self) -> None:
        start = abs(self._loss.first[0]) if self._loss.first else 0.0
        self._keep("overfitting", judge_overfitting(self._evaluations, start))

    def _is_stuck(self, streak: list[int], is_final: bool) -> bool:
        since, values = streak
        is_all = is_final and values >= self._count
        return values >= _MIN_VALUES and (is_all or self._step - since + 1 >= _STUCK_STEPS)

    def _judge_rate(self, is_final: bool) -> Outcome | None:
        if not self._zero_rates:
            return PASSED
        since, total = self._zero_rates[0], self.total_steps or self._step
        has_decayed_at_end = self._highest_rate > 0 and since > 0.9 * total
        if has_decayed_at_end or not self._is_stuck(self._zero_rates, is_final):
            return None
        cause = (
            "Usually the schedule is shorter than the run, or steps too often. Give the scheduler "
            "the run's number of updates, and step it once per update."
            if self._highest_rate
            else "Usually the rate is set to 0, or a warm-up divides integers or is never stepped. "
            f"Check {advice.LEARNING_RATE}, and {advice.STEP_SCHEDULER}."
        )
        return fault(
            f"The learning rate has been {'all but ' * bool(self._rate)}0 since step {since:,}, "
            f"so nothing is learned. {cause}",
            since=since,
            highest_rate=self._highest_rate,
        )

    def _judge_blow_up(self, is_final: bool) -> Outcome | None:
        loss = self._loss
        if loss.first[0] <= 0:
            return unchecked("the loss does not start above 0")
        calm = [loss.first[0]]
        for value in loss.first[1:8]:
            if value > _RISE * calm[0]:
                break
            calm.append(value)
        start = max(calm[0], statistics.median(calm))
        level = loss.level()
        if level is None and is_final and loss.count >= 2 * 3:
            level = statistics.median(loss.last(min(loss.count // 2, 16)))
        if loss.count <= WINDOW + _MIN_VALUES:
            latest, (*_, before, last) = (
                statistics.median(loss.last(_MIN_VALUES)),
                [0, *loss.latest],
            )
            if loss.count >= _MIN_VALUES and latest > _EXPLOSION * start:
                level = latest
            if last > before > _LUCKIEST * _RISE * start:  # It may overflow in the next step.
                level = last
        if level is None:
            return None
        if level <= _RECOVERED * start:
            return PASSED
        spread = max(log_noise(loss.last(16)), self._log_noise)
        # If the loss rose only later, all of the first values tell where it began.
        starts = {len(calm): start, len(loss.first): max(start, statistics.median(loss.first))}
        limit, start = min((_RISE * _luck(spread, n) * each, each) for n, each in starts.items())
        if level <= limit:
            return self._found.get("blow_up", PASSED)
        return fault(
            f"The loss began at {start:.4g} and is now {level:.4g}. Usually the learning rate is "
            "too high, or the loss has the wrong sign. If it rises by design, say so with "
            f"`objective=`; if not, lower {advice.LEARNING_RATE} tenfold, add a warm-up, and "
            f"{advice.CLIP}.",
            first_loss=start,
            loss=level,
        )

    def _judge_norm(self) -> Outcome | None:
        norm, level = self._norm, self._norm.level()
        if level is None or not norm.blocks:
            return None
        lowest, start = min(norm.blocks), statistics.median(norm.first[:8])
        # A norm that is tiny beside the loss may climb as the model leaves a plateau.
        usual = max(lowest, 0.02 * abs(self._loss.first[0]), 0.03 * start)
        if level <= _NORM_GROWTH * usual:
            return PASSED if level <= 10 * usual else self._found.get("norm_growth", PASSED)
        return fault(
            f"The gradient norm has climbed from {lowest:.3g} to {level:.3g}. Usually weights or "
            "attention logits are growing without bound, and clipping hides it until the run "
            f"diverges. Lower {advice.LEARNING_RATE}, or add weight decay or a normalization.",
            lowest_norm=lowest,
            grad_norm=level,
        )

    def _judge_collapse(self, is_final: bool) -> Outcome | None:
        if not self._zero_losses:
            return PASSED
        before = list(map(abs, self._before_zeros))
        if before:
            usual, start = statistics.median(before), abs(self._loss.first[0])
            is_descending = min(before[-2:]) < 0.3 * usual and before[-1] < 0.2 * start
            if is_descending or 0 in before or usual <= 0.01 * start:
                return PASSED
        elif not self._sees_start:
            return unchecked("the first losses are unknown")
        if not self._is_stuck(self._zero_losses, is_final):
            return None
        since = self._zero_losses[0]
        how = f"jumped from {before[-1]:.4g} to" if before else "has always been"
        return fault(
            f"The loss {how} exactly 0, and has stayed there since step {since:,}. Usually every "
            "label is masked or cut off, or the loss compares a tensor with itself. Print one "
            "batch, and check that `(labels != -100).sum()` is above 0.",
            since=since,
        )

    def state_dict(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key.startswith("_")}
        found = {k: [v.state, v.text, dict(v.evidence)] for k, v in self._found.items()}
        series = {"_loss": self._loss.state_dict(), "_norm": self._norm.state_dict()}
        return {key[1:]: value for key, value in {**state, **series, "_found": found}.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({f"_{key}": value for key, value in state.items()})
        self._found = {name: Outcome(*each) for name, each in state["found"].items()}
        self._loss, self._norm = Series(), Series()
        self._loss.load_state_dict(state["loss"])
        self._norm.load_state_dict(state["norm"])


def _luck(log_spread: float, count: int) -> float:
    """How many times too low the level of so many losses may be, if their batches were easy."""
    return math.exp(min(3 * log_spread / math.sqrt(count), math.log(_LUCKIEST)))


def _extended(streak: list[int], step: int) -> list[int]:
    return [streak[0], streak[1] + 1] if streak else [step, 1]
