"""The sequence of a run around its steps: the start, stages, epochs, saves and the end."""

import atexit
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from stepwatch.api.arrays import Scalar
from stepwatch.api.clock import Clock, Stage
from stepwatch.api.host import Host
from stepwatch.api.metrics import Reduce, evaluation_key
from stepwatch.engine import saved_state
from stepwatch.engine.plan import Plan
from stepwatch.engine.shutdown import close_run, uncaught_exception
from stepwatch.engine.step_sequence import StepSequence


class Engine(StepSequence):
    """One launch of one run, on one rank. Building it starts the run, and `close` ends it."""

    def __init__(
        self,
        plan: Plan,
        host: Host,
        clock: Clock,
        state: Mapping[str, Any] | None,
        unwatched_steps: int = 0,
    ) -> None:
        """Without a saved `state`, the clock starts at `unwatched_steps`."""
        plan.before_start(host.ranks)
        if state is None:
            clock.begin_at(unwatched_steps)
        else:
            saved_state.check_version(state)
            saved_state.load_clock(clock, state)
            saved_state.load_callbacks(plan.callbacks, state["callbacks"])
        super().__init__(plan, host, clock, state)
        self._stages: list[Stage] = []
        self._is_preemption_reported = False
        if self.hooks.listens("on_phase"):
            self.stopwatch.listener = functools.partial(self.hooks.call, "on_phase")
        atexit.register(self._close_at_exit)
        try:
            self.hooks.start()
        except BaseException as error:
            self.close(error)
            raise

    @property
    def is_preempted(self) -> bool:
        return "preemption" in self.requests.agreed

    def log(self, metrics: Mapping[str, Scalar], reduce: Reduce = "mean") -> None:
        """Log the user's metrics. In an evaluation, a key without a `/` goes under `eval/`."""
        if self.is_evaluating:
            metrics = {
                key if "/" in str(key) else evaluation_key(key, self.run.stage): value
                for key, value in metrics.items()
            }
        self.run.log(metrics, reduce=reduce)

    def mark(self, name: str, topic: str | None = None) -> None:
        self.hooks.call("on_mark", name, topic)

    # The clock

    def set_totals(self, *, steps: int | None, epochs: int | None) -> None:
        self.clock.total_steps, self.clock.total_epochs = steps, epochs

    def set_epoch_length(self, batches: int | None) -> None:
        self.clock.batches_per_epoch = batches

    def seek(self, *, epoch: int, batch_in_epoch: int) -> None:
        """Follow the trainer's own position in the data."""
        self.clock.epoch, self.clock.batch_in_epoch = epoch, batch_in_epoch

    # Stages and epochs

    def start_stage(self, stage: Stage) -> None:
        if stage != "train":
            self.stopwatch.pause("evaluation")
            self._drain(self.clock.step)
            self._interrupt.begin(is_possible=bool(self._stages) and not self.in_step)
        self._stages.append(stage)
        self._enter(stage)
        self.hooks.call("on_stage_start")
        if stage == "train":
            self._keep_running_statistics()
            if self._plan.reads_vitals:
                self._objective.watch_for_rollouts()
            self.stopwatch.lap()

    def end_stage(self) -> None:
        self._drain(self.clock.step)
        self.hooks.call("on_stage_end")
        with self.stopwatch.paused():
            self._leave_stage()
            self._agree_between_steps()

    @contextmanager
    def stage(self, stage: Stage) -> Iterator[None]:
        """Run a stage. On an exception, leave it without calling a hook or a collective."""
        self.start_stage(stage)
        try:
            yield
        except BaseException:
            if not self.closed:
                self._leave_stage()
            raise
        self.end_stage()

    def _leave_stage(self) -> None:
        if self._stages.pop() != "train":
            self.stopwatch.resume()
        self._enter(self._stages[-1] if self._stages else "train")

    def expect_evaluation_batches(self, count: float | None) -> None:
        """Set the evaluation's length, so that a preemption can interrupt it. On all ranks."""
        self._interrupt.expect(count)

    def start_epoch(self) -> None:
        self.catch_up()
        self._epoch_counted = False
        self.hooks.call("on_epoch_start")

    def end_epoch(self) -> None:
        self.catch_up()
        if not self._epoch_counted:
            self.clock.finish_epoch()
            self._epoch_counted = True
        self.stopwatch.enter("idle")
        self.hooks.call("on_epoch_end")
        self._act_on_requests()

    # Saving and closing

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Wrap every save in this, on all ranks. It pauses the step timer and flushes the rows."""
        with self.stopwatch.paused("saving"):
            self.catch_up()
            self.run.log({"stepwatch/saving": 1.0}, reduce="none")
            self._drain(self.clock.step)
            self.hooks.call("on_save")
            yield

    def preempted(self, folder: str) -> None:
        """Call on all ranks after a preemption's last commit. A callback may exit the process."""
        if self._is_preemption_reported:
            return
        self._is_preemption_reported = True
        self.hooks.call("on_preempted", folder)
        if self.run.exits:
            codes, actions = zip(*self.run.exits, strict=True)
            self.close()
            for after_close in filter(None, actions):
                after_close()
            self._host.ranks.barrier()  # A launcher kills the other ranks when one exits.
            raise SystemExit(codes[0])

    def state_dict(self) -> dict[str, Any]:
        if self.run.world_size == 1 and not self.hooks.current:  # Rank 0 may be asked alone.
            self.catch_up()
        clock = self.clock.state_dict()
        if self.in_step:  # A resume repeats the unfinished step's batches.
            clock["batch_in_epoch"] = max(
                0, clock["batch_in_epoch"] - self.run.update.micro_batches
            )
        return {
            "format_version": saved_state.STATE_VERSION,
            "run_id": self.outputs.run_id,
            "clock": clock,
            "objective": self._objective.clue and list(self._objective.clue),
            "callbacks": saved_state.save_callbacks(self._plan.callbacks),
        }

    def close(self, error: BaseException | None = None) -> None:
        """End the run. After an `error` this uses no collective and raises nothing of its own."""
        if self.closed:
            return
        self.closed = True
        atexit.unregister(self._close_at_exit)
        self.run.error = error
        self.stopwatch.pause()
        self._end_device_skip()
        close_run(
            self.run,
            end_stages=self._end_stages,
            flush_unreduced=self._flush_unreduced,
            outputs=self.outputs,
            agreed=self.requests.agreed,
        )

    def _close_at_exit(self) -> None:
        self.close(uncaught_exception() or SystemExit())

    def _end_stages(self) -> None:
        if not self._host.ranks.is_connected:
            self.run.warn(
                "the process group was destroyed before the run was closed, so its last rows "
                "hold rank 0's values. Destroy it after the `with` block."
            )
            return
        while self._stages:
            self.end_stage()
        self._drain(self.clock.step + 1)

    # Internals

    def _enter(self, stage: Stage) -> None:
        self.run.stage = stage
        self.run.step = self.clock.step + (self.in_step and stage == "train")

    def _agree_between_steps(self) -> None:
        if self.run.world_size > 1:
            self.requests.receive_votes(self._host.ranks.sum(self.requests.votes()))
        self._act_on_requests()

    def _drain(self, through_step: int) -> None:
        """Deliver all rows up to a step, and wait until they are written. Call on all ranks."""
        self.catch_up()
        self._deliver(self.metrics.drain(through_step))
        self.outputs.flush()

    def _flush_unreduced(self, notify: bool) -> None:
        with suppress(RuntimeError):  # The device may have failed.
            self.catch_up(alone=True)
        self.clock.complete = None
        # Include the next step, which may have logged metrics before it was interrupted.
        self._deliver(self.metrics.drain_unreduced(self.clock.step + 1), notify=notify)
