"""llm-compressor's callbacks for the Hugging Face Trainer."""

from typing import Any

from stepwatch.api.callback import Callback
from stepwatch.api.run import Run
from stepwatch.compression.callback import Compression
from stepwatch.compression.half_precision import DisableHalfPrecision
from stepwatch.compression.quantization.recognition import any_fake_quantizes

__all__ = ["DisableHalfPrecisionCallback", "TrainingLoopCallbacks"]


class TrainingLoopCallbacks(Callback):
    """Finds the run's `Compression`, or warns if there is none. `Compression` does the work.

    Args:
        trainer: The trainer. It is stored as `self.trainer`.
        *args: Ignored.
        **kwargs: Ignored.

    Attributes:
        compression: The run's `Compression`, once the run has started.
    """

    def __init__(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self.trainer = trainer
        self.compression: Compression | None = None

    def on_start(self, run: Run) -> None:
        self.compression = next((c for c in run.callbacks if isinstance(c, Compression)), None)
        if self.compression is None:
            run.warn(
                "TrainingLoopCallbacks finds no Compression in this run, so nothing is compressed. "
                "Add stepwatch.Compression(recipe) to the callbacks."
            )


class DisableHalfPrecisionCallback(DisableHalfPrecision):
    """A `DisableHalfPrecision` with llm-compressor's constructor and `qat_active()`.

    Args:
        trainer: The trainer whose `model` is inspected by `qat_active()`.
        *args: Ignored.
        **kwargs: Ignored.
    """

    def __init__(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.trainer = trainer
        self.on_begin_called = False

    def qat_active(self) -> bool:
        """Return whether any layer of the trainer's model uses fake quantization."""
        return any_fake_quantizes(self.trainer.model.modules())

    def on_start(self, run: Run) -> None:
        self.on_begin_called |= run.is_training
        super().on_start(run)
