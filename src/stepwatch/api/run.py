"""What a callback can read from a run, and what it can ask of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, TypeAlias

from stepwatch.api.arrays import Scalar
from stepwatch.api.artifacts import Artifacts
from stepwatch.api.checkpoints import NativeCheckpoints
from stepwatch.api.clock import Clock, Pause, Stage
from stepwatch.api.health import Health, Outcome
from stepwatch.api.host import Capability, Host
from stepwatch.api.metrics import Reduce
from stepwatch.api.optimization import Statistic
from stepwatch.api.ranks import Ranks
from stepwatch.api.records import Incident
from stepwatch.api.schedules import When
from stepwatch.api.sink import Sink
from stepwatch.api.update import Counts, Update
from stepwatch.utils.errors import UnsupportedError

Request: TypeAlias = Literal[
    "skip", "save", "stop", "rollback", "preemption", "no more saves", "finish saving"
]


class Run(ABC):
    """The first argument of every hook. It looks the same in every trainer.

    stepwatch creates it and keeps its attributes current. Treat them as read-only.

    Attributes:
        name: The run's name.
        folder: The run folder.
        step: The step that metrics are logged to: the one in progress, or else the last one
            completed. Steps count from 1.
        stage: `train`, `validation`, `test` or `predict`.
        clock: The completed steps, epochs, samples and tokens, and the elapsed time.
        update: The counts, timing and outcome of the current step.
        rank: This process's rank.
        local_rank: This process's rank on its node.
        world_size: The number of ranks.
        ranks: Collectives over the ranks, such as `run.ranks.gather(value)`.
        artifacts: Writes files to `artifacts/` in the run folder, and passes them to the sinks.
        health: The state that the guards share.
        host: The trainer's capabilities, such as `run.host.learning_rates`. List each one that you
            use in the callback's `needs`.
        callbacks: All callbacks of the run, in the order in which they are called.
        sinks: All sinks of the run.
        paused_s: The seconds that this launch has spent in `evaluation`, `saving` and other pauses.
        error: In `on_close`, the exception that is ending the run, if any.
        step_starts_after_forward: True in a plain loop that does not use `watch.batches()`. There,
            `on_step_start` comes after the first forward pass, so install forward hooks in the
            previous `on_step_end`.
    """

    name: str
    folder: Path
    step: int
    stage: Stage
    clock: Clock
    update: Update
    rank: int
    local_rank: int
    world_size: int
    ranks: Ranks
    artifacts: Artifacts
    health: Health
    host: Host
    callbacks: Sequence[Any]
    sinks: Sequence[Sink]
    paused_s: Mapping[Pause, float]
    error: BaseException | None = None
    step_starts_after_forward: bool = False
    _agreed: Mapping[Request, str]

    @property
    def model(self) -> Any:
        """The model, without DDP or `torch.compile` wrappers."""
        return self.host.model

    @property
    def optimizers(self) -> Sequence[Any]:
        """The optimizers."""
        return self.host.optimizers

    @property
    def loss(self) -> float | None:
        """This step's training loss, averaged over ranks. `None` if it is unknown.

        It is available from `on_before_update` until the next step starts.
        """
        return None if self.update.loss is None else float(self.update.loss)

    @property
    @abstractmethod
    def grad_norm(self) -> float | None:
        """This step's global gradient norm before clipping. `None` if there are no gradients.

        It is available in `on_before_update`. With `"vitals"` in `needs`, it stays available until
        the next step starts.
        """

    @property
    def is_training(self) -> bool:
        """False if the trainer was started only to evaluate or predict."""
        return self.host.trains

    @property
    def is_stopping(self) -> bool:
        """Whether the ranks have agreed on a stop or a preemption."""
        return "stop" in self._agreed or "preemption" in self._agreed

    @property
    def may_save(self) -> bool:
        """False once a callback has called `forbid_saves`."""
        return "no more saves" not in self._agreed

    @abstractmethod
    def due(self, when: When, *, step: int | None = None) -> bool:
        """Return whether a schedule selects the current step.

        In batch hooks, it is true only for the step's first micro-batch.

        Args:
            when: A schedule, a number of steps or a time string.
            step: Ask about this step instead.
        """

    def due_next(self, when: When) -> bool:
        """Return whether a schedule selects the step in progress or, between steps, the next one.

        Args:
            when: A schedule, a number of steps or a time string.
        """
        return self.due(when, step=self.clock.step + 1)

    @abstractmethod
    def statistic(self, name: str) -> Statistic | None:
        """Return a measurement for each parameter. Only available in `on_before_update`.

        It is computed once per step, however many callbacks ask.

        Args:
            name: `"grad_norm"`.

        Returns:
            The parameters' `names`, their `values` and the `total`, as tensors. `None` if no
            parameter has a gradient.
        """

    @abstractmethod
    def count(self, batch: Any) -> Counts:
        """Return the samples and tokens in a micro-batch, counted as the clock counts them.

        Args:
            batch: The micro-batch.
        """

    @abstractmethod
    def count_with(
        self,
        *,
        samples: Callable[[Any], Scalar] | None = None,
        tokens: Callable[[Any], Scalar] | None = None,
    ) -> None:
        """Count each micro-batch with your own functions instead of by its shapes.

        Args:
            samples: Takes a micro-batch and returns its number of samples.
            tokens: Takes a micro-batch and returns its number of tokens.
        """

    def may_log_later(self, key: str) -> bool:
        """Return whether a metric that training has not logged may come from a later evaluation.

        Args:
            key: The metric's key.
        """
        has_evaluated = bool(self.paused_s["evaluation"])
        return self.host.evaluates_between_starts and key.startswith("eval/") and not has_evaluated

    @abstractmethod
    def log(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        """Log metrics for the current step, without waiting for the device.

        Args:
            metrics: Numbers or one-element tensors by key. Any subset of the ranks may log a key.
            reduce: How the ranks' values are combined: `mean`, `sum`, `max`, `norm` (the root of
                the sum of squares), `none` (already equal on all ranks) or `local` (kept per rank).
        """

    @abstractmethod
    def log_each(self, group: str, statistic: Statistic, *, reduce: Reduce = "none") -> None:
        """Log one value per parameter, as `<group>/<parameter>`.

        Args:
            group: The prefix of the keys.
            statistic: The names and values, as `statistic()` returns them.
            reduce: As in `log`.
        """

    @abstractmethod
    def withhold(self, groups: Collection[str], sink: Sink) -> None:
        """Keep some metrics out of one sink. The run folder still gets them.

        Args:
            groups: One or more key prefixes, each up to the first `/`, such as `grad_norm`.
            sink: One of `run.sinks`.
        """

    @abstractmethod
    def report(
        self,
        kind: str,
        message: str,
        *,
        action: str = "none",
        evidence: Mapping[str, Any] | None = None,
        step: int | None = None,
        rank: int | None = None,
    ) -> None:
        """Record an incident in the run folder, and send it to the sinks.

        Args:
            kind: A short name for the type of incident.
            message: What happened, the evidence, and what the user should do.
            action: What was done about it, such as `skip`, `warn` or `stop`.
            evidence: Figures and names, as JSON values.
            step: The step that it is about. By default the current one.
            rank: The rank that it is about. By default this one.
        """

    @abstractmethod
    def record_check(self, name: str, outcome: Outcome) -> None:
        """Tell the verdict what a check has found so far. Only rank 0's calls count.

        While a check is open, the run is not healthy. Report the fault too, as an incident of the
        kind `finding` whose evidence has the name under `check`.

        Args:
            name: The check's name.
            outcome: Its state, and for `unchecked` the reason.
        """

    @abstractmethod
    def forward_incident(self, incident: Incident) -> None:
        """Send the sinks an incident that another process has written to the run folder.

        Any thread may call this.

        Args:
            incident: The incident.
        """

    @abstractmethod
    def warn(self, message: str) -> None:
        """Log a warning once per run, on rank 0, through the `stepwatch` logger.

        Args:
            message: The text.
        """

    @abstractmethod
    def warn_here(self, message: str) -> None:
        """Log a warning once per run, on the rank that calls this.

        Args:
            message: The text.
        """

    @abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """Return a context manager for slow work that should not count as step time."""

    def request_skip(self, reason: str = "requested", *, unanimous: bool = False) -> None:
        """Skip an update on all ranks. The step still counts, and the scheduler still steps.

        Up to `on_gradients` this skips the current step's update, and later the next step's. In
        `on_before_update` it is still the current one on a single rank, or with `unanimous`.

        Args:
            reason: Why.
            unanimous: Promise that every rank makes this request in this hook. It then takes
                effect at once, instead of after the next step's collective.
        """
        if "updates" in self.host.lacks:
            raise self._lacking("updates")
        self._request("skip", reason, unanimous)

    def request_save(self, reason: str = "requested", *, unanimous: bool = False) -> None:
        """Save a checkpoint after the current step.

        Args:
            reason: Why.
            unanimous: As in `request_skip`.
        """
        self._request("save", reason, unanimous)

    def request_stop(self, reason: str = "requested", *, unanimous: bool = False) -> None:
        """End training after the current step.

        Args:
            reason: Why. It is printed, and recorded in `run.json`.
            unanimous: As in `request_skip`.
        """
        self._request("stop", reason, unanimous)

    def request_rollback(self, reason: str = "requested", *, unanimous: bool = False) -> None:
        """Roll back after the current step. The run needs `Rollback` or your own `on_rollback`.

        Args:
            reason: Why. It appears in the incident.
            unanimous: As in `request_skip`.
        """
        self._request("rollback", reason, unanimous)

    def request_preemption(self, reason: str = "requested") -> None:
        """Save a checkpoint and stop, as `Preemption` does.

        To get `on_preempted` and to interrupt a long evaluation, override that hook and put
        `"checkpoints"` into `needs`. Otherwise a trainer without a saver writes its own checkpoint.

        Args:
            reason: Why. It is recorded in `run.json`.
        """
        self._request("preemption", reason, False)
        if isinstance(self.host.checkpoints, NativeCheckpoints):
            self.request_save(reason)

    @abstractmethod
    def request_exit(self, code: int, *, after_close: Callable[[], None] | None = None) -> None:
        """Close the run and exit the process. Call it on all ranks, in `on_preempted` only.

        It takes effect once every callback has had that hook. If several call it, the first code
        wins and every `after_close` runs.

        Args:
            code: The exit code.
            after_close: Called after the run folder and the sinks are closed, before the exit.
        """

    def forbid_saves(self, reason: str) -> None:
        """Write no more stepwatch checkpoints in this launch, because the state may be corrupt.

        Args:
            reason: Why.
        """
        self._request("no more saves", reason, False)

    @abstractmethod
    def announce_model_change(self) -> None:
        """Tell the guards, on all ranks, that you changed the model or the loss on purpose.

        This calls `on_model_change`, so that the jump in the loss is not taken for a divergence.
        """

    @abstractmethod
    def announce_rollback(
        self, loss_level: float | None = None, *, step: int | None = None
    ) -> None:
        """Say that your `on_rollback` has restored a snapshot. This calls `on_after_rollback`.

        Args:
            loss_level: `run.health.loss_level` at the time of the snapshot, if known.
            step: The step of the snapshot, if known.
        """

    @abstractmethod
    def _request(self, request: Request, reason: str, unanimous: bool) -> None: ...

    def _lacking(self, capability: Capability) -> UnsupportedError:
        reason = self.host.lacks.get(capability, "it does not supply them")
        return UnsupportedError(f"{self.host.name} offers no {capability} here: {reason}")


def report_missing_metric(run: Run, key: str, fault: str) -> None:
    """Say at the end of training that a callback could not do its job. Raising would lose work."""
    if run.rank == 0:
        message = f"{fault}. Name one of the logged metrics instead."
        run.report("callback", message, action="warn", evidence={"monitor": key})
