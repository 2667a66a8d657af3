"""What fkat tells a schedule, beside what ours decide on."""

from typing import Any, NamedTuple

from stepwatch.api.clock import Clock
from stepwatch.api.run import Run
from stepwatch.api.schedules import Moment


class Place(NamedTuple):
    stage: str | None
    batch_idx: int | None
    step: int | None
    """Completed updates."""
    trainer: Any
    moment: Moment
    is_turn: bool = True
    """False where a step is asked about again: in a further micro-batch, or in its validation."""
    has_clock: bool = True
    """Whether `moment` has a training run's clock."""

    @classmethod
    def given(
        cls, stage: str | None, batch_idx: int | None, step: int | None, trainer: Any
    ) -> "Place":
        """From the arguments of `check`. Without a trainer, no rank is the right one."""
        rank, local_rank = getattr(trainer, "global_rank", -1), getattr(trainer, "local_rank", -1)
        moment = Moment(step or 0, Clock(), rank, local_rank, lambda _: None)
        return cls(stage, batch_idx, step, trainer, moment, has_clock=False)

    @classmethod
    def of(cls, run: Run, batch_idx: int | None, *, is_turn: bool) -> "Place":
        moment = Moment(run.step, run.clock, run.rank, run.local_rank, run.warn)
        step, trainer = run.clock.step, run.host.trainer
        return cls(run.stage, batch_idx, step, trainer, moment, is_turn, run.is_training)
