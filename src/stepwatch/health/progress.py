"""The rules for `not_learning` and `overfitting`."""

import math
import statistics
from collections.abc import Sequence

from stepwatch.api import advice
from stepwatch.api.health import Outcome
from stepwatch.health.check import PASSED, fault, unchecked
from stepwatch.health.series import Series, noise

_MEDIAN_ERROR = 1.25
"""The standard error of a median, over that of a mean."""
_MIN_VALUES, _MAX_VALUES, _MIN_FINAL_VALUES, _MIN_FINAL_STEPS = 200, 2000, 48, 100
_STALL_STEPS, _STALL_PROGRESS, _FLAT = 20_000, 0.15, 0.005
_UNSEEN_PROGRESS = 0.18
"""If the noise could hide a fall of this share, the run is not accused."""
_MEND = (
    "Usually the labels do not match the inputs, the learning rate is far too low or too high, or "
    f"the network has died. Train on one batch alone, and change {advice.LEARNING_RATE} until its "
    "loss falls to 0."
)


def judge_progress(
    loss: Series,
    evaluations: Sequence[Sequence[float]],
    *,
    total_steps: int | None,
    is_final: bool,
    is_warming_up: bool,
) -> Outcome | None:
    """Accuse a run only if its noise leaves no room for progress."""
    if len(loss.blocks) < 4:
        return None
    size = len(loss.blocks) // 4
    blocks = loss.blocks
    parts = [blocks[:size], blocks[size : 2 * size], blocks[-2 * size : -size], blocks[-size:]]
    quarters = list(map(statistics.median, parts))
    spread = noise(list(loss.latest))
    spread = (spread + min(noise(loss.first), 3 * spread)) / 2
    # Coming down from an explosion is no progress, so only the first loss is the start.
    first, level = loss.first, quarters[3]
    if max(first) > first[0] + max(abs(first[0]), 10 * spread):
        first = first[:1]
        quarters = [min(each, first[0]) for each in quarters]
    start, best = statistics.median(first[:8]), min(quarters)
    scale = abs(start) or 1.0
    # The error of a difference between two quarters.
    error = _MEDIAN_ERROR * spread * math.sqrt(2 * 4 / loss.count)
    is_falling = quarters[1] - quarters[3] > max(_FLAT * scale, 2 * error)

    is_flat = abs(quarters[1] - quarters[3]) + 2 * error < _FLAT * scale
    has_barely_fallen = max(start, loss.first[0]) - best < _STALL_PROGRESS * scale
    if loss.span >= _STALL_STEPS and is_flat and has_barely_fallen:
        return _no_progress(loss, start, level)
    has_improved = _has_improved(evaluations, start)
    if is_falling or has_improved or _has_fallen(first, best, spread, error):
        return PASSED
    if not _is_due(loss, total_steps, is_final) or (is_warming_up and not is_final):
        return None
    early_gain = statistics.fmean(first[:8]) - statistics.median(quarters)
    most = max(
        quarters[0] - best + 2 * error,
        early_gain + 1.5 * spread / math.sqrt(len(first[:8])),
    )
    if most > _UNSEEN_PROGRESS * scale:
        return unchecked("the loss is too noisy to show whether it falls")
    return _no_progress(loss, start, level)


def _has_fallen(first: Sequence[float], best: float, spread: float, error: float) -> bool:
    """The first few steps may only fit the outputs' scale, so they must show more."""
    for count, share in ((1, 0.1), (2, 0.1), (4, 0.1), (8, 0.05), (16, 0.03), (32, 0.02)):
        start = statistics.fmean(first[:count])
        doubt = math.hypot(spread / math.sqrt(count), error)
        if count <= len(first) and start - best > max(share * abs(start), 2.5 * doubt):
            return True
    return False


def _has_improved(evaluations: Sequence[Sequence[float]], start: float) -> bool:
    """An evaluation has less noise. One that was worse than the untrained model does not count."""
    losses = [each[1] for each in evaluations if len(each) == 2 or each[2] <= start * 1.1]
    if len(losses) < 2:
        return False
    return losses[0] - losses[-1] > max(0.02 * abs(losses[0]), noise(losses[1:]))


def _is_due(loss: Series, total_steps: int | None, is_final: bool) -> bool:
    if is_final:
        return loss.count >= _MIN_FINAL_VALUES and loss.span >= _MIN_FINAL_STEPS
    # Many models sit on a plateau before they learn.
    if total_steps is None:
        return loss.count >= _MAX_VALUES // 2
    return loss.count >= _MAX_VALUES or (loss.count >= _MIN_VALUES and loss.span >= total_steps / 2)


def _no_progress(loss: Series, start: float, level: float) -> Outcome:
    return fault(
        f"The loss is not falling: it began at {start:.4g}, and is {level:.4g} after "
        f"{loss.span:,} steps. {_MEND}",
        first_loss=start,
        loss=level,
    )


def judge_overfitting(evaluations: Sequence[Sequence[float]], first_loss: float) -> Outcome | None:
    """Each evaluation is its step, its loss and, if known, the training loss at that time."""
    if len(evaluations) < 4:
        return unchecked("there are fewer than four evaluations")
    losses = [each[1] for each in evaluations]
    place = losses.index(min(losses))
    (best_step, best, *_), (step, now, *_) = evaluations[place], evaluations[-1]
    bends = [abs(a - 2 * b + c) for a, b, c in zip(losses, losses[1:], losses[2:], strict=False)]
    allowed = max(0.1 * abs(best), 0.01 * first_loss)
    if now <= best + allowed:
        return PASSED
    # The best of many noisy values is a lucky one. A typical bend is 1.65 standard deviations.
    is_higher = min(losses[-3:]) > best + max(allowed, 2.5 * statistics.median(bends))
    is_long = len(losses) - place > 3 and step - best_step >= 0.2 * step
    trained = [each[2] for each in evaluations[place:] if len(each) > 2]
    if not (is_higher and is_long and trained):
        return None
    if statistics.median(trained[-3:]) > trained[0] - 0.05 * abs(trained[0]):
        return None
    return fault(
        f"The evaluation loss has risen from {best:.4g} at step {int(best_step):,} to {now:.4g}, "
        f"while the training loss fell from {trained[0]:.4g} to {trained[-1]:.4g}. The model is "
        f"memorizing its data. Use the weights of step {int(best_step):,}, and add "
        "`sw.EarlyStopper()`, more data or regularization.",
        best_step=int(best_step),
        best_loss=best,
        eval_loss=now,
    )
