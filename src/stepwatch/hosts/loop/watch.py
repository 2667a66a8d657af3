"""`Watch`: stepwatch for a training loop of your own."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from stepwatch.api.arrays import Scalar
from stepwatch.api.callback import Callback
from stepwatch.api.clock import Clock, Stage, evaluation_stage
from stepwatch.api.metrics import Reduce
from stepwatch.api.sink import Sink
from stepwatch.backends.torch.state import data_settings
from stepwatch.config.loading import ConfigSource
from stepwatch.config.planning import make_plan
from stepwatch.engine import saved_state
from stepwatch.hosts.common.prepared import plain_loader, plain_optimizer
from stepwatch.hosts.common.training import checked_count
from stepwatch.hosts.loop.adapter import LoopRun
from stepwatch.hosts.loop.batches import TrainingBatches, evaluation_batches
from stepwatch.hosts.loop.support import NAME, Setup
from stepwatch.utils.errors import ConfigError, StepwatchError

T = TypeVar("T")


class Watch:
    """Adds stepwatch to your own PyTorch loop, and runs everything from backward to `zero_grad`.

    ```python
    with sw.Watch(model, optimizer, clip_norm=1.0) as watch:
        for x, y in watch.batches(loader, epochs=3):
            watch.backward(loss_fn(model(x), y))
            watch.step()
    ```

    Args:
        model: The module as you call it, including any DDP, FSDP or `torch.compile` wrapper, or a
            DeepSpeed engine. Put several models into an `nn.ModuleDict`.
        optimizer: An optimizer, or a list of optimizers. They step together, unless you name one in
            `backward` and `step`.
        scheduler: A learning rate scheduler, or a list of them. Each is stepped after every update,
            even a skipped or overflowed one. Step a `ReduceLROnPlateau` yourself instead, and pass
            it in `state`.
        scaler: A `GradScaler`, for fp16 training. It also works with fused optimizers.
        clip_norm: The global norm to clip the optimizers' gradients to, bit for bit as
            `clip_grad_norm_` does. `None` turns clipping off.
        accumulate: The number of micro-batches per update. Call `backward` and `step` for each.
        defer_reduction: Whether the ranks reduce gradients only in an update's last micro-batch.
            By default DDP does and FSDP does not, since every rank would hold the whole gradient.
            Under Accelerate, the default follows its `sync_each_batch`.
        accelerator: The `Accelerator` that has prepared the objects. Its scaler and accumulation
            are used.
        fabric: The `Fabric` that has set the objects up. Its scaler is used.
        state: More objects for checkpoints and rollback snapshots, by name, such as `{"ema": ema}`.
            Each needs `state_dict()` and `load_state_dict()`.
        total_steps: The length of the run in updates, for a loop that does not pass `steps` to
            `batches()`.
        data_parallel_size: The number of ranks that see different data, for counting samples and
            tokens. By default it comes from the DDP or FSDP wrapper or the device mesh. Set it
            where that is wrong, as with context parallelism.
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
        resume: Whether to continue from the newest valid stepwatch checkpoint. If false, an earlier
            run in the folder is moved aside.
        objective: `supervised`, `reinforcement` or `adversarial`. Only under `supervised` does a
            rising loss mean a worse model. With `auto`, stepwatch recognizes it from the run.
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
        defer_reduction: bool | None = None,
        accelerator: Any = None,
        fabric: Any = None,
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
        objective: str = "auto",
    ) -> None:
        self._setup = Setup(
            model,
            optimizer,
            scheduler=scheduler,
            scaler=scaler,
            clip_norm=clip_norm,
            accumulate=accumulate,
            state=state,
            accelerator=accelerator,
            fabric=fabric,
            defer_reduction=defer_reduction,
        )
        self._plan = make_plan(
            callbacks=callbacks,
            config=config,
            defaults=defaults,
            sinks=sinks,
            run_dir=run_dir,
            run_name=run_name,
            resume=resume,
            objective=objective,
        ).served_by(NAME, self._setup.lacks)
        self._total_steps = (
            None if total_steps is None else checked_count("total_steps", total_steps)
        )
        self._clock = Clock(total_steps=self._total_steps)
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
    def clock(self) -> Clock:
        """The run's counters. `watch.clock.step` is the number of completed updates."""
        if self._started is not None:
            self._started.knows_its_place = self._started.has_read_clock = True
        return self._clock

    @property
    def run_dir(self) -> Path:
        """The run folder, as an absolute path. It changes if the run finds another one there."""
        return (self._started.plan if self._started else self._plan).folder

    @property
    def should_stop(self) -> bool:
        """Whether all ranks have agreed to stop, or `total_steps` is reached."""
        if self._started is not None:
            self._started.end_turns()
        total = self.clock.total_steps
        is_agreed = self._started is not None and self._started.engine.should_stop
        return is_agreed or (total is not None and self.clock.step >= total)

    def batches(
        self, loader: Iterable[T], *, epochs: int | None = None, steps: int | None = None
    ) -> Iterator[T]:
        """Yield a loader's batches until the run reaches a total or the ranks agree to stop.

        It counts samples, tokens and the wait for data, restores the position in the data after a
        resume, and calls `set_epoch` on the loader, its dataset and its samplers. With neither
        `epochs` nor `steps`, it makes one pass and does not call `set_epoch`. Inside
        `evaluating()`, it makes one pass that calls the batch hooks and counts nothing.

        Args:
            loader: A `DataLoader` or any other iterable of batches.
            epochs: The total number of epochs, including those of earlier calls and launches.
            steps: The total number of updates, counted in the same way. Inside `evaluating()`, the
                largest number of batches to yield.
        """
        running = self._running()
        if epochs is not None:
            epochs = checked_count("epochs", epochs, 0)
        if steps is not None:
            steps = checked_count("steps", steps, 0)
        if running.engine.is_evaluating:
            return evaluation_batches(running.engine, loader, steps)
        if not running.has_seen_data:
            totals = {"total_steps": self._total_steps if steps is None else steps}
            data = {
                **data_settings.of_loader(plain_loader(loader)),
                **totals,
                "total_epochs": epochs,
            }
            if not running.is_run_for(data):
                running = self._start(data)
        running.note_total(epochs)
        return TrainingBatches(running, loader, steps=steps).passes(epochs, self._total_steps)

    def backward(
        self, loss: Tensor, *, batch: Any = None, optimizer: Optimizer | None = None, **options: Any
    ) -> None:
        """Run the backward pass for one micro-batch, scaling the loss if there is a scaler.

        Several losses for one micro-batch add up. `train/loss` is the mean over micro-batches and
        ranks.

        Args:
            loss: A tensor with one element. Do not divide it for accumulation.
            batch: The micro-batch, to count its samples and tokens in a loop without `batches()`.
            optimizer: For optimizers that step in turn, the one whose loss this is. The other
                optimizers' parameters get no gradient from it.
            **options: Arguments for `Tensor.backward`, such as `retain_graph`.
        """
        running = self._training("backward")
        running.training_begins()
        if self._setup.pipeline:
            raise ConfigError("in a pipeline, schedule.step() replaces watch.backward()")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ConfigError(f"watch.backward() takes a loss tensor of one element, got {got}")
        running.steps.backward(loss, batch, self._turn_of(optimizer), options)

    def step(
        self, closure: Callable[[], Any] | None = None, *, optimizer: Optimizer | None = None
    ) -> bool:
        """Unscale and clip the gradients, step the optimizers and schedulers, and clear gradients.

        With `accumulate=N`, this happens on every Nth call, and on the last call of an epoch.

        Args:
            closure: For an optimizer such as LBFGS or SAM, a function that computes the loss, calls
                `watch.backward` and returns the loss. Only the step's first loss is logged.
            optimizer: For optimizers that step in turn, the one to step, with its schedulers.

        Returns:
            Whether the weights were updated. It is false while gradients accumulate, for a skipped
            step, and if `RerunGuard` has the step run again. If a GPU has yet to decide on a skip,
            it is a boolean tensor, and using its value waits for the GPU.
        """
        if closure is not None and not callable(closure):
            raise ConfigError(f"watch.step() takes a closure or optimizer=, got {closure!r}")
        turn = self._turn_of(optimizer)
        if closure and turn is not None:
            raise ConfigError("watch.step() takes a closure or optimizer=, not both")
        return self._training("step").step(closure, turn)

    def log(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        """Log your own metrics to the step in progress, or else to the last one completed.

        Args:
            metrics: Numbers or one-element tensors by key. If a key is logged twice in one step,
                the later value wins. Inside `evaluating()`, a key without a `/` goes under `eval/`.
            reduce: How the ranks' values are combined, as in `Run.log`.
        """
        running = self._running()
        running.saving.look_for_scored_weights()
        running.engine.log(metrics, reduce)

    def evaluating(self, stage: Stage = "validation") -> AbstractContextManager[None]:
        """Return a context manager for an evaluation, which does not count as training time.

        All ranks must enter it. It does not call `model.eval()` or turn gradients off.

        Args:
            stage: `validation`, `test` or `predict`.
        """
        return self._running().evaluating(evaluation_stage(stage))

    def saving(self) -> AbstractContextManager[None]:
        """Return a context manager for writing your own checkpoint. All ranks must enter it.

        Every metric so far is in the run folder when the block begins, and the block does not count
        as training time.
        """
        return self._running().saving_by_script()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state, for a checkpoint that you write yourself.

        It holds the clock, the callbacks' state, the RNG state, the position in the data and the
        objects in `state=`, but not the model, optimizers, schedulers or scaler.
        """
        if self._started is None:
            raise StepwatchError("there is no state before the run has started")
        extras = {name: value.state_dict() for name, value in self._setup.state.items()}
        return {
            "format_version": saved_state.STATE_VERSION,
            **vars(self._started.saving.rank_state()),
            "state": extras,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from your own checkpoint instead of stepwatch's. Call it before the `with` block.

        Args:
            state: What `state_dict()` returned.
        """
        if self._started is not None:
            raise StepwatchError("call load_state_dict() before entering the Watch")
        saved_state.check_version(state)
        for name, value in self._setup.state.items():
            if name not in state["state"]:
                raise StepwatchError(f"the saved state has no state= entry for {name!r}")
            value.load_state_dict(state["state"][name])
        self._loaded = state
        saved_state.load_clock(self._clock, state["run"])

    def close(self) -> None:
        """End the run. Leaving the `with` block does the same."""
        self.__exit__(None, None, None)

    def _turn_of(self, optimizer: Optimizer | None) -> int | None:
        optimizers = self._setup.optimizers
        if optimizer is None or self._setup.deepspeed:
            return None
        if (plain := plain_optimizer(optimizer)) not in optimizers:
            raise ConfigError(f"this {type(optimizer).__name__} is not one of Watch's optimizers")
        return optimizers.index(plain) if len(optimizers) > 1 else None

    def _training(self, method: str) -> LoopRun:
        running = self._running()
        if running.engine.is_evaluating:
            raise StepwatchError(f"watch.{method}() cannot be called inside watch.evaluating()")
        return running

    def _start(self, data: Mapping[str, Any] | None = None) -> LoopRun:
        self._started = LoopRun(
            self._plan,
            self._setup,
            self._clock,
            loaded=self._loaded,
            data_parallel_size=self._data_parallel_size,
            data=data,
        )
        return self._started

    def _running(self) -> LoopRun:
        running = self._started or self._start()
        if running.engine.closed:
            raise StepwatchError("this Watch is closed; make a new one for another run")
        running.clean_up_after_break()
        return running
