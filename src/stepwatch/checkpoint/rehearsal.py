"""The part of `stepwatch rehearse` that runs inside the user's script."""

import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from stepwatch.api.callback import Callback
from stepwatch.api.run import Run
from stepwatch.api.schedules import Fixed, Never
from stepwatch.checkpoint.preemption import Preemption
from stepwatch.checkpoint.recorder import StepRecorder, noise_floor_of
from stepwatch.checkpoint.saver import CheckpointSaver
from stepwatch.checkpoint.source import Source
from stepwatch.checkpoint.step_log import StepRecord
from stepwatch.engine.plan import Plan
from stepwatch.utils.files import atomic_write

VARIABLE = "STEPWATCH_REHEARSAL"

# These never change the weights, but may write outside the run folder or act on the job.
_LEFT_OUT = ("stepwatch.gpu.", "stepwatch.monitors.", "stepwatch.guards.hang.")


class Orders(NamedTuple):
    """What one launch of a rehearsal does."""

    run_dir: str
    results: str
    """The folder for each rank's `Result`."""
    save_at: int | None
    steps: int
    is_killed: bool


class Result(NamedTuple):
    world_size: int
    first_step: int
    steps: list[StepRecord]
    weights: str
    noise_floor: float
    why_no_resume: str | None
    advice: dict[str, str]


def orders() -> Orders | None:
    given = os.environ.get(VARIABLE)
    return Orders(**json.loads(given)) if given else None


def rehearsed(plan: Plan) -> Plan:
    """In a rehearsal, return the plan for a scratch folder with no sinks. Otherwise `plan`."""
    given = orders()
    if given is None:
        return plan
    if any(Path(given.results).glob("rank*.json")):  # torchrun has restarted the killed workers.
        os._exit(0)
    saver = _ScratchSaver(save_interval=Fixed(given.save_at - 1, 1) if given.save_at else Never())
    saver.why_no_resume = _why_no_resume(plan)
    return replace(
        plan,
        folder=Path(given.run_dir),
        home=Path(given.run_dir),
        has_default_folder=False,
        resume=True,
        defaults=list(filter(_stays, plan.defaults)),
        chosen=[*filter(_stays, plan.chosen), saver],
        sinks=[],
        is_rehearsal=True,
    )


def _stays(callback: Callback) -> bool:
    classes = type(callback).__mro__
    is_left_out = any(cls.__module__.startswith(_LEFT_OUT) for cls in classes)
    return not (is_left_out or isinstance(callback, CheckpointSaver | Preemption))


def _why_no_resume(plan: Plan) -> str | None:
    savers = [c for c in plan.callbacks if isinstance(c, CheckpointSaver) and not c.weights_only]
    if not (savers or any(isinstance(each, Preemption) for each in plan.callbacks)):
        return "it has neither a CheckpointSaver for full checkpoints nor Preemption"
    return None if plan.resume else "it passes resume=False"


class _ScratchSaver(CheckpointSaver):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.why_no_resume: str | None = None


class Rehearsal(StepRecorder):
    """Records the steps, and ends the process before the code after training can run."""

    critical = True

    def __init__(self, source: Source) -> None:
        super().__init__(source.batch_checksum)
        given = orders()
        assert given is not None
        self._orders, self._source = given, source
        self._steps: list[StepRecord] = []
        self._taken = 0

    def receive(self, run: Run, record: StepRecord) -> None:
        self._steps.append(record)

    def on_step_end(self, run: Run) -> None:
        super().on_step_end(run)
        self._taken += 1
        is_over = run.clock.is_at_total and not self._source.may_go_on
        if self._taken >= self._orders.steps or is_over:
            self._end(run)

    def on_stage_end(self, run: Run) -> None:
        if run.stage == "train":
            self._end(run)

    def _end(self, run: Run) -> None:
        self.flush(run)
        assert run.host.checkpoints is not None
        run.host.checkpoints.restorable_steps()  # This waits for a save in the background.
        saver: Any = next(each for each in run.callbacks if isinstance(each, _ScratchSaver))
        result = Result(
            world_size=run.world_size,
            first_step=run.clock.step - len(self._steps),
            steps=self._steps,
            weights=xxhash.xxh3_128_hexdigest(self._source.weights_digest().encode()),
            noise_floor=noise_floor_of(run),
            why_no_resume=saver.why_no_resume,
            advice=dict(run.host.advice),
        )
        with atomic_write(Path(self._orders.results, f"rank{run.rank}.json")) as staged:
            staged.write_text(json.dumps(result))
        run.ranks.barrier()
        sys.stdout.flush()
        if self._orders.is_killed:
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        os._exit(0)
