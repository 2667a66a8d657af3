"""`Watch`: stepwatch for a training loop of your own."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar, get_args

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from stepwatch.api.callback import Callback
from stepwatch.api.clock import Clock, Stage
from stepwatch.api.host import Scalar
from stepwatch.api.metrics import Reduce
from stepwatch.api.sink import Sink
from stepwatch.config.loading import ConfigSource
from stepwatch.config.planning import make_plan
from stepwatch.engine import saved_state
from stepwatch.hosts.loop.adapter import LoopRun
from stepwatch.hosts.loop.batches import TrainingBatches, evaluation_batches
from stepwatch.hosts.loop.support import NAME, Setup, checked_count, lacks
from stepwatch.utils.errors import ConfigError, StepwatchError, unknown

T = TypeVar("T")


class Watch:
    """Runs the update of a plain PyTorch loop, and the callbacks around it.

    ```python
    with sw.Watch(model, optimizer, clip_norm=1.0) as watch:
        for x, y in watch.batches(loader, epochs=3):
            watch.backward(loss_fn(model(x), y))
            watch.step()
    ```
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        scheduler: Any = None,
        scaler: GradScaler | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        state: Mapping[str, Any] | None = None,
        total_steps: int | None = None,
        data_parallel_size: int | None = None,
        callbacks: Sequence[Callback] | None = None,
        config: ConfigSource | None = None,
        defaults: bool = True,
        sinks: Sequence[Sink] | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        run_name: str | None = None,
        resume: bool = True,
    ) -> None:
        self._setup = Setup(
            model,
            optimizer,
            scheduler=scheduler,
            scaler=scaler,
            clip_norm=clip_norm,
            accumulate=accumulate,
            state=state,
        )
        self._plan = make_plan(
            callbacks=callbacks,
            config=config,
            defaults=defaults,
            sinks=sinks,
            run_dir=run_dir,
            run_name=run_name,
            resume=resume,
        ).served_by(NAME, lacks(self._setup))
        self._total_steps = (
            None if total_steps is None else checked_count("total_steps", total_steps)
        )
        self.clock = Clock(total_steps=self._total_steps)
        if data_parallel_size is not None:
            checked_count("data_parallel_size", data_parallel_size)
        self._data_parallel_size = data_parallel_size
        self._loaded: Mapping[str, Any] | None = None
        self._started: LoopRun | None = None

    def __enter__(self) -> Self:
        self._running()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._started is not None:
            self._started.close(error)

    @property
    def run_dir(self) -> Path:
        return self._plan.folder

    @property
    def should_stop(self) -> bool:
        """Whether all ranks have agreed to stop, or `total_steps` is reached."""
        total = self.clock.total_steps
        is_agreed = self._started is not None and self._started.engine.should_stop
        return is_agreed or (total is not None and self.clock.step >= total)

    def batches(
        self, loader: Iterable[T], *, epochs: int | None = None, steps: int | None = None
    ) -> Iterator[T]:
        """The loader's batches, until the run has `epochs` epochs or `steps` updates in all.

        With neither, one pass. Inside `evaluating()`, a pass of at most `steps` batches.
        """
        running = self._running()
        if epochs is not None:
            epochs = checked_count("epochs", epochs, 0)
        if steps is not None:
            steps = checked_count("steps", steps, 0)
        if running.engine.is_evaluating:
            return evaluation_batches(running.engine, loader, steps)
        return TrainingBatches(running, loader, steps=steps).passes(epochs, self._total_steps)

    def backward(self, loss: Tensor, *, batch: Any = None, **options: Any) -> None:
        """Run backward on one micro-batch's loss. `options` go to `Tensor.backward`.

        A loop that does without `batches()` passes `batch`, to have its samples and tokens counted.
        """
        steps = self._training("backward").steps
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ConfigError(f"watch.backward() takes a loss tensor of one element, got {got}")
        starts_batch = not steps.in_batch
        if starts_batch:
            steps.start_batch(batch, is_late=True)
        steps.backward(loss, options)
        if starts_batch:
            steps.end_batch()

    def step(self) -> None:
        """Unscale, clip, step the optimizers and schedulers, and clear the gradients.

        With `accumulate=N`, that happens on every Nth call and on an epoch's last.
        """
        self._training("step").step()

    def log(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        """Record numbers or one-element tensors, for the step in progress or just completed."""
        self._running().engine.log(metrics, reduce)

    def evaluating(self, stage: Stage = "validation") -> AbstractContextManager[None]:
        """A pause that is not training time, entered by all ranks. It leaves the model's mode."""
        stages = [each for each in get_args(Stage) if each != "train"]
        if stage not in stages:
            raise ConfigError(unknown("stage", stage, stages))
        return self._running().evaluating(stage)

    def saving(self) -> AbstractContextManager[None]:
        """A pause for writing your own checkpoint, entered by all ranks."""
        return self._running().engine.saving()

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint of your own: all but the model, optimizers, schedulers and scaler."""
        if self._started is None:
            raise StepwatchError("there is no state before the run has started")
        extras = {name: value.state_dict() for name, value in self._setup.state.items()}
        return {
            "format_version": saved_state.STATE_VERSION,
            **vars(self._started.saving.rank_state()),
            "state": extras,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()` instead of a checkpoint. Call it before the `with` block."""
        if self._started is not None:
            raise StepwatchError("call load_state_dict() before entering the Watch")
        saved_state.check_version(state)
        for name, value in self._setup.state.items():
            if name not in state["state"]:
                raise StepwatchError(f"the saved state has no {name!r}, which state= names")
            value.load_state_dict(state["state"][name])
        self._loaded = state
        saved_state.load_clock(self.clock, state["run"])

    def close(self) -> None:
        """End the run. Leaving the `with` block does it too."""
        self.__exit__(None, None, None)

    def _training(self, method: str) -> LoopRun:
        running = self._running()
        if running.engine.is_evaluating:
            raise StepwatchError(f"watch.{method}() cannot be called inside watch.evaluating()")
        return running

    def _running(self) -> LoopRun:
        if self._started is None:
            self._started = LoopRun(
                self._plan,
                self._setup,
                self.clock,
                loaded=self._loaded,
                data_parallel_size=self._data_parallel_size,
            )
        if self._started.engine.closed:
            raise StepwatchError("this Watch is closed; make a new one for another run")
        self._started.tidy_after_break()
        return self._started
