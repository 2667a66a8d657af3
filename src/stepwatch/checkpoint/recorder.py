"""Collects each step's batch checksum, loss, norm and learning rates, without a further wait."""

from collections.abc import Callable
from typing import Any

from stepwatch.api.arrays import Scalar
from stepwatch.api.callback import Callback, read_only
from stepwatch.api.run import Run
from stepwatch.checkpoint.step_log import StepRecord, noise_floor


class StepRecorder(Callback):
    """The base of the callbacks that need a `StepRecord` of each step."""

    def __init__(self, batch_checksum: Callable[[Any], Scalar | None]) -> None:
        self._batch_checksum = batch_checksum
        self._checksums: dict[int, list[Callable[[], list[float]]]] = {}
        """By step, since one step's results may come after the next one's batches."""
        self._rates: list[Scalar | None] = []
        self._pending: Callable[[], StepRecord] | None = None

    @property
    def is_recording(self) -> bool:
        return True

    def receive(self, run: Run, record: StepRecord) -> None:
        raise NotImplementedError

    def on_batch_start(self, run: Run, batch: Any) -> None:
        if self.is_recording and run.stage == "train":
            # A trainer that runs out of memory starts the step again.
            copies, arrays = self._checksums.setdefault(run.step, []), run.host.arrays
            del copies[run.update.micro_batches - 1 :]
            if arrays.is_array(checksum := self._batch_checksum(batch)):
                copies.append(arrays.fetch([arrays.hold(checksum)]))
            elif checksum is not None:
                copies.append([checksum].copy)

    @read_only
    def on_before_update(self, run: Run) -> None:
        if self.is_recording and (rates := run.host.learning_rates):
            arrays = run.host.arrays
            self._rates = [arrays.hold(r) if arrays.is_array(r) else r for r in rates.current()]

    def on_step_end(self, run: Run) -> None:
        self.flush(run)
        if not self.is_recording:
            self._checksums.clear()
        else:
            self._pending = self._start_copy(run)
            # Reading the vitals has waited for the device already. Otherwise read a step later.
            if run.update.vitals or run.host.device.name is None:
                self.flush(run)

    def flush(self, run: Run) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self.receive(run, pending())

    def _start_copy(self, run: Run) -> Callable[[], StepRecord]:
        arrays, update, step = run.host.arrays, run.update, run.step
        checksums = self._checksums.pop(step, [])
        values = [update.loss, update.vitals and update.vitals.grad_norm, *self._rates]
        held = [arrays.hold(each) for each in values if arrays.is_array(each)]
        wait = arrays.fetch(held) if held else list

        def finish() -> StepRecord:
            read = iter(wait())
            loss, norm, *rates = (
                next(read) if arrays.is_array(each) else None if each is None else float(each)
                for each in values
            )
            batch = sum(wait_for()[0] for wait_for in checksums) if checksums else None
            return StepRecord(step, batch, loss, norm, rates)

        return finish


def noise_floor_of(run: Run) -> float:
    device, precision = run.host.device.name, run.host.precision
    return noise_floor(device, precision.compute_dtype() if device and precision else None)
