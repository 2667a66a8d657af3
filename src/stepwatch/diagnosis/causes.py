"""The rules that lead from evidence to a cause, and the advice for each cause."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from stepwatch.api.advice import DROP_LAST
from stepwatch.api.update import is_nonfinite
from stepwatch.diagnosis.blame import Blame
from stepwatch.diagnosis.history import Jump, Rise, Step, Usual
from stepwatch.diagnosis.signals import Reading
from stepwatch.utils.changes import listed_changes
from stepwatch.utils.messages import counted, some

Cause: TypeAlias = Literal["data", "learning_rate", "instability", "restart", "hardware", "unknown"]

_AFTER_RESUME_STEPS = 8
_EARLY_STEPS = 24
_FAR_OUT = 5.0
_BUILD_UP_STEPS = 4
_ABRUPT = 1.5
_LEAP = 2.0
_CHAOTIC_LOGIT = 1e3
"""With attention this sharp, the gradient of any sound sample may be far out."""
_REMEDIES = {
    "attention_logit": "Normalize the queries and keys (QK-norm), or cap the attention logits.",
    "output_logit": "Add a z-loss, 1e-4 * logsumexp(logits) ** 2, or weight decay on that layer.",
    "activation": "Normalize that module's output, or lower the rate and add weight decay.",
}


class Explanation(NamedTuple):
    """`because` and `advice` are one sentence each, since the verdict quotes the last sentence."""

    cause: Cause
    because: str
    advice: str
    evidence: Mapping[str, Any] = {}


class Resume(NamedTuple):
    step: int
    changed: Mapping[str, Any]
    differs: Sequence[str]


class Facts(NamedTuple):
    """What is known about a stretch of trouble.

    Attributes:
        steps: The bad steps, from the first one on.
        before: The two steps before them.
        after: The step that followed them, once there is one.
        was_skipped: Whether no bad step changed the weights.
        rates: The highest group's learning rate, from some steps before the trouble to its start.
        is_repeatable: Whether a rerun of the first bad step gave the same result.
    """

    steps: Sequence[Step]
    before: Sequence[Step]
    after: Step | None
    usual: Usual | None
    was_skipped: bool
    blame: Blame
    rises: Sequence[Rise]
    jump: Jump | None
    rates: Mapping[int, float]
    resume: Resume | None
    signals: Sequence[Reading]
    update: Reading | None
    is_repeatable: bool

    @property
    def onset(self) -> int:
        return self.steps[0].step

    @property
    def is_sudden(self) -> bool:
        """Whether the steps before were ordinary, also in each parameter's gradient."""
        if any(each.since <= self.onset - _BUILD_UP_STEPS for each in self.rises):
            return False
        return self.usual is None or all(map(self.usual.covers, self.before[-1:]))

    @property
    def has_leapt(self) -> bool:
        """Whether the loss went from ordinary to several times that in one step."""
        usual = self.usual
        return self.is_sudden and bool(usual and usual.has_loss_risen(self.steps[0], by=_LEAP))

    @property
    def has_passed(self) -> bool:
        """Whether the next batch was ordinary, on the same weights or on nearly the same."""
        after, is_short = self.after, self.was_skipped or len(self.steps) == 1
        if after is None or is_nonfinite(after.loss) or is_nonfinite(after.norm):
            return False
        return is_short and (self.usual is None or self.usual.covers(after))


def cause_sentence(cause: str, because: str) -> str:
    names = {"data": "the data", "learning_rate": "the learning rate", "restart": "the restart"}
    return f"The cause is {names.get(cause, cause)}: {because}."


def explain(facts: Facts) -> Explanation:
    """The first rule that applies wins. They go from the most direct evidence to the least."""
    rules: tuple[Callable[[Facts], Explanation | None], ...] = (
        *(_bad_input, _changed_at_resume, _short_batch, _passing_batch, _rate_jump, _outlying_rows),
        *(_began_at_resume, _no_warm_up, _unstable_warm_up, _risen_signal, _large_update),
    )
    return next(filter(None, (rule(facts) for rule in rules)), None) or _unknown(facts)


# Data


def _bad_input(facts: Facts) -> Explanation | None:
    if not facts.blame.has_bad_input:
        return None
    sample, named = facts.blame.suspects[0].sample, facts.blame.named()
    # After a jump of the rate the model may give NaN anyway, while the loss masks this one.
    if sample.nonfinite_input and (facts.is_sudden or facts.has_passed or not facts.jump):
        return _data(facts, f"there is a NaN or Inf in {named}")
    if not facts.is_sudden or facts.jump:
        return None
    return _data(facts, f"the values in {named} are up to {sample.input_size:,.0f} times the usual")


def _short_batch(facts: Facts) -> Explanation | None:
    blame = facts.blame
    is_single = len(facts.steps) == 1 and facts.has_passed and facts.is_sudden
    if (
        not is_single
        or is_nonfinite(facts.steps[0].norm)
        or not 0 < 4 * blame.rows <= blame.full_size
    ):
        return None
    return Explanation(
        "data",
        f"the step had only {counted(blame.rows, 'sample')} instead of {blame.full_size}, which "
        "makes its gradient noisy",
        f"{DROP_LAST}.",
    )


def _passing_batch(facts: Facts) -> Explanation | None:
    first, blame, usual = facts.steps[0], facts.blame, facts.usual
    is_after_jump = facts.jump is not None and facts.onset - facts.jump.step <= 2
    if not (facts.has_passed and facts.is_sudden) or is_after_jump:
        return None
    if blame.culprits and not facts.signals:
        return _data(facts, f"{_stand_out(blame)}, and the next step was normal")
    # With an ordinary loss and ordinary rows, the device or the model may as well be the cause.
    shows_in_batch = is_nonfinite(first.loss) or blame.excess >= 2
    if facts.was_skipped:
        when = "on the same weights"
        shows_in_batch |= facts.is_repeatable or bool(usual and usual.has_loss_risen(first))
    else:  # An unstable run also has single bad steps, so this takes more evidence.
        when = "before and after it"
        shows_in_batch |= bool(usual and usual.has_loss_risen(first, by=0.25))
        shows_in_batch &= not facts.signals
    if not shows_in_batch:
        return None
    return _data(facts, f"other batches were normal {when}, unlike the one with {blame.named()}")


def _outlying_rows(facts: Facts) -> Explanation | None:
    """One sample may also do lasting damage, if its update is applied."""
    blame = facts.blame
    if any(e.signal == "attention_logit" and e.value >= _CHAOTIC_LOGIT for e in facts.signals):
        return None
    if facts.was_skipped or not blame.are_others_usual:
        return None
    if blame.culprits and blame.excess >= _FAR_OUT and facts.is_sudden and blame.excess < math.inf:
        return _data(facts, f"at step {facts.onset}, {_stand_out(blame)}")
    return None


def _stand_out(blame: Blame) -> str:
    gradient = blame.suspects[0].sample.gradient
    if gradient is None or not math.isfinite(gradient):
        return f"of {blame.rows} samples, only {blame.named()} had no finite gradient"
    return f"the gradient of {blame.named()} was {gradient:,.1f} times that of a usual sample"


def _data(facts: Facts, because: str) -> Explanation:
    blame = facts.blame
    first = next(iter(blame.indices), None)
    if first is not None and (steps := blame.struck_before.get(first)):
        because += f"; sample {first} was also blamed at step{'s' * (len(steps) > 1)} {some(steps)}"
    if blame.culprits:
        advice = f"Repair or remove {blame.named()}"
        # The gradient is read at the model's output, whose rows the step itself may have sorted.
        if first is not None and not (blame.keeps_order and blame.has_bad_input):
            they = "it is" if blame.culprits == 1 else "they are"
            advice += f"; if {they} sound, your code reorders rows, so see all `suspect_samples`"
        advice += "."
    elif is_nonfinite(facts.steps[0].loss) and not is_nonfinite(facts.steps[0].norm):
        advice = (
            "The gradients were finite, so look for a batch without any label, or for a term of "
            "the loss that has no gradient."
        )
    elif is_nonfinite(facts.steps[0].loss):
        advice = (
            "Look in those samples for missing labels, or for values that the loss cannot take."
        )
    else:
        advice = "Look at those samples, and repair or remove the bad ones."
    return Explanation("data", because, advice)


# Restarts


def _resume_before(facts: Facts) -> Resume | None:
    resume = facts.resume
    return resume if resume and 0 < facts.onset - resume.step <= _AFTER_RESUME_STEPS else None


def _changed_at_resume(facts: Facts) -> Explanation | None:
    resume = _resume_before(facts)
    if resume is None or not (resume.changed or resume.differs):
        return None
    if facts.blame.culprits and facts.has_passed:
        return None
    evidence = {"resumed_at": resume.step, "changed": resume.changed, "differs": resume.differs}
    began = f"the trouble began right after the resume at step {resume.step}"
    if resume.changed:
        because = f"{began}, where {listed_changes(resume.changed)}"
        advice = f"Resume from step {resume.step} with the old settings, or change them gradually."
        return Explanation("restart", because, advice, evidence)
    because = f"{began}, which differed from the saved run in {some(resume.differs)}"
    advice = "Mend what the resume incident names, and resume again from that checkpoint."
    return Explanation("restart", because, advice, evidence)


def _began_at_resume(facts: Facts) -> Explanation | None:
    resume = _resume_before(facts)
    if resume is None or facts.onset - resume.step > 2 or len(facts.steps) < 3:
        return None
    return Explanation(
        "restart",
        f"the trouble began right after the resume at step {resume.step}, although no setting "
        "that stepwatch sees has changed",
        "Look for what the checkpoint does not hold, such as preprocessing or a variable of the "
        "script, and check it with `stepwatch rehearse`.",
        {"resumed_at": resume.step, "changed": {}, "differs": []},
    )


# The learning rate


def _rate_jump(facts: Facts) -> Explanation | None:
    jump = facts.jump
    if jump is None:
        return None
    return Explanation(
        "learning_rate",
        f"the learning rate of group {jump.group} jumped from {jump.before:.3g} to "
        f"{jump.after:.3g} at step {jump.step}",
        f"Mend the schedule or the code that sets the rate at step {jump.step}.",
        {"lr_jump": jump._asdict()},
    )


def _no_warm_up(facts: Facts) -> Explanation | None:
    rates = facts.rates
    first = rates.get(1)
    if not first or facts.onset > _EARLY_STEPS or first < max(rates.values()) / 2:
        return None
    losses = [each.loss or 0.0 for each in (*facts.before, *facts.steps)]
    # A loss with the wrong sign also rises from the start, but steadily.
    is_abrupt = any(0 < _ABRUPT * a < b < math.inf for a, b in itertools.pairwise(losses))
    if facts.has_passed or not is_abrupt:
        return None
    return Explanation(
        "instability",
        f"the run began at its full learning rate of {first:.3g}, with no warm-up, and was in "
        f"trouble by step {facts.onset}{_with_signals(facts)}",
        "Warm the learning rate up from 0 over a few hundred steps, or lower it.",
        {"instability": "no_warmup", "lr": first},
    )


def _unstable_warm_up(facts: Facts) -> Explanation | None:
    rates = list(facts.rates.values())
    is_climbing = len(rates) > 1 and rates[-1] >= max(rates) and rates[-1] > 1.02 * rates[0]
    if not (is_climbing and _builds_up(facts)):
        return None
    return Explanation(
        "learning_rate",
        f"the warm-up became unstable at a learning rate of {rates[-1]:.3g}, at step "
        f"{facts.onset}{_with_signals(facts)}",
        f"Keep the peak learning rate below {rates[-1] / 4:.2g}.",
        {"unstable_lr": rates[-1]},
    )


# Instability


def _builds_up(facts: Facts) -> bool:
    """A change of the data hits at once. An instability grows, or shows inside the model."""
    usual, first = facts.usual, facts.steps[0]
    if facts.signals:
        return True
    if facts.has_passed or facts.was_skipped or usual is None or is_nonfinite(first.loss):
        return False
    peak = max(each.loss or 0.0 for each in facts.steps if not is_nonfinite(each.loss))
    return len(facts.steps) > 2 and peak - usual.loss > 2 * ((first.loss or 0.0) - usual.loss)


def _risen_signal(facts: Facts) -> Explanation | None:
    # After a leap of the loss out of nowhere, large values are as likely to be its effect.
    earlier = [each for each in facts.signals if each.since < facts.onset or not facts.has_leapt]
    if not earlier:
        return None
    first = earlier[0]
    return Explanation(
        "instability",
        f"at step {first.step} {first}",
        _REMEDIES[first.signal],
        {"instability": first.signal, "module": first.where},
    )


def _large_update(facts: Facts) -> Explanation | None:
    update, rate = facts.update, facts.rates.get(facts.onset)
    if update is None or not rate or not _builds_up(facts):
        return None
    return Explanation(
        "instability",
        f"at a learning rate of {rate:.3g}, {update}, most of all in {update.where}",
        f"Lower the learning rate to about {rate * min(0.25, 0.005 / update.value):.1g}.",
        {"instability": "update", "lr": rate},
    )


def _with_signals(facts: Facts) -> str:
    return "".join(f"; at step {each.step} {each}" for each in facts.signals[:1])


def _unknown(facts: Facts) -> Explanation:
    first = facts.steps[0]
    rerun = "" if facts.is_repeatable else ", and add RerunGuard() to rule out a faulty device"
    if is_nonfinite(first.norm) and not is_nonfinite(first.loss):
        advice = f"Look for a square root, logarithm or division at zero in those layers{rerun}."
    elif is_nonfinite(first.loss):
        advice = f"Run that step again under torch.autograd.detect_anomaly(){rerun}."
    elif len(facts.steps) > 2 and facts.is_sudden:
        advice = f"Check whether the data, the loss or the model changes at step {facts.onset}."
    else:
        advice = f"If it happens again, watch the layers with ActivationMonitor(){rerun}."
    because = "no sample stands out, and no jump of the learning rate explains it"
    return Explanation("unknown", because, advice)
