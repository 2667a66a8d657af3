"""`stepwatch rehearse`: runs a script unbroken, then killed and resumed, and compares the steps."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from stepwatch.api.advice import worded
from stepwatch.checkpoint.rehearsal import VARIABLE, Orders, Result
from stepwatch.checkpoint.step_log import (
    Comparison,
    Difference,
    StepRecord,
    usual_cause,
    what_differs,
)
from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.run_folder import layout
from stepwatch.run_folder.readers import read_incidents
from stepwatch.utils.errors import describe
from stepwatch.utils.messages import counted

EXACT, NOT_EXACT, UNKNOWN = "exact", "not_exact", "unknown"
EXIT_CODES = {EXACT: 0, NOT_EXACT: 1, UNKNOWN: 2}

_LOG_LINES = 15
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}


class Outcome(NamedTuple):
    verdict: str
    message: str
    is_reproducible: bool | None = None
    verified_steps: int = 0
    differs: Sequence[str] = ()

    def as_json(self) -> str:
        exact = None if self.verdict == UNKNOWN else self.verdict == EXACT
        return json.dumps({**self._asdict(), "exact": exact})


class _LaunchError(Exception):
    """The command ended without a result. The text is the end of its output."""


def rehearse(command: Sequence[str], steps: int, tell: Callable[[str], None]) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="stepwatch-rehearsal-") as folder:
        scratch = Path(folder)
        try:
            tell(f"1/3: an unbroken run of up to {counted(steps, 'step')}")
            unbroken = _launch(command, scratch, "unbroken", steps=steps)
            first, length = unbroken[0].first_step, len(unbroken[0].steps)
            if reason := unbroken[0].why_no_resume:
                return Outcome(UNKNOWN, f"This script would not resume at all: {reason}.")
            if length < 2:
                return Outcome(UNKNOWN, f"The script took {counted(length, 'step')}, too few.")
            # An odd step is seldom an epoch's last, where a resume is easiest.
            saved = min(length // 2 | 1, length - 1)
            tell(f"2/3: a run that saves at step {first + saved} and is killed at {first + length}")
            killed = _launch(command, scratch, "killed", steps=length, save_at=first + saved)
        except _LaunchError as error:
            return Outcome(UNKNOWN, f"The command did not train under stepwatch. {error}")
        _delete_after(first + saved, scratch / "killed")
        try:
            tell("3/3: the resume of that run")
            resumed = _launch(command, scratch, "killed", steps=length - saved)
        except _LaunchError as error:
            return Outcome(NOT_EXACT, f"The script trains, but fails to resume. {error}")
        incidents = [
            each for each in read_incidents(scratch / "killed") if each["kind"] == "resume"
        ]
        return _judge(unbroken, killed, resumed, saved, incidents)


def _delete_after(step: int, run_dir: Path) -> None:
    """The trainer may have saved on a schedule of its own, which would leave no step to compare."""
    store = LocalStore(run_dir / layout.CHECKPOINTS)
    for name, manifest, _ in store.entries():
        if manifest and manifest.step > step:
            store.delete(name)


def _judge(
    unbroken: list[Result],
    killed: list[Result],
    resumed: list[Result],
    saved: int,
    incidents: list[dict[str, Any]],
) -> Outcome:
    floor = killed[0].noise_floor
    repeat, noise = _compare(unbroken, killed, 0, floor)
    if repeat:
        return Outcome(
            UNKNOWN,
            f"The script is not reproducible, even without a kill: {what_differs(repeat)}. So a "
            "difference after a resume would prove nothing. Seed Python, NumPy, torch and any "
            "generator of your own, and rehearse again.",
            is_reproducible=False,
            differs=[repeat.what],
        )
    at, count = killed[0].first_step + saved, len(killed[0].steps) - saved
    if resumed[0].first_step != at:
        message = f"The script did not resume at step {at}, but began at {resumed[0].first_step}."
        return Outcome(NOT_EXACT, message, True, differs=["step"])
    is_bitwise = not noise and _weights(unbroken) == _weights(killed)
    found, deviation = _compare(killed, resumed, saved, 0.0 if is_bitwise else floor)
    start = f"The script is reproducible, but its resume at step {at} is not exact"
    # These are about the state or the settings, and so come closer to the cause than a step does.
    early = [each for each in incidents if each["step"] == at and not each["evidence"]["exact"]]
    if early:
        return Outcome(NOT_EXACT, early[0]["message"], True, 0, early[0]["evidence"]["differs"])
    if found:
        cause = usual_cause(found, saw_batch=killed[0].steps[0].batch is not None)
        message = f"{start}: {what_differs(found)}. {worded(cause, killed[0].advice)}"
        return Outcome(NOT_EXACT, message, True, found.step - at - 1, [found.what])
    if len(resumed[0].steps) != count:
        message = f"{start}: it took {counted(len(resumed[0].steps), 'step')} instead of {count}."
        return Outcome(NOT_EXACT, message, True, differs=["step"])
    if is_bitwise and _weights(killed) != _weights(resumed):
        message = f"{start}: every loss agrees, but the final weights or buffers differ."
        return Outcome(NOT_EXACT, message, True, count, ["weights"])
    how = (
        "and the final weights agree bit for bit"
        if is_bitwise
        else f"agree to within {deviation:.1e}. Two unbroken runs agree to within {noise:.1e}"
    )
    message = f"The resume at step {at} is exact: the {counted(count, 'step')} after it {how}."
    return Outcome(EXACT, message, True, count)


def _compare(
    first: list[Result], second: list[Result], skipped: int, floor: float
) -> tuple[Difference | None, float]:
    """Return the earliest difference on any rank, and the largest deviation before it."""
    found, deviation = [], 0.0
    for one, other in zip(first, second, strict=True):
        comparison = Comparison()
        pairs = zip(one.steps[skipped:], other.steps, strict=False)
        differences = (comparison.compare(before, now, floor) for before, now in pairs)
        if difference := next(filter(None, differences), None):
            found.append(difference)
        deviation = max(deviation, comparison.deviation)
    return min(found, key=lambda each: (each.step, each.what != "batch"), default=None), deviation


def _weights(results: list[Result]) -> list[str]:
    return [each.weights for each in results]


def _launch(
    command: Sequence[str], scratch: Path, run: str, *, steps: int, save_at: int | None = None
) -> list[Result]:
    results = Path(tempfile.mkdtemp(dir=scratch))
    orders = Orders(str(scratch / run), str(results), save_at, steps, is_killed=save_at is not None)
    environment = {
        **os.environ,
        **_TRACKERS_OFF,
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch / 'mlflow.db'}",
        "COMET_OFFLINE_DIRECTORY": str(scratch),
        VARIABLE: json.dumps(orders._asdict()),
    }
    environment.pop("MLFLOW_RUN_ID", None)
    log = results / "output.log"
    with log.open("wb") as output:
        try:
            process = psutil.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        except OSError as error:
            raise _LaunchError(f"It could not be started ({describe(error)}).") from None
        code = _wait(process)
    found = [_read(path) for path in sorted(results.glob("rank*.json"))]
    if not found or len(found) < found[0].world_size:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES:])
        raise _LaunchError(f"It ended with code {code}" + (f":\n{tail}" if tail else "."))
    return found


def _wait(process: psutil.Popen) -> int:
    """Wait for the command, and then end what it has left behind, such as loader workers."""
    family: set[psutil.Process] = {process}
    try:
        while True:
            with contextlib.suppress(psutil.NoSuchProcess):
                family.update(process.children(recursive=True))
            with contextlib.suppress(psutil.TimeoutExpired):
                return int(process.wait(0.5) or 0)
    finally:
        for each in family:
            with contextlib.suppress(psutil.Error):
                each.kill()


def _read(path: Path) -> Result:
    result = Result(*json.loads(path.read_bytes()))
    return result._replace(steps=[StepRecord(*each) for each in result.steps])
