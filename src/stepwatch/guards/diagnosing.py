"""What `SpikeGuard` and `NonFiniteGuard` share: the record of steps, and keeping a bad batch."""

from collections.abc import Sequence
from typing import Any

from stepwatch.api.callback import Callback
from stepwatch.api.run import Run
from stepwatch.diagnosis.recorder import Recorder
from stepwatch.utils.errors import describe

_MAX_BATCHES_KEPT = 10


class DiagnosingGuard(Callback):
    """Feeds the run's `Recorder`. A subclass calls `_begin` in `on_start`."""

    def _begin(self, run: Run, *, keeps_batch: bool, shows_text: bool) -> None:
        self._recorder = Recorder.of(run)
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

    def _end(self) -> None:
        """Let go of the run, so that the guard can be pickled between launches."""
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
            run.warn("keep_batch cannot save the batch: pass the batch to watch.backward()")
        elif run.rank in ranks:
            try:
                with run.artifacts.creating(name) as staged:
                    run.host.arrays.save(self._batches, staged)
                written = str(path)
            except Exception as error:
                run.warn(f"could not keep a batch in {path.parent} ({describe(error)})")
        return list(run.ranks.gather(written).values())
