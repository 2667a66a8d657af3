"""Keeps the record of a step in which optimizers take turns."""

from stepwatch.api.arrays import Scalar
from stepwatch.api.run import Run
from stepwatch.api.update import Turn, Vitals


def begin(run: Run, optimizer: int | None) -> None:
    update = run.update
    update.optimizer, update.groups = optimizer, None
    if optimizer is not None:
        sizes = [len(each.param_groups) for each in run.optimizers]
        update.groups = range(sum(sizes[:optimizer]), sum(sizes[: optimizer + 1]))


def end(run: Run) -> None:
    update, statistics = run.update, run.host.statistics
    clipping = (statistics.clip_norm, statistics.edited_norm) if statistics else (None, None)
    turn = Turn(update.optimizer, update.loss, update.vitals, update.skipped, *clipping)
    update.turns.append(turn)
    update.optimizer, update.groups, update.skipped = None, None, False


def sum_up(run: Run) -> None:
    """Make `run.update` describe the whole step, and log each optimizer's own values."""
    update = run.update
    first = next((each for each in reversed(update.turns) if not each.optimizer), None)
    update.skipped = any(each.skipped for each in update.turns)
    if first:
        update.loss, update.vitals = first.loss, first.vitals
    else:
        unknown = (None,) * run.world_size
        update.loss = None
        update.vitals = update.vitals and Vitals(
            None, None, unknown, unknown, (0.0,) * len(unknown)
        )
    metrics: dict[str, Scalar] = {}
    for each in update.turns:
        if each.optimizer is not None:
            skipped = f"optimizer{each.optimizer}/skipped"
            metrics[skipped] = max(metrics.get(skipped, 0.0), float(each.skipped))
            if each.loss is not None:
                metrics[f"optimizer{each.optimizer}/loss"] = each.loss
    run.log(metrics, reduce="none")
