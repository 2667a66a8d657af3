"""MindFormers' `TrainingStateMonitor`."""

from collections.abc import Mapping
from typing import Any

from stepwatch.api.run import Run
from stepwatch.monitors.training_state import monitor
from stepwatch.utils.errors import ArgumentError

__all__ = ["TrainingStateMonitor"]


class _WrongTypeError(ArgumentError, TypeError):
    """MindFormers raises `TypeError` for a wrong type, and `ValueError` for other mistakes."""


class TrainingStateMonitor(monitor.TrainingStateMonitor):
    """stepwatch's `TrainingStateMonitor`, with MindFormers' arguments in their old order.

    The keyword-only arguments are those that later versions of MindFormers added.

    Args:
        origin_epochs: The number of epochs to show in the log line, or `None`.
        config: What to measure and where to log it, as in MindFormers' `monitor_config`.
        per_print_times: The number of steps between two measurements, unless `config` has a
            `step_interval`.
        dataset_size: The number of steps per epoch to show in the log line.
        initial_epoch: The epochs that the log line counts as done before this launch.
        initial_step: The steps that the log line counts as done before this launch.
        global_batch_size: The samples in a step, over all ranks. With 0, they are counted.
        step_interval: The later name of `per_print_times`. If given, it overrides that argument.
        micro_batch_num: Ignored.
        tensor_model_parallel_size: Ignored.
        check_for_nan_in_loss_and_grad: Has no effect, and warns if true. Use `NonFiniteGuard`.
        use_skip_data_by_global_norm: Has no effect, and warns if true. Use `SpikeGuard`.
        embedding_size: Ignored.
        use_local_norm: Ignored.
    """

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
                run.warn(f"TrainingStateMonitor's {argument} has no effect; use {guard} instead")
        super().on_start(run)
