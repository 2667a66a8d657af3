"""A log of the steps after each checkpoint, for a resume to compare its repeated steps with.

metrics.jsonl would not do. It is written some steps late, so a kill loses the steps that matter.
"""

import contextlib
import json
import math
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from stepwatch.api import advice
from stepwatch.run_folder import layout

MOST_STEPS = 1000
_KEPT_LOGS = 4

_JUMP = 30
"""Noise grows gradually. A deviation this many times the largest so far is not noise."""
_TOO_NOISY = 0.1
_ROUNDING = 1e-9
_NORM_NOISE = 10
"""How much noisier the gradient norm is allowed to be than the loss."""


class StepRecord(NamedTuple):
    """One step on one rank. `None` means unknown."""

    step: int
    batch: float | None
    loss: float | None
    grad_norm: float | None
    lr: list[float | None]


class StepLog:
    """Each line goes to the operating system at once, so it survives a kill of the process."""

    def __init__(self, run_dir: Path, rank: int) -> None:
        self._folder = run_dir / layout.STEP_LOGS
        self._suffix = f".rank{rank}.jsonl"
        self._file: FileIO | None = None
        self._room = 0

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def start(self, checkpoint_id: str) -> None:
        self.close()
        with contextlib.suppress(OSError):  # A later resume then says that it is unverified.
            self._folder.mkdir(parents=True, exist_ok=True)
            logs = sorted(self._folder.glob(f"*{self._suffix}"), key=lambda p: p.stat().st_mtime_ns)
            for path in logs[: 1 - _KEPT_LOGS]:
                path.unlink()
            self._file = FileIO(self._folder / f"{checkpoint_id}{self._suffix}", "w")
            self._room = MOST_STEPS

    def append(self, record: StepRecord) -> None:
        if self._file:
            try:
                self._file.write(json.dumps(record).encode() + b"\n")
                self._room -= 1
            except OSError:
                self._room = 0
            if not self._room:
                self.close()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()

    def read(self, checkpoint_id: str) -> list[StepRecord]:
        """Return the steps up to the first damaged line."""
        records = []
        with contextlib.suppress(OSError, ValueError, TypeError):
            for line in (self._folder / f"{checkpoint_id}{self._suffix}").read_bytes().splitlines():
                records.append(StepRecord(*json.loads(line)))
        return records


class Difference(NamedTuple):
    step: int
    what: str
    """`batch`, `lr`, `loss` or `grad_norm`."""
    before: float
    now: float


def noise_floor(device: str | None, dtype: str | None) -> float:
    """Return the relative change in the loss that the order of additions alone may cause."""
    if device is None:
        return 1e-5
    return 1e-4 if dtype in ("float32", "float64") else 2e-3


class Comparison:
    """Compares steps with an earlier run of the same steps, in order."""

    def __init__(self) -> None:
        self.steps = 0
        """How many steps have agreed."""
        self.deviation = 0.0
        """The largest relative deviation among them. It is 0 if they agreed bit for bit."""
        self._usual = {"loss": 0.0, "grad_norm": 0.0}

    @property
    def is_too_noisy(self) -> bool:
        """Whether noise has grown so far that further agreement would show nothing."""
        return _JUMP * self.deviation > _TOO_NOISY

    def compare(self, before: StepRecord, now: StepRecord, floor: float) -> Difference | None:
        """Return what differs, in the order in which a step makes it. `floor` 0 allows no noise."""
        allowed = min(max(floor, _JUMP * self.deviation), floor * (self.steps + 1) ** 2)
        found = next(self._differences(before, now, allowed), None)
        self.steps += found is None
        return found

    def _differences(
        self, before: StepRecord, now: StepRecord, allowed: float
    ) -> Iterator[Difference]:
        # A batch may carry a field that the loss does not depend on, such as the time.
        is_same_loss = now.loss is not None and not _deviation(before.loss, now.loss)
        if _deviation(before.batch, now.batch) > _ROUNDING and not is_same_loss:
            yield Difference(now.step, "batch", before.batch or 0.0, now.batch or 0.0)
        for old, new in zip(before.lr, now.lr, strict=False):
            # An optimizer may compute its rate from noisy gradients.
            if _deviation(old, new) > (allowed if self.deviation else _ROUNDING):
                yield Difference(now.step, "lr", old or 0.0, new or 0.0)
        for name, noisiness in (("loss", 1), ("grad_norm", _NORM_NOISE)):
            old, new = getattr(before, name), getattr(now, name)
            # A loss that passes through 0 is measured against its usual size.
            deviation = _deviation(old, new, self._usual[name]) / noisiness
            if deviation > allowed:
                yield Difference(now.step, name, old, new)
            self.deviation = max(self.deviation, deviation)
            if old is not None and math.isfinite(old):
                self._usual[name] += 0.1 * (abs(old) - self._usual[name])


def _deviation(old: float | None, new: float | None, usual: float = 0.0) -> float:
    if old is None or new is None or old == new:
        return 0.0
    if not (math.isfinite(old) and math.isfinite(new)):
        return math.inf if math.isfinite(old) or math.isfinite(new) else 0.0
    return abs(old - new) / max(abs(old), abs(new), usual)


_REGISTER = (
    "Give whatever holds that state a state_dict() and a load_state_dict(), "
    f"and {advice.KEEP_STATE}"
)
_CAUSES = {
    "batch": (
        "The data comes in another order or with other random transforms. Usually a sampler, a "
        "dataset or the loop has a generator, a cursor or a prefetched batch that is not saved, "
        f"or the loader has persistent workers. {_REGISTER}."
    ),
    "lr": (
        "Usually a scheduler or a step counter that sets the rate is not saved, or the schedule "
        f"has changed. {advice.KEEP_SCHEDULER}."
    ),
    "loss": (
        "Usually the loss depends on state that is not saved, such as a counter, a second model, "
        f"a running average, a module's mode or a generator of your own. {_REGISTER}."
    ),
    "grad_norm": (
        "The loss is the same, so usually a gradient hook or a custom backward pass has state "
        f"that is not saved. {_REGISTER}."
    ),
}
_NAMES = {"lr": "the learning rate", "loss": "the loss", "grad_norm": "the gradient norm"}


def what_differs(difference: Difference) -> str:
    step, what, before, now = difference
    if what == "batch":
        return f"step {step} got another batch than before"
    return f"in step {step}, {_NAMES[what]} was {before:.8g} and is now {now:.8g}"


def usual_cause(difference: Difference, *, saw_batch: bool) -> str:
    is_unseen = difference.what == "loss" and not saw_batch
    unseen = (
        "stepwatch cannot see the batch, so the data may differ, as it does if the loop "
        "prefetches a batch or has a cursor that is not saved. "
    )
    return unseen * is_unseen + _CAUSES[difference.what]
