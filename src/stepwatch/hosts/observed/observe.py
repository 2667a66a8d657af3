"""`observe`, and the handle that it returns."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from torch import nn

from stepwatch.api.arrays import Scalar
from stepwatch.api.callback import Callback
from stepwatch.api.clock import Clock, Stage, evaluation_stage
from stepwatch.api.metrics import Reduce
from stepwatch.api.sink import Sink
from stepwatch.config.loading import ConfigSource
from stepwatch.config.planning import make_plan
from stepwatch.hosts.common.prepared import plain_scheduler
from stepwatch.hosts.common.training import Trained, as_list, checked_count
from stepwatch.hosts.observed.adapter import ObservedRun, Stopped
from stepwatch.hosts.observed.calls import ModelCalls
from stepwatch.utils.errors import StepwatchError


class Observer:
    """What `observe` returns. The run ends with `close`, a `with` block or the program."""

    def __init__(self, running: ObservedRun) -> None:
        self._running = running

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._running.close(error)
        return isinstance(error, Stopped)

    @property
    def clock(self) -> Clock:
        """The run's counters. `observer.clock.step` is the number of completed steps."""
        return self._running.engine.clock

    @property
    def run_dir(self) -> Path:
        """The run folder, as an absolute path."""
        return self._running.plan.folder

    @property
    def should_stop(self) -> bool:
        """Whether all ranks have agreed to stop. A loop that reads this must leave by itself."""
        self._running.stops_itself = True
        return self._running.engine.run.is_stopping

    def log(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        """Log your own metrics to the step in progress, or else to the last one completed.

        Args:
            metrics: Numbers or one-element tensors by key. Inside `evaluating()`, a key without a
                `/` goes under `eval/`.
            reduce: How the ranks' values are combined, as in `Run.log`.
        """
        self._open().engine.log(metrics, reduce)

    def evaluating(self, stage: Stage = "validation") -> AbstractContextManager[None]:
        """Return a context manager for an evaluation, whose metrics the checks and stoppers get.

        All ranks must enter it. It does not call `model.eval()` or turn gradients off.

        Args:
            stage: `validation`, `test` or `predict`.
        """
        return self._open().evaluating(evaluation_stage(stage))

    def close(self) -> None:
        """End the run, and remove all that it has installed. All ranks must call it, or none."""
        self._running.close()

    def _open(self) -> ObservedRun:
        if self._running.engine.closed:
            raise StepwatchError("this observer is closed; call observe() again for another run")
        return self._running


def observe(
    model: nn.Module,
    optimizer: Any,
    *,
    scheduler: Any = None,
    loader: Any = None,
    total_steps: int | None = None,
    data_parallel_size: int | None = None,
    callbacks: Sequence[Callback] | None = None,
    config: ConfigSource | None = None,
    defaults: bool = True,
    sinks: Sequence[Sink] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    run_name: str | None = None,
    resume: bool = True,
    objective: str = "auto",
) -> Observer:
    """Watch a training loop that stays as it is. Call it on all ranks, just before the loop.

    The loop keeps its own accumulation, scaler, clipping and `zero_grad`. Checkpoints, preemption
    and reruns need the position in the data, and so `Watch`.

    Args:
        model: The module as you call it, with any wrapper, or a DeepSpeed engine. Put several
            models into an `nn.ModuleDict`.
        optimizer: An optimizer, or a list of optimizers that step together or in turn. Accelerate
            or Fabric may have prepared them.
        scheduler: A learning rate scheduler, or a list of them, which the loop goes on stepping.
            If one has `total_steps`, as `OneCycleLR` does, that is the length of the run.
        loader: The training loader. With it, stepwatch also gets the epochs, the wait for data and
            the indices of suspect samples. Without it, a batch is what the model is called with.
        total_steps: The length of the run in updates, for the ETA. It does not end the loop.
        data_parallel_size: The number of ranks that see different data, as in `Watch`.
        callbacks: Callbacks to run in addition to `defaults()`. A callback of the same class as a
            default one replaces it.
        config: More callbacks and sinks, as the path of a YAML file or a mapping with the same
            content.
        defaults: If false, the default callbacks are not added. The two default guards stay if you
            pass a `Rollback`, which depends on them.
        sinks: Where to send metrics, incidents and files, instead of the console. The run folder
            is always written.
        run_dir: The run folder. By default `runs/<run_name>`.
        run_name: The run's name. By default the name of the script.
        resume: Has no effect. An observed run starts at step 1, and moves an earlier one aside.
        objective: `supervised`, `reinforcement` or `adversarial`. Only under `supervised` does a
            rising loss mean a worse model. With `auto`, stepwatch recognizes it from the run.

    Returns:
        An `Observer`, to log your own metrics, to mark evaluations and to end the run.
    """
    plan = make_plan(
        callbacks=callbacks,
        config=config,
        defaults=defaults,
        sinks=sinks,
        run_dir=run_dir,
        run_name=run_name,
        resume=resume,
        objective=objective,
    )
    for name, count in (("total_steps", total_steps), ("data_parallel_size", data_parallel_size)):
        if count is not None:
            checked_count(name, count)
    # Accelerate steps a prepared scheduler once for each rank, so its total is no length.
    plain = (each for each in as_list(scheduler) if plain_scheduler(each) is each)
    totals = [each.total_steps for each in plain if type(getattr(each, "total_steps", None)) is int]
    running = ObservedRun(
        plan,
        Trained(model, optimizer),
        loader=loader,
        total_steps=total_steps or max(totals, default=None),
        data_parallel_size=data_parallel_size,
    )
    return Observer(running)


def observe_found(
    model: nn.Module,
    optimizers: Sequence[Any],
    calls: ModelCalls | None,
    *,
    config: ConfigSource | None,
    run_dir: str | None,
    run_name: str | None = None,
) -> ObservedRun:
    """`observe` for `stepwatch run`, whose `calls` has seen the first forward pass."""
    plan = make_plan(
        callbacks=None,
        config=config,
        defaults=True,
        sinks=None,
        run_dir=run_dir,
        run_name=run_name,
        resume=True,
        objective="auto",
    )
    return ObservedRun(plan, Trained(model, optimizers), calls=calls)
