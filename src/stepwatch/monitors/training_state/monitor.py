"""`TrainingStateMonitor`: each rank's own gradients and loss, the weights, and Adam's state."""

import itertools
import re
from typing import Annotated

import pydantic

from stepwatch.api.callback import read_only
from stepwatch.api.metrics import Reduce
from stepwatch.api.optimization import Statistic
from stepwatch.api.records import Row
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.monitors.forward_watcher import ForwardWatcher, inspector_of
from stepwatch.monitors.targets import select_names
from stepwatch.monitors.training_state.config import StateConfig, built_from_mapping
from stepwatch.monitors.training_state.log_lines import LogLines
from stepwatch.sinks.tensorboard import TensorBoard
from stepwatch.sinks.trainer_loggers import TrainerLoggers
from stepwatch.utils.configurable import WHOLE, Count

_NonNegative = Annotated[int, pydantic.Field(ge=0), WHOLE]
_LOCAL = frozenset({"local_norm", "device_local_norm", "local_loss"})
_HIDDEN_EXPERTS = {"full": r"/expert_(max|min|mean)$", "statistics": r"/expert_\d+$"}


class TrainingStateMonitor(ForwardWatcher):
    """Logs each rank's own gradient norms and loss, and norms of the weights and Adam's moments.

    It also logs update ratios and stable ranks. Nothing is measured until `config` turns it on. The
    keys and the log lines are those of MindFormers.
    """

    needs = ("statistics", "inspector")

    config: Annotated[StateConfig | None, built_from_mapping(StateConfig)] = None
    """What to measure and where to send it: a mapping with the keys of `StateConfig`, as in
    MindFormers' `monitor_config`."""
    per_print_times: When = 1
    """The steps to measure: a number of steps, a time string or a schedule. A `step_interval` in
    `config` overrides it."""
    origin_epochs: Count | None = None
    """The total number of epochs to show in log lines. By default it comes from the trainer."""
    dataset_size: Count | None = None
    """The number of steps per epoch to show in log lines. By default it comes from the trainer."""
    initial_epoch: _NonNegative = 0
    """The number of epochs that log lines count as done before this launch. It does not change the
    step that metrics are logged to."""
    initial_step: _NonNegative = 0
    """The number of steps that log lines count as done before this launch. Unless it is 0, it
    overrides `initial_epoch`."""
    global_batch_size: _NonNegative | None = None
    """The number of samples in a step over all ranks, for `throughput_linearity`. By default, or
    with 0, they are counted."""

    def on_start(self, run: Run) -> None:
        config = self.config or StateConfig()
        self._config = config = config if config.monitor_on else StateConfig(monitor_on=False)
        self._outputs = outputs = config.outputs()
        self._is_due = False
        names = inspector_of(run).parameter_names(trainable=False)
        self._names = select_names("parameter", names, config.target, config.invert)
        self._matrices = select_names("parameter", names, config.stable_rank_config.target, False)
        for message in config.warnings():
            run.warn(f"TrainingStateMonitor's {message}")
        if config.monitor_on and not (outputs or config.print_struct):
            run.warn("TrainingStateMonitor measures nothing, since its config sets no *_format")
        charted = {group for group, where in outputs.items() if "tensorboard" in where}
        logged = {group for group, where in outputs.items() if "log" in where}
        for sink in run.sinks:
            if isinstance(sink, TensorBoard | TrainerLoggers):
                run.withhold(outputs.keys() - charted, sink)
        if charted - logged and not any(isinstance(sink, TensorBoard) for sink in run.sinks):
            run.warn("this run has no TensorBoard sink, so TrainingStateMonitor prints its metrics")
            logged |= charted
        self._lines = LogLines(
            run,
            logged & _LOCAL if run.rank else logged,
            epochs=self.origin_epochs,
            steps_per_epoch=self.dataset_size,
            initial_epoch=self.initial_epoch,
            initial_step=self.initial_step,
        )

    def on_row(self, run: Run, row: Row) -> None:
        self._lines.print(row)

    def on_stage_start(self, run: Run) -> None:
        if run.stage == "train" and self._config.print_struct:
            if run.rank == 0:
                print(*inspector_of(run).parameter_names(trainable=True), sep="\n", flush=True)
            run.request_stop("print_struct has listed the trainable parameters", unanimous=True)
        super().on_stage_start(run)

    @read_only
    def on_before_update(self, run: Run) -> None:
        if not self._is_due or run.update.turns:
            return
        if self._wants_local_norms:
            self._log_local_norms(run)
        if "local_loss" in self._outputs and run.update.local_loss is not None:
            run.log({"local_loss": run.update.local_loss / run.update.local_weight}, reduce="local")
        if "updates" not in run.host.lacks:
            self._keep_weights(run)

    def on_step_end(self, run: Run) -> None:
        is_due, self._is_due = self._is_due, False
        self._lines.record_position(run)
        if is_due:
            self._log_state(run)
        if "weight_stable_rank" in self._outputs:
            self._log_stable_ranks(run)
        super().on_step_end(run)

    @property
    def _wants_local_norms(self) -> bool:
        return "local_norm" in self._outputs or "device_local_norm" in self._outputs

    def _attach_if_due(self, run: Run) -> None:
        if self._outputs and run.due_next(self._config.step_interval or self.per_print_times):
            self._is_due = True
            if self._wants_local_norms and run.world_size > 1:
                inspector_of(run).watch_local_gradients()
            if "updates" in run.host.lacks:  # This trainer reports an update only afterwards.
                self._keep_weights(run)

    def _keep_weights(self, run: Run) -> None:
        if "update_ratio" in self._outputs:
            inspector_of(run).keep_weights(self, self._names)

    def _log_local_norms(self, run: Run) -> None:
        if run.world_size == 1:
            norms = run.statistic("grad_norm")
        else:
            norms = inspector_of(run).local_gradient_norms()
        if norms is None:
            run.warn_here(
                "local norms are not logged where they cannot be measured: under FSDP1, in a "
                "compiled FSDP2 model, and in the first step that reduces gradients more than once"
            )
            return
        weight = run.update.local_weight
        norms = Statistic(norms.names, norms.values / weight, norms.total / weight)
        if "device_local_norm" in self._outputs:
            run.log({"device_local_norm": norms.total}, reduce="local")
        if "local_norm" in self._outputs:
            chosen = [name in self._names for name in norms.names]
            _log_where(run, "local_norm", norms, chosen, "local")

    def _log_state(self, run: Run) -> None:
        inspector, outputs = inspector_of(run), self._outputs
        if "weight_norm" in outputs and (norms := inspector.weight_norms(self._names)):
            run.log({"weight_norm": norms.statistic.total}, reduce=norms.reduce)
        for moment in ("m", "v") if "adam_m_norm" in outputs else ():
            if norms := inspector.moment_norms(self._names, moment):
                run.log_each(f"adam_{moment}_norm", norms.statistic, reduce=norms.reduce)
            elif not run.update.skipped:
                run.warn("adam_m_norm and adam_v_norm are not logged: no Adam state was found")
        if "update_ratio" in outputs and (ratios := inspector.update_ratios(self)):
            run.log_each("update_ratio", ratios)
        baseline, update = self._config.throughput_baseline, run.update
        if baseline and (samples := self.global_batch_size or update.samples) and update.duration_s:
            per_device = samples / run.world_size / update.duration_s
            run.log({"throughput_linearity": per_device / baseline})
        elif baseline:
            run.warn(
                "throughput_linearity is not logged: give TrainingStateMonitor a global_batch_size"
            )

    def _log_stable_ranks(self, run: Run) -> None:
        config = self._config.stable_rank_config
        if not run.due(config.step_interval):
            return
        found = inspector_of(run).stable_ranks(self._matrices, config.power_iteration_num)
        if found is None:
            run.warn("the stable rank is not logged: none of the targeted parameters is a matrix")
            return
        hidden = _HIDDEN_EXPERTS.get(config.moe_show_mode)
        shown = [not (hidden and re.search(hidden, name)) for name in found[0].names]
        for group, statistic in zip(
            ("weight_eigenvalue", "weight_stable_rank"), found, strict=True
        ):
            _log_where(run, group, statistic, shown, "none")


def _log_where(
    run: Run, group: str, statistic: Statistic, mask: list[bool], reduce: Reduce
) -> None:
    """Log the entries that `mask` selects. It uses slices, because an index tensor would sync."""
    start = 0
    for is_chosen, members in itertools.groupby(mask):
        end = start + len(list(members))
        if is_chosen:
            part = Statistic(statistic.names[start:end], statistic.values[start:end], None)
            run.log_each(group, part, reduce=reduce)
        start = end
