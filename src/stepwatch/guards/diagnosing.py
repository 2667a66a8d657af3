"""What `SpikeGuard` and `NonFiniteGuard` share: the record of steps, and keeping a bad batch."""

from collections.abc import Sequence
from typing import Any

from stepwatch.api.advice import SHOW_BATCH
from stepwatch.api.callback import Callback
from stepwatch.api.run import Run
from stepwatch.diagnosis.recorder import Recorder
from stepwatch.guards.episodes import Episodes
from stepwatch.utils.errors import describe

_MAX_BATCHES_KEPT = 10


class DiagnosingGuard(Callback):
    """Feeds the run's `Recorder`. A subclass calls `_begin` in `on_start`.

    Optimizers that step in turn each have their own record and episodes. Optimizers that step
    together count as optimizer 0.
    """

    def _begin(
        self, run: Run, kind: str, action: str, *, keeps_batch: bool, shows_text: bool
    ) -> None:
        self._kind, self._episode_action = kind, action
        self._all_episodes: dict[int, Episodes] = {}
        self._recorder = Recorder.of(run)
        """That of optimizer 0, which also looks at the forward passes."""
        self._recorder.shows_text &= shows_text
        self._keeps_batch = keeps_batch
        self._batches: list[Any] = []
        self._batches_kept = 0

    def on_stage_start(self, run: Run) -> None:
        if run.stage != "train":
            self._recorder.evaluation_starts(run)

    def on_step_start(self, run: Run) -> None:
        self._batches.clear()
        if not run.step_starts_after_forward:
            self._recorder.before_forward(run)

    def on_batch_start(self, run: Run, batch: Any) -> None:
        if self._keeps_batch and run.stage == "train":
            self._batches.append(run.host.arrays.copy(batch))

    def _must_see_step(self, run: Run) -> bool:
        """Whether the step's batches or a closer look would be gone a step later."""
        return self._keeps_batch or self._recorder.may_look(run)

    def _episodes_of(self, run: Run) -> Episodes:
        """Return those of the optimizer whose turn it is."""
        turn = run.update.optimizer
        if (episodes := self._all_episodes.get(turn or 0)) is None:
            episodes = self._all_episodes[turn or 0] = Episodes(self._kind, self._episode_action)
        episodes.optimizer = turn
        return episodes

    def _end(self, run: Run) -> None:
        """Report what is open, and let go of the run, so that the guard can be pickled."""
        for episodes in vars(self).pop("_all_episodes", {}).values():
            episodes.close(run)
        vars(self).pop("_recorder", None)
        self._batches = []

    def _keep_batches(self, run: Run, kind: str, ranks: Sequence[int]) -> list[str]:
        """Save the step's micro-batches on `ranks`, and return the files. Call on all ranks."""
        self._batches_kept += 1
        if not self._keeps_batch or self._batches_kept > _MAX_BATCHES_KEPT:
            return []
        name = f"{kind}/step{run.step}-rank{run.rank}.pt"
        path = run.artifacts.folder / name
        written = None
        if all(batch is None for batch in self._batches):
            run.warn(f"keep_batch cannot save the batch: {SHOW_BATCH}")
        elif run.rank in ranks:
            try:
                with run.artifacts.creating(name) as staged:
                    run.host.arrays.save(self._batches, staged)
                written = str(path)
            except Exception as error:
                run.warn(f"could not keep a batch in {path.parent} ({describe(error)})")
        return list(run.ranks.gather(written).values())
