"""The sequence of one step. Each trainer's adapter calls it from the trainer's hooks."""

import functools
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Concatenate, ParamSpec, TypeVar

from stepwatch.api.arrays import Array, Scalar
from stepwatch.api.clock import Clock
from stepwatch.api.host import Host
from stepwatch.api.records import Row
from stepwatch.api.update import Update, is_nonfinite
from stepwatch.engine import turns
from stepwatch.engine.counting import count_by_shape
from stepwatch.engine.late_step import DeviceSkip, LateStep
from stepwatch.engine.metrics import MetricsPipeline
from stepwatch.engine.objective import ObjectiveFinder
from stepwatch.engine.outputs import Outputs
from stepwatch.engine.plan import Plan
from stepwatch.engine.requests import EvaluationInterrupt, Requests, apply_requests
from stepwatch.engine.run import EngineRun
from stepwatch.engine.shutdown import report_if_deleted
from stepwatch.engine.step_sync import Results, StepSync
from stepwatch.engine.stopwatch import Stopwatch
from stepwatch.utils.errors import StepwatchError

P = ParamSpec("P")
T = TypeVar("T")

_FIRST_STEPS = 5
"""These always wait. They create the optimizer's state, and show which buffers change."""


def _counts_as_overhead(
    method: Callable[Concatenate["StepSequence", P], T],
) -> Callable[Concatenate["StepSequence", P], T]:
    """Count a method's time towards `stepwatch/overhead_s`."""

    @functools.wraps(method)
    def timed(engine: "StepSequence", /, *args: P.args, **kwargs: P.kwargs) -> T:
        started = time.perf_counter()
        result = method(engine, *args, **kwargs)
        engine.overhead_s += time.perf_counter() - started
        return result

    return timed


class StepSequence:
    """The part of `Engine` that takes a step from its first batch to its row.

    A step is `(start_batch, adjust_loss, add_loss, end_batch)` for each micro-batch, then
    `gradients_ready`, the trainer's clipping and optimizer, `updated`, its scheduler and
    `zero_grad`, and `end_step`. These calls only observe the update. To change it, a trainer's
    adapter goes through its backend's update object. In a step with several updates, each stands
    between `begin_turn` and `end_turn`.
    """

    def __init__(
        self, plan: Plan, host: Host, clock: Clock, state: Mapping[str, Any] | None
    ) -> None:
        self.clock = clock
        self.first_step = clock.step
        self.in_step = self.in_evaluation_batch = self.closed = False
        self.applies: bool | None = None
        """Whether this step's update is to be applied. `None` until its gradients are ready."""
        self.metrics = MetricsPipeline(host.arrays, host.ranks, clock.step)
        self.stopwatch = Stopwatch(clock.elapsed_s)
        self.requests = Requests(host.ranks)
        self.outputs = Outputs(plan, host, clock, state["run_id"] if state else None)
        self.run = EngineRun(
            plan,
            host,
            clock,
            buffer=self.metrics.buffer,
            requests=self.requests,
            stopwatch=self.stopwatch,
            outputs=self.outputs,
        )
        self.hooks = self.run.hooks
        self.overhead_s = 0.0
        self._plan = plan
        self._host = host
        self._sync = StepSync(host, self.requests, self.metrics, reads_vitals=plan.reads_vitals)
        self._late: LateStep | None = None
        self._device_skip: DeviceSkip | None = None
        self._interrupt = EvaluationInterrupt(host, self.requests)
        self._buffers = host.snapshots if plan.reads_vitals else None
        self._samples = host.samples if plan.reads_vitals else None
        self._synced_elapsed_s: float | None = None
        """Set once this attempt at the step is measured."""
        self._objective = ObjectiveFinder(
            self.run, plan.objective, state and state.get("objective"), self.outputs.record_launch
        )
        self._data_wait_s: float | None = None
        self.has_changed_weights = False
        """Whether the latest step that got as far as its update has let the optimizer step."""
        self._epoch_counted = self._has_offered_gradients = False

    @property
    def should_stop(self) -> bool:
        return not self.in_step and self.run.is_stopping

    @property
    def is_updated(self) -> bool | Array:
        """Like `has_changed_weights`, but a boolean on the device if that has the last word."""
        is_skipped = self._late.is_skipped if self._late else None
        return self.has_changed_weights if is_skipped is None else ~is_skipped

    @property
    def is_evaluating(self) -> bool:
        return self.run.stage != "train"

    @property
    def is_rerunning(self) -> bool:
        return self.run.update.attempt > 1 and self.in_step and not self.is_evaluating

    def fetch(self, batches: Iterator[T], end: T) -> T:
        """Return the next batch, or `end` if there is none, and count the time as data wait."""
        self.stopwatch.enter("data")
        started = time.perf_counter()
        batch = next(batches, end)
        self.waited_for_data(time.perf_counter() - started)
        return batch

    def waited_for_data(self, seconds: float | None) -> None:
        """Add to the step's data wait. `None` discards the wait so far, as after a data replay."""
        self._data_wait_s = None if seconds is None else (self._data_wait_s or 0.0) + seconds

    @_counts_as_overhead
    def start_batch(self, batch: Any, *, after_forward: bool = False) -> None:
        self.in_evaluation_batch, self._has_offered_gradients = self.is_evaluating, False
        if self.is_rerunning:
            self.stopwatch.enter("forward")
            self.hooks.call_in_rerun("on_batch_start", batch)
            return
        if not self.is_evaluating:
            self.run.step_starts_after_forward = after_forward
            self._ensure_step()
            self._sync.add_counts(self.run.count(batch))
            if self._samples:
                self._samples.add(batch, self.clock.batch_in_epoch, self.run.rows)
            self.clock.batch_in_epoch += 1
            self.run.update.micro_batches += 1
        self.stopwatch.enter("forward")
        self.hooks.call("on_batch_start", batch)

    @_counts_as_overhead
    def count_prepared(self, batch: Any) -> None:
        """Take what is unknown about this micro-batch from what the trainer has made of it."""
        if not (self.is_rerunning or self.is_evaluating):
            self._sync.fill_last_counts(count_by_shape(batch))

    def adjust_loss(self, loss: Array) -> Array:
        return self.hooks.replace_loss(loss)

    def weigh_loss(self, weight: Scalar) -> None:
        """The trainer multiplies this rank's loss by `weight`, for its share of all labels."""
        self.run.update.local_weight = weight

    @_counts_as_overhead
    def add_loss(self, loss: Array) -> None:
        self._sync.add_loss(loss)

    @_counts_as_overhead
    def end_batch(self, *, was_trained_on: bool = True) -> None:
        self.in_evaluation_batch = False
        self.stopwatch.enter("between")
        if self.is_rerunning:
            self.hooks.call_in_rerun("on_batch_end")
            return
        if not was_trained_on:
            self._sync.drop_last_counts()
        self.hooks.call("on_batch_end")
        if self.is_evaluating:
            self._interrupt.after_batch()

    def forget_batches(self) -> None:
        """Discard this step's micro-batches so far, because the trainer restarts the step."""
        if self.in_step:
            self._sync.reset()
            self.run.update.micro_batches = 0
            if self._samples:
                self._samples.start_step(was_sound=False)

    def cancel_empty_step(self) -> None:
        """Cancel the step in progress if the loop has not trained on any of its batches."""
        if self.in_step and self._sync.is_empty and not self.run.update.turns:
            self.in_step = False
            self.run.step = self.clock.step
            if self._samples:
                self._samples.start_step(was_sound=False)

    def begin_turn(self, optimizer: int | None) -> None:
        """The next update is that of one of the optimizers, or with `None` of all."""
        self._ensure_step()
        turns.begin(self.run, optimizer)

    def offer_gradients(self, optimizer: int | None) -> None:
        """Call `on_gradients` ahead of `gradients_ready`, because the loop is about to clip."""
        if self.hooks.listens("on_gradients"):
            self.begin_turn(optimizer)
            self.hooks.call("on_gradients")
            self._has_offered_gradients = True

    def end_turn(self) -> None:
        """End an update, and leave the step open for another."""
        turns.end(self.run)
        self.applies = None
        self._sync.forget_loss()
        self.stopwatch.enter("between")

    @_counts_as_overhead
    def measure(self, loss_divisor: int) -> None:
        """The first half of `gradients_ready`, after which `begin_rerun` is still possible."""
        self._measure(loss_divisor)

    def begin_rerun(self) -> None:
        self.run.update.attempt += 1
        self._synced_elapsed_s = None
        self._sync.forget_loss()
        if self._buffers:
            self._buffers.put_back_running_statistics()

    @_counts_as_overhead
    def gradients_ready(
        self, *, loss_divisor: int = 1, ends_epoch: bool = False, device: DeviceSkip | None = None
    ) -> bool:
        """The gradients are reduced, unscaled and not clipped. Returns whether to apply them.

        The step's loss is the sum of what `add_loss` was given, over `loss_divisor`. Further calls
        in the same step only return the decision. With `device`, the step's results may come late.
        """
        if self.applies is not None:
            return self.applies
        if device and not ends_epoch and self._go_on_without_results(device, loss_divisor):
            self.applies = self.has_changed_weights = True
            return True
        elapsed_s = self._measure(loss_divisor)
        update, self._synced_elapsed_s = self.run.update, None
        if not update.turns:
            update.data_wait_s, self._data_wait_s = self._data_wait_s, None
            if ends_epoch:
                self.clock.finish_epoch()
                self._epoch_counted = True
            self.clock.advance(update.samples, update.tokens, elapsed_s)
        self._objective.step_is_measured()
        self.hooks.call("on_before_update")
        update.skipped = self.requests.take("skip") is not None
        self.applies = not update.skipped
        self.has_changed_weights = self.applies and not self._is_known_to_overflow()
        if self.has_changed_weights:
            self.hooks.call("on_before_optimizer")
        return self.applies

    @_counts_as_overhead
    def updated(self) -> None:
        if self.applies and self.has_changed_weights:
            self.hooks.call("on_after_update")

    def end_step(self) -> bool:
        """Return whether the run has rolled back."""
        self._finish_step()
        self.run.log({"stepwatch/overhead_s": max(self.overhead_s, 0.0)})
        self.overhead_s = 0.0
        rolls_back = "rollback" in self.requests.agreed
        self._act_on_requests()
        if self.should_stop or self.clock.progress == 1:
            self.stopwatch.enter("idle")
        return rolls_back

    def catch_up(self, *, alone: bool = False) -> None:
        """Wait for the last step's results, if they are late, and call its hooks.

        Call it on all ranks, or after an error with `alone`, which uses no collective.
        """
        late, run = self._late, self.run
        if late is None or not late.has_ended:
            return
        self._late, next_skip = None, self.requests.take("skip")
        if alone:
            self.metrics.stop_reducing()
        with late.shown(alone=alone):
            update, elapsed_s = run.update, self._receive(late.results)
            run.clock.advance(update.samples, update.tokens, elapsed_s)
            self.clock.correct(run.clock.latest)
            self._objective.step_is_measured()
            self.hooks.call_some("on_before_update", late.late)
            vitals = update.vitals
            is_bad = vitals is not None and any(map(is_nonfinite, vitals[:2]))
            update.skipped = is_bad and late.is_skipped is not None
            if (reason := self.requests.take("skip")) and not update.skipped:
                run.warn(f"a step was not skipped ({reason}): results_needed let it go ahead")
            run.clock.step += 1
            self._report_step(late.late)
        if next_skip is not None:
            self.requests.add("skip", next_skip, unanimous=True)
        if self.in_step:
            self.metrics.start_step(self.clock.step + 1)

    # Internals

    def _measure(self, loss_divisor: int) -> float:
        if self._synced_elapsed_s is None:
            self._synced_elapsed_s = self._receive(self._send(loss_divisor))
            self.stopwatch.enter("optimizer")
            self.hooks.call("on_attempt")
        return self._synced_elapsed_s

    def _send(self, loss_divisor: int) -> Results:
        self._ensure_step()
        self.catch_up()
        was_offered, self._has_offered_gradients = self._has_offered_gradients, False
        if not was_offered:
            self.hooks.call("on_gradients")
        self.stopwatch.enter("sync")
        results = self._sync.send(self.run.update, loss_divisor, self.stopwatch.elapsed_s)
        self.overhead_s -= self._sync.unavoidable_s
        return results

    def _receive(self, results: Results) -> float:
        started = time.perf_counter()
        results.counts()
        if self.in_step:  # The wait for the device is no overhead of ours.
            self.overhead_s -= time.perf_counter() - started
        return results.receive(self.run.host.statistics)

    def _go_on_without_results(self, device: DeviceSkip, loss_divisor: int) -> bool:
        """Return false if something needs this step's results before the update."""
        self._ensure_step()
        self.catch_up()
        run, is_early = self.run, self.clock.step < self.first_step + _FIRST_STEPS
        if is_early or not self._plan.reads_vitals or "skip" in self.requests.agreed:
            return False
        answers = self.hooks.results_needed()
        skips = answers is not None and "later, with nonfinite skipped" in answers.values()
        if answers is None or (skips and not device.is_possible):
            return False
        results, self._device_skip = self._send(loss_divisor), device
        skips &= bool(results.on_device)  # Without a loss and gradients, nothing can be bad.
        is_skipped = device.skip_unless_finite(results.on_device) if skips else None
        run.update.data_wait_s, self._data_wait_s = self._data_wait_s, None
        self._late = LateStep(run, results, answers, is_skipped)
        self.clock.advance(None, None, self.clock.elapsed_s)
        self.clock.complete = self._late.reading
        self.stopwatch.enter("optimizer")
        return True

    def _end_device_skip(self) -> None:
        device, self._device_skip = self._device_skip, None
        if device:
            device.end_step()

    def _ensure_step(self) -> None:
        if self.in_step:
            return
        if self.closed:
            raise StepwatchError("this run is closed")
        self.in_step = True
        self.run.step = self.clock.step + 1
        self.run.update = Update()
        self._sync.reset()
        if self._late is None:
            self.metrics.start_step(self.run.step)
        if not self.run.step_starts_after_forward:
            self._keep_running_statistics()
        self.hooks.call("on_step_start")

    def _keep_running_statistics(self) -> None:
        if self._buffers:
            self._buffers.keep_running_statistics()

    def _is_known_to_overflow(self) -> bool:
        """Finding out may wait for the device, so it is done only if a hook depends on it."""
        precision, statistics, listens = (
            self._host.precision,
            self._host.statistics,
            self.hooks.listens,
        )
        if not (precision and precision.scales_loss):
            return False
        if vitals := self.run.update.vitals:
            return is_nonfinite(vitals.grad_norm)
        is_asked = listens("on_after_update") or listens("on_before_optimizer")
        norm = statistics.get("grad_norm") if statistics and is_asked else None
        return norm is not None and is_nonfinite(float(norm.total))

    @_counts_as_overhead
    def _finish_step(self) -> None:
        run, update, late = self.run, self.run.update, self._late
        if update.turns:
            turns.sum_up(run)
        update.duration_s = self.stopwatch.lap()
        self.clock.step += 1
        self.in_step = False
        self.applies = None
        self.stopwatch.enter("between")
        condition = late.is_skipped if late else None
        if self._buffers and (update.skipped or condition is not None):
            self._buffers.put_back_running_statistics(condition)
        if run.step_starts_after_forward and not update.skipped:
            self._keep_running_statistics()
        if late is None:
            self._report_step()
            return
        self._end_device_skip()
        late.end()
        if self._samples:
            self._samples.start_step(was_sound=False)
        self.hooks.call_some("on_step_end", late.on_time)

    def _report_step(self, callbacks: Collection[object] | None = None) -> None:
        run, update = self.run, self.run.update
        if update.loss is not None:
            run.log({"train/loss": update.loss}, reduce="none")
        elif not update.turns or any(each.loss is None for each in update.turns):
            run.warn("train/loss is not logged for steps whose loss stepwatch did not receive")
        run.log({"guard/skipped": float(update.skipped)}, reduce="none")
        if callbacks is None:
            self.hooks.call("on_step_end")
        else:
            self.hooks.call_some("on_step_end", callbacks)
        if self._samples and run.host.samples:
            run.host.samples.start_step(was_sound=not update.skipped)
        self._deliver(self.metrics.end_step(run.step))
        self.outputs.write_checks()
        report_if_deleted(run, self.outputs)

    def _act_on_requests(self) -> None:
        if self.requests.agreed and not self.in_step:
            apply_requests(self.requests, self.run, self.hooks)

    def _deliver(self, rows: list[Row], *, notify: bool = True) -> None:
        """Write rows and pass them to `on_row`. With `notify`, pass them to `on_metrics` too."""
        local = self.metrics.buffer.local_keys
        for row in rows:  # Write all rows first, in case a callback raises.
            self.outputs.write(row, local)
        for step, logged_at, metrics in rows:
            if self.hooks.listens("on_row"):
                self.hooks.call("on_row", Row(step, logged_at, MappingProxyType(metrics)))
            if local and self.run.world_size > 1:  # `on_metrics` is the same on every rank.
                metrics = {key: value for key, value in metrics.items() if key not in local}
            if metrics and notify:
                self._objective.metrics_arrive(metrics)
                self.hooks.call("on_metrics", step, MappingProxyType(metrics))
