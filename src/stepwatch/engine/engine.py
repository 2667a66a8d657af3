"""The order of a run and of a step, written once. Hosts call these methods from their hooks."""

import atexit
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from stepwatch.api.clock import Clock, Stage
from stepwatch.api.host import Array, Host, Scalar
from stepwatch.api.metrics import Reduce, evaluation_key
from stepwatch.api.run import Run
from stepwatch.engine import saved_state
from stepwatch.engine.delivery import Delivery
from stepwatch.engine.dispatch import Dispatcher
from stepwatch.engine.metrics import MetricsPipeline
from stepwatch.engine.outputs import Outputs
from stepwatch.engine.plan import Plan
from stepwatch.engine.requests import Interruption, Requests
from stepwatch.engine.shutdown import cause_of_exit, close_run
from stepwatch.engine.step_sync import Tally, Update, overflowed
from stepwatch.engine.stopwatch import Stopwatch
from stepwatch.utils.errors import StepwatchError

P = ParamSpec("P")
T = TypeVar("T")


def _metered(
    method: Callable[Concatenate["Engine", P], T],
) -> Callable[Concatenate["Engine", P], T]:
    """Count a method's time towards `stepwatch/overhead_s`."""

    @functools.wraps(method)
    def metered(engine: "Engine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        started = time.perf_counter()
        result = method(engine, *args, **kwargs)
        engine._overhead_s += time.perf_counter() - started
        return result

    return metered


class Engine:
    """One start of one run, on one rank. Building it starts the run; `close` ends it.

    A step is `(start_batch, adjust_loss, end_batch)` for each micro-batch, then `gradients_ready`,
    the host's clipping and optimizer, `updated`, its scheduler and `zero_grad`, and `end_step`.
    """

    def __init__(
        self, plan: Plan, host: Host, clock: Clock, state: Mapping[str, Any] | None
    ) -> None:
        plan.before_start(host.ranks)
        if state is not None:
            saved_state.check_version(state)
            clock.load_state_dict(state["clock"])
            saved_state.load_callbacks(plan.callbacks, state["callbacks"])
        self.clock = clock
        self.first_step = clock.step
        self.in_step = self.in_evaluation_batch = False
        self.closed = False
        self.metrics = MetricsPipeline(host.arrays, host.ranks, clock.step)
        self.stopwatch = Stopwatch(clock.elapsed_s)
        self._plan = plan
        self._host = host
        self._requests = Requests(host.ranks)
        self.outputs = Outputs(plan, host, clock, state["run_id"] if state else None)
        self.run = Run(
            name=plan.name,
            folder=plan.folder,
            host=host,
            callbacks=plan.callbacks,
            clock=clock,
            buffer=self.metrics.buffer,
            requests=self._requests,
            stopwatch=self.stopwatch,
            outputs=self.outputs,
        )
        self.hooks = Dispatcher(plan.callbacks, self.run)
        self._delivery = Delivery(self.metrics, self.outputs, self.hooks, host.ranks.world_size)
        self._interruption = Interruption(host, self._requests)
        self._stages: list[Stage] = []
        self._tally = Tally(host)
        self._data_wait_s: float | None = None
        self._overhead_s = 0.0
        self._epoch_counted = False
        self._applies = False
        atexit.register(self._close_at_exit)
        try:
            self.hooks.start()
        except BaseException as error:
            self.close(error)
            raise

    @property
    def should_stop(self) -> bool:
        return not self.in_step and self.run.is_stopping

    @property
    def is_preempted(self) -> bool:
        return "preemption" in self._requests.agreed

    @property
    def is_evaluating(self) -> bool:
        return self.run.stage != "train"

    def log(self, metrics: Mapping[str, Scalar], reduce: Reduce = "mean") -> None:
        """The user's own metrics. In an evaluation, a key with no group goes under `eval/`."""
        if self.is_evaluating:
            metrics = {
                key if "/" in str(key) else evaluation_key(key, self.run.stage): value
                for key, value in metrics.items()
            }
        self.run.log(metrics, reduce=reduce)

    def mark(self, name: str, topic: str | None = None) -> None:
        self.hooks.call("_on_mark", name, topic)

    # Stages and epochs

    def start_stage(self, stage: Stage) -> None:
        if stage != "train":
            self.stopwatch.pause("evaluation")
            self._delivery.drain(self.clock.step)
            self._interruption.begin(is_possible=bool(self._stages) and not self.in_step)
        self._stages.append(stage)
        self._enter(stage)
        self.hooks.call("on_stage_start")
        if stage == "train":
            self._keep_running_statistics()
            self.stopwatch.lap()

    def end_stage(self) -> None:
        self._delivery.drain(self.clock.step)
        self.hooks.call("on_stage_end")
        with self.stopwatch.paused():
            self._leave_stage()
            self._agree_between_steps()

    @contextmanager
    def stage(self, stage: Stage) -> Iterator[None]:
        """An exception leaves the stage with no hook and no collective."""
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
        """On all ranks. Lets a preemption interrupt an evaluation on several."""
        self._interruption.expect(count)

    def start_epoch(self) -> None:
        self._epoch_counted = False
        self.hooks.call("on_epoch_start")

    def end_epoch(self) -> None:
        if not self._epoch_counted:
            self.clock.finish_epoch()
            self._epoch_counted = True
        self.stopwatch.enter("idle")
        self.hooks.call("on_epoch_end")
        self._act_on_requests()

    # One step

    def fetch(self, batches: Iterator[T], end: T) -> T:
        """The next batch or `end`, timed as a wait for data."""
        self.stopwatch.enter("data")
        started = time.perf_counter()
        batch = next(batches, end)
        self.waited_for_data(time.perf_counter() - started)
        return batch

    def waited_for_data(self, seconds: float | None) -> None:
        """`None` takes back the waits so far, which were a replay's."""
        self._data_wait_s = None if seconds is None else (self._data_wait_s or 0.0) + seconds

    @_metered
    def start_batch(self, batch: Any) -> None:
        self.in_evaluation_batch = self.is_evaluating
        if not self.is_evaluating:
            self._ensure_step()
            self.clock.batch_in_epoch += 1
            self.run.update.micro_batches += 1
            self._tally.add_counts(self.run._counter.count(batch))
        self.stopwatch.enter("forward")
        self._call_for_batch("on_batch_start", batch)

    def adjust_loss(self, loss: Array) -> Array:
        replaced = self._call_for_batch("on_loss", loss)
        return loss if replaced is None else replaced

    @_metered
    def add_loss(self, loss: Array) -> None:
        self._tally.add_loss(loss)

    @_metered
    def end_batch(self, *, was_trained_on: bool = True) -> None:
        self.in_evaluation_batch = False
        self.stopwatch.enter("between")
        if not was_trained_on:
            self._tally.drop_last_counts()
        self._call_for_batch("on_batch_end")
        if self.is_evaluating:
            self._interruption.after_batch()

    def forget_batches(self) -> None:
        """The step's micro-batches so far have come to nothing, and the host starts over."""
        if self.in_step:
            self._tally, self.run.update.micro_batches = Tally(self._host), 0

    def cancel_empty_step(self) -> None:
        """The loop went on to something else before training on any of this step's batches."""
        if self.in_step and self._tally.is_empty:
            self.in_step = False
            self.run.step = self.clock.step

    @_metered
    def gradients_ready(self, *, loss_divisor: int = 1, ends_epoch: bool = False) -> bool:
        """Gradients are reduced, unscaled and not clipped. Returns whether to apply them.

        The step's loss is the sum of what `add_loss` was given, over `loss_divisor`.
        """
        self._ensure_step()
        run, update = self.run, self.run.update
        update.data_wait_s, self._data_wait_s = self._data_wait_s, None
        self.hooks.call("on_gradients")
        self.stopwatch.enter("sync")
        elapsed_s = self._tally.settle(
            update,
            loss_divisor,
            elapsed_s=self.stopwatch.elapsed_s,
            requests=self._requests,
            metrics=self.metrics,
            wants_vitals=run.health.is_followed,
        )
        self._overhead_s -= self._tally.hosts_own_s
        self.stopwatch.enter("optimizer")
        if ends_epoch:
            self.clock.finish_epoch()
            self._epoch_counted = True
        self.clock.advance(update.samples, update.tokens, elapsed_s)

        run._statistics_ready = True
        self.hooks.call("on_before_update")
        update.skipped = self._requests.take("skip") is not None
        # Finding an overflow may cost a host read, so only for a callback that needs the answer.
        is_asked = self.hooks.listens("on_after_update")
        self._applies = not update.skipped and not (is_asked and overflowed(update, self._host))
        run._statistics_ready = False
        if self._applies:
            self.hooks.call("_on_apply")
        return not update.skipped

    @_metered
    def updated(self) -> None:
        if self._applies:
            self.hooks.call("on_after_update")

    def end_step(self) -> None:
        self._finish_step()
        self._act_on_requests()
        if self.should_stop or self.clock.progress == 1:
            self.stopwatch.enter("idle")

    # Saving and closing

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Around every save, on all ranks. It is not training time, and no row is left behind."""
        with self.stopwatch.paused("saving"):
            self.run.log({"stepwatch/saving": 1.0}, reduce="none")
            self._delivery.drain(self.clock.step)
            self.hooks.call("on_save")
            yield

    def state_dict(self) -> dict[str, Any]:
        clock = self.clock.state_dict()
        if self.in_step:  # The unfinished step's batches will come again.
            clock["batch_in_epoch"] = max(
                0, clock["batch_in_epoch"] - self.run.update.micro_batches
            )
        return {
            "format_version": saved_state.STATE_VERSION,
            "run_id": self.outputs.run_id,
            "clock": clock,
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
        close_run(
            self.run,
            self._wind_down,
            hooks=self.hooks,
            delivery=self._delivery,
            outputs=self.outputs,
            agreed=self._requests.agreed,
        )

    def _close_at_exit(self) -> None:
        self.close(cause_of_exit())

    def _wind_down(self) -> None:
        if not self._host.ranks.is_connected:
            self.run.warn(
                "the process group was destroyed before the run was closed, so its last rows "
                "hold rank 0's values. Destroy it after the `with` block."
            )
            return
        while self._stages:
            self.end_stage()
        self._delivery.drain(self.clock.step + 1)

    # The parts

    def _enter(self, stage: Stage) -> None:
        self.run.stage = stage
        self.run.step = self.clock.step + (self.in_step and stage == "train")

    def _ensure_step(self) -> None:
        if self.in_step:
            return
        if self.closed:
            raise StepwatchError("this run is closed")
        self.in_step = True
        self.run.step = self.clock.step + 1
        self.run.update = Update()
        self._tally = Tally(self._host)
        self.metrics.start_step(self.run.step)
        if not self.run.hears_of_batches_late:
            self._keep_running_statistics()
        self.hooks.call("on_step_start")

    def _keep_running_statistics(self) -> None:
        if self.run.health.is_followed and self._host.snapshots:
            self._host.snapshots.keep_running_statistics()

    def _call_for_batch(self, hook: str, *args: Any) -> Any:
        if not self.hooks.listens(hook):
            return None
        self.run._repeats_step = self.is_evaluating or self.run.update.micro_batches > 1
        try:
            if hook == "on_loss":
                return self.hooks.replace_loss(*args)
            self.hooks.call(hook, *args)
            return None
        finally:
            self.run._repeats_step = False

    def _finish_step(self) -> None:
        started = time.perf_counter()
        run, update = self.run, self.run.update
        update.duration_s = self.stopwatch.lap()
        self.clock.step += 1
        self.in_step = False
        self.stopwatch.enter("between")
        if update.skipped and run.health.is_followed and self._host.snapshots:
            self._host.snapshots.put_back_running_statistics()
        elif self.run.hears_of_batches_late:
            self._keep_running_statistics()
        if update.loss is None:
            run.warn("train/loss is left out of steps whose loss the host did not see")
        else:
            run.log({"train/loss": update.loss}, reduce="none")
        run.log({"guard/skipped": float(update.skipped)}, reduce="none")
        self.hooks.call("on_step_end")
        self._delivery.end_step(run.step)
        run.log({"stepwatch/overhead_s": self._overhead_s + time.perf_counter() - started})
        self._overhead_s = 0.0

    def _agree_between_steps(self) -> None:
        if self.run.world_size > 1:
            self._requests.settle(self._host.ranks.sum(self._requests.votes()))
        self._act_on_requests()

    def _act_on_requests(self) -> None:
        if self._requests.agreed and not self.in_step:
            act_on_requests(self.run, self.hooks, self._requests)


def act_on_requests(run: Run, hooks: Dispatcher, requests: Requests) -> None:
    """A rollback comes first, so that a save stores what it restored."""
    if (reason := requests.take("rollback")) is not None:
        if not hooks.listens("on_rollback"):
            run.warn("a rollback was requested, but no callback has an on_rollback hook")
        run.health.rollback_reason = reason
        with run.stopwatch.paused():
            hooks.call("on_rollback")
    if requests.take("save") is not None and run.may_save:
        if run.host.checkpoints:
            run.host.checkpoints.save()
        else:
            run.warn(f"a save was requested, but {run.host.name} cannot save here")
