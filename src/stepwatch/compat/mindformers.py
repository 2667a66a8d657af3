"""MindFormers' `TrainingStateMonitor`."""

from collections.abc import Mapping
from typing import Any

from stepwatch.api.run import Run
from stepwatch.monitors.training_state import monitor
from stepwatch.utils.errors import ArgumentError

__all__ = ["TrainingStateMonitor"]


class _WrongTypeError(ArgumentError, TypeError):
    """MindFormers raises a `TypeError` for these, and a `ValueError` for other faults."""


class TrainingStateMonitor(monitor.TrainingStateMonitor):
    """Ours, with the arguments in the old order, and those that later versions added."""

    def __init__(
        self,
        origin_epochs: int | None,
        config: Mapping[str, Any] | None = None,
        per_print_times: int = 1,
        dataset_size: int | None = None,
        initial_epoch: int = 0,
        initial_step: int = 0,
        global_batch_size: int = 0,
        *,
        step_interval: int | None = None,
        micro_batch_num: int = 0,
        tensor_model_parallel_size: int = 0,
        check_for_nan_in_loss_and_grad: bool = False,
        use_skip_data_by_global_norm: bool = False,
        embedding_size: int = 4096,
        use_local_norm: bool = False,
    ) -> None:
        try:
            super().__init__(
                config,  # type: ignore[arg-type]
                per_print_times if step_interval is None else step_interval,
                origin_epochs,
                dataset_size,
                initial_epoch,
                initial_step,
                global_batch_size,
            )
        except ArgumentError as error:
            if any(
                each.message.startswith(("should be a ", "should be an "))
                for each in error.problems
            ):
                raise _WrongTypeError(error.problems, error.owner) from None
            raise
        self.check_for_nan_in_loss_and_grad = check_for_nan_in_loss_and_grad
        self.use_skip_data_by_global_norm = use_skip_data_by_global_norm

    def on_start(self, run: Run) -> None:
        for argument, guard in (
            ("check_for_nan_in_loss_and_grad", "NonFiniteGuard"),
            ("use_skip_data_by_global_norm", "SpikeGuard"),
        ):
            if getattr(self, argument):
                run.warn(f"TrainingStateMonitor's {argument} has no effect: {guard} does that")
        super().on_start(run)
