"""What a step was trained on. Callbacks reach it as `run.host.samples`."""

from typing import Any, NamedTuple, Protocol


class Sample(NamedTuple):
    """A row of one of this rank's micro-batches. `None` means unknown.

    Attributes:
        micro_batch: The micro-batch's number in the step, from 0.
        row: The row in the micro-batch, from 0.
        key: The sample's index in the loader's data set.
        place: How many samples this rank had read in the epoch before this one.
        gradient: The size of the loss's gradient for this row, over that of a usual row.
        input_size: The row's largest float input, over that of a usual row of the batch.
        nonfinite_input: Whether the row's inputs contain a NaN, or an Inf that few rows have.
        base_key: If the loader's data set is a `Subset`, the index in the data set behind it.
    """

    micro_batch: int
    row: int
    key: int | None
    place: int | None
    gradient: float | None
    input_size: float | None
    nonfinite_input: bool
    base_key: int | None = None


class Rows(NamedTuple):
    """This rank's rows in the current step.

    Attributes:
        samples: One entry for each row.
        unmatched: The data set indices of batches whose rows cannot be matched to them, because
            the collator packs, drops or sorts samples.
        usual_peak: The highest `gradient` that a recent step usually had, or `None`.
        full_size: The rows that the step would have if all its batches were full, or `None`.
        keeps_order: Whether the collator is one that is known to keep the samples' order.
    """

    samples: list[Sample]
    unmatched: list[int]
    usual_peak: float | None
    full_size: int | None = None
    keeps_order: bool = True


class Samples(Protocol):
    """Tells which samples are in the current step, and how much each adds to its gradient.

    It records only if a callback has `"vitals"` in its `needs`. No method uses a collective.
    """

    def rows(self) -> Rows:
        """Return this rank's rows. Call it in `on_before_update`. It waits for the device."""

    def text(self, sample: Sample) -> str | None:
        """Return a row's decoded tokens, or `None` if the trainer has no tokenizer.

        Args:
            sample: One of the current step's `rows()`.
        """

    def start_step(self, *, was_sound: bool) -> None:
        """Forget the last step's batches. Only the engine calls this.

        Args:
            was_sound: Whether the last step's rows may count as usual ones.
        """

    def add(self, batch: Any, number: int, size: Any) -> None:
        """Note a micro-batch. Only the engine calls this.

        Args:
            batch: The micro-batch.
            number: Its position in the epoch, from 0.
            size: Its number of samples, or `None`.
        """
