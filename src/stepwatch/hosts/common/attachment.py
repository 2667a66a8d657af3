"""The link between stepwatch and one trainer, across all its training and evaluation calls."""

import itertools
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from stepwatch.api.arrays import Scalar
from stepwatch.api.clock import Clock
from stepwatch.api.host import Capability, Host
from stepwatch.api.metrics import Reduce
from stepwatch.api.ranks import Ranks
from stepwatch.api.records import Row
from stepwatch.checkpoint import ownership, settings
from stepwatch.checkpoint.manager import CheckpointManager, is_wanted
from stepwatch.engine import saved_state
from stepwatch.engine.engine import Engine
from stepwatch.engine.metrics import as_numbers
from stepwatch.engine.plan import Plan
from stepwatch.hosts.common.relay import Relay
from stepwatch.run_folder import layout
from stepwatch.run_folder.writer import FolderWriter
from stepwatch.sinks.trainer_loggers import TrainerLoggers
from stepwatch.utils.errors import RunFolderError, StepwatchError
from stepwatch.utils.messages import warn
from stepwatch.utils.patches import Patches

State = dict[str, Any]

INSIDE_THE_UPDATE: tuple[Capability, ...] = (
    "statistics",
    "learning_rates",
    "updates",
    "snapshots",
    "flops",
    "reruns",
)
"""The capabilities that are missing when stepwatch cannot see inside the trainer's updates."""


class Attachment:
    """Starts an engine for each `train`, `fit` or standalone evaluation, and keeps the state.

    A launch continues the previous run if the trainer continues from the same step. Otherwise it
    starts a new run.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.engine: Engine | None = None
        self.manager: CheckpointManager | None = None
        self.relay: Relay | None = None
        self.patches = Patches()
        """`engine`, `manager`, `relay` and `patches` last for one launch."""
        self._initial_states = saved_state.save_callbacks(plan.callbacks)
        self._last_state: State | None = None
        self._rank = 0
        self._is_in_subdir = False
        self.has_trained = False
        self._early_logs: list[tuple[Mapping[str, Scalar], Reduce]] = []

    @property
    def running(self) -> Engine:
        assert self.engine is not None
        return self.engine

    def ask(self, asked: Mapping[str, Any]) -> None:
        """Record settings that the script asks for."""
        settings.ask(self.plan, asked)
        if self.engine:
            self.engine.outputs.record_launch({})

    def choose_folder(
        self,
        ranks: Ranks,
        weights_mark: object,
        look_ahead: Callable[[], dict[str, Any]] | None = None,
    ) -> None:
        """Move to the folder of the run that the settings ask for, if this one holds another."""
        if not is_wanted(self.plan):
            return
        self.plan = ownership.choose_folder(
            self.plan, ranks, weights_mark, look_ahead=look_ahead, trains_again=self.has_trained
        )

    def open_checkpoints(self, ranks: Ranks) -> CheckpointManager | None:
        """Create the checkpoint manager, or return `None` if no callback needs one."""
        self.manager = CheckpointManager(self.plan, ranks) if is_wanted(self.plan) else None
        return self.manager

    def feed_loggers(self, send: Callable[[int, dict[str, float]], None] | None) -> Relay:
        """Start passing metrics to `send(step, metrics)`, which is `None` if there is no logger."""
        sink = next((each for each in self.plan.sinks if isinstance(each, TrainerLoggers)), None)
        self.relay = Relay(self.running, sink, send)
        return self.relay

    def around_save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run one of the trainer's own saves as a pause in training."""
        with self.running.saving():
            return save(*args, **kwargs)

    def check(self, host: str, lacks: Mapping[Capability, str]) -> None:
        """Drop the default callbacks that this set-up cannot serve, and refuse any others."""
        self.plan = self.plan.served_by(host, lacks)

    def start_training(
        self, host: Host, clock: Clock, trainer_step: int, restored: State | None
    ) -> Engine:
        """Start training. `restored` is stepwatch's state from the trainer's checkpoint."""
        if restored is not None:
            saved_state.check_version(restored)
        candidates = (each for each in (restored, self._last_state) if each is not None)
        state = next((each for each in candidates if each["trainer_step"] == trainer_step), None)
        if state is None and trainer_step and host.ranks.rank == 0:
            warn(
                f"the trainer starts at step {trainer_step} with no stepwatch state, so samples, "
                "tokens and elapsed time are counted from here"
            )
        engine = self._start(host, clock, trainer_step, state)
        self.has_trained = True
        if restored is not None:
            engine.mark("checkpoint load", "checkpoint")
        return engine

    def start_evaluation(self, host: Host, trainer_step: int) -> Engine:
        """Start a standalone evaluation.

        It joins this trainer's run, if there is one, and never displaces another run in the folder.
        """
        host = replace(host, trains=False)
        state = self._last_state or self._state_left_by_workers()
        folder, subdir = self.plan.folder, None
        if state is None and host.ranks.rank == 0 and layout.holds_run(folder):
            subdir = str(layout.next_numbered(folder / layout.EVALUATIONS))
            warn(f"{folder} holds another run, so this evaluation is recorded in {subdir}")
        subdir = host.ranks.gather(subdir).get(0)
        return self._start(host, Clock(), trainer_step, state, Path(subdir) if subdir else None)

    def state(self, trainer_step: int) -> State | None:
        """Return the state to save. It includes the trainer's step, which can differ from ours."""
        return self._last_state if self.engine is None else self.running_state(trainer_step)

    def running_state(self, trainer_step: int) -> State:
        return {**self.running.state_dict(), "trainer_step": trainer_step}

    def close(self, trainer_step: int, error: BaseException | None) -> None:
        """End the launch, even if it has only partly started."""
        manager, relay, self.manager, self.relay = self.manager, self.relay, None, None
        with ExitStack() as always:  # The callbacks run in reverse order.
            always.callback(self.patches.undo)
            if manager:
                always.callback(manager.close, error)
            if self.engine:
                always.callback(self._keep_state, trainer_step)
                self.engine.close(error)
        if relay:
            relay.flush()

    def _keep_state(self, trainer_step: int) -> None:
        try:
            self._last_state = None if self._is_in_subdir else self.state(trainer_step)
        except Exception:
            self._last_state = None  # A failing `state_dict` must not hide the original exception.
        finally:
            self.engine = None

    def log(self, metrics: Mapping[str, Scalar], reduce: Reduce) -> None:
        if self.engine is not None:
            self.engine.log(metrics, reduce)
            return
        values = as_numbers(metrics, reduce)
        state = self._last_state or self._state_left_by_workers()
        if state is None:
            self._early_logs.append((values, reduce))
        elif self._rank == 0:
            self._append(state, values)

    def _append(self, state: State, values: Mapping[str, float]) -> None:
        manifest = layout.read_manifest(self.plan.folder)
        if manifest is None or manifest["run_id"] != state["run_id"]:
            raise RunFolderError(f"{self.plan.folder} no longer holds this trainer's run")
        step = state["clock"]["step"]
        writer = FolderWriter(self.plan.folder, 0, step)
        writer.write(Row(step, time.time(), values))
        writer.close()

    def _start(
        self,
        host: Host,
        clock: Clock,
        trainer_step: int,
        state: State | None,
        subdir: Path | None = None,
    ) -> Engine:
        self.check(host.name, host.lacks)
        if state is None and self._last_state is not None:
            saved_state.load_callbacks(self.plan.callbacks, self._initial_states)
        self._rank = host.ranks.rank
        self._is_in_subdir = subdir is not None
        plan = replace(self.plan, folder=subdir or self.plan.folder)
        self.engine = Engine(plan, host, clock, state, trainer_step)
        while self._early_logs:
            self.engine.log(*self._early_logs.pop(0))
        return self.engine

    def _state_left_by_workers(self) -> State | None:
        """Rebuild the state from the run folder, if spawned workers did the training."""
        try:
            manifest = layout.read_manifest(self.plan.folder)
        except RunFolderError:
            return None
        if manifest is None or manifest["starts"][-1].get("launch_id") != self.plan.launch_id:
            return None
        clock = Clock(step=manifest["starts"][-1].get("end_step", 0))
        return {
            "format_version": saved_state.STATE_VERSION,
            "run_id": manifest["run_id"],
            "clock": clock.state_dict(),
            "callbacks": {},
        }


def unused_name(run_dir: Path, clock: Clock, suffix: str) -> Path:
    """Return a path for a trainer's own checkpoint that does not overwrite an existing file."""
    stem = f"ep{clock.epoch}-ba{clock.step}"
    names = itertools.chain([stem], (f"{stem}-v{number}" for number in itertools.count(1)))
    paths = (run_dir / layout.CHECKPOINTS / f"{name}{suffix}" for name in names)
    return next(path for path in paths if not path.exists())


class Handle:
    """What `attach` returns. Use it to log your own metrics, and to detach from the trainer."""

    def __init__(self, attachment: Attachment, remove: Callable[[], None]) -> None:
        self._attachment = attachment
        self._remove: Callable[[], None] | None = remove

    @property
    def run_dir(self) -> Path:
        """The run folder, as an absolute path. It changes if training finds another run there."""
        return self._attachment.plan.folder

    def log(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        """Log your own metrics to the step in progress, or else to the last one completed.

        You can call it before, during and after training.

        Args:
            metrics: Numbers or one-element tensors by key. During an evaluation, a key without a
                `/` goes under `eval/`.
            reduce: How the ranks' values are combined, as in `Run.log`.
        """
        if self._remove is None:
            raise StepwatchError("this handle is detached")
        self._attachment.log(metrics, reduce)

    def detach(self) -> None:
        """Restore the trainer to what it was before `attach`. Raises while it is running."""
        if self._attachment.engine is not None:
            raise StepwatchError("cannot detach while the trainer is running")
        remove, self._remove = self._remove, None
        if remove:
            remove()
