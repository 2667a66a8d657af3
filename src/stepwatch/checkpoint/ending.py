"""The end of a run: what its last checkpoint records, and what a launch with no steps left does."""

from collections.abc import Sequence

from stepwatch.checkpoint import ownership
from stepwatch.checkpoint.directory import CheckpointDirectory
from stepwatch.checkpoint.manifest import Ending
from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.settings import TOTALS, Settings
from stepwatch.checkpoint.source import Source
from stepwatch.engine.engine import Engine
from stepwatch.utils.errors import describe
from stepwatch.utils.messages import warn


def end_run(
    engine: Engine,
    source: Source,
    directories: Sequence[CheckpointDirectory],
    resumed: Resume | None,
    settings: Settings,
) -> bool:
    """Call on all ranks when a launch closes without an error. Return whether the run has ended."""
    run, clock = engine.run, engine.clock
    has_reached_goal = run.health.has_reached_goal or source.has_reached_goal()
    is_complete = has_reached_goal or clock.is_at_total
    if resumed and clock.step == engine.first_step:
        if not (is_complete or resumed.ending):
            return False  # The script has only looked at an unfinished run.
        _train_nothing(engine, resumed, settings)
        if resumed.ending:
            source.deliver(resumed)
            return True
    if engine.is_preempted or (engine.should_stop and not is_complete):
        return False
    if run.rank == 0:
        ending = Ending(
            step=clock.step,
            epochs=clock.epochs_done or clock.epoch,
            has_totals=any(settings.get(name) is not None for name in TOTALS),
            has_reached_goal=has_reached_goal,
            weights_of_step=run.host.has_weights_of_step,
        )
        delivered = source.delivered_weights() if ending.weights_of_step is None else None
        for directory in directories:
            try:
                directory.mark_ending(engine.outputs.run_id, ending, delivered)
            except Exception as error:
                where = directory.store.location()
                warn(f"could not record the end of the run in {where} ({describe(error)})")
    return True


def _train_nothing(engine: Engine, resumed: Resume, settings: Settings) -> None:
    """A loop that counts its own steps shows only now that it had none left."""
    run = engine.run
    saved = ownership.SavedRun(resumed.location, resumed.manifest, resumed.ending)

    def check() -> None:
        if differences := saved.differences(settings, with_hints=False):
            raise ownership.refusal(saved, differences)

    run.ranks.on_rank_zero(check)
    run.warn(
        f"nothing was trained: the run in {run.folder} had already ended at step "
        f"{engine.clock.step}. To train anew, pass resume=False or use another run_dir."
    )
