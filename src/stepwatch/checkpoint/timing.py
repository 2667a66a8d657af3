"""Whether a saver is due."""

import copy

from stepwatch.checkpoint.saver import CheckpointSaver
from stepwatch.core.clock import Clock
from stepwatch.core.run import Run
from stepwatch.core.schedules import Moment, Schedule


class Timing:
    """Asks the schedules about all that has happened since the last save point."""

    def __init__(self, clock: Clock) -> None:
        self._reading = clock.latest._replace(step=clock.step, epoch=clock.epoch)

    def due(self, run: Run, savers: list[CheckpointSaver]) -> list[bool]:
        # The live epoch, since the end of a stream is known only after its last step.
        clock = copy.copy(run.clock)
        clock.previous = self._reading
        clock.latest = self._reading = clock.latest._replace(step=clock.step, epoch=clock.epoch)
        new_step, new_epoch = clock.step > clock.previous.step, clock.epoch > clock.previous.epoch
        steps = range(min(clock.previous.step + 1, clock.step), clock.step + 1)
        moments = [Moment(step, clock, run.rank, run.local_rank, run.warn) for step in steps]

        def is_due(saver: CheckpointSaver) -> bool:
            if isinstance(saver.save_interval, Schedule):
                return (new_step or new_epoch) and any(map(saver.save_interval.fires, moments))
            return saver.function_says_save(run, new_step=new_step, new_epoch=new_epoch)

        return [is_due(saver) for saver in savers]
