"""`StragglerDetector`: finds the rank that the other ranks wait for."""

import re
import statistics
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import pydantic

from stepwatch.api.callback import Callback, read_only
from stepwatch.api.clock import Phase
from stepwatch.api.device import OwnTime
from stepwatch.api.run import Run
from stepwatch.utils.configurable import WHOLE, Count, Positive

_KEY = re.compile(r"rank(\d+)/(data_wait|compute)_s")
# A smaller difference between ranks is scheduling noise, and not worth reporting.
_MIN_DELAY_S = 0.005
_ALL_RANKS = -1
_ADVICE = {
    "data": "Check that rank's storage and loader workers, and whether its samples are larger.",
    "compute": "Check that rank's device clocks and temperature, and what else runs on its node.",
}


class _Delay(NamedTuple):
    seconds: float
    others_s: float
    step_s: float


class StragglerDetector(Callback):
    """Reports a rank that is consistently slow and why, or a run that is starved of data.

    It logs `rank<r>/data_wait_s` and `rank<r>/compute_s` for each rank, once per window.
    """

    needs = ("own_time",)

    window: Annotated[int, pydantic.Field(ge=2), WHOLE] = 10
    """The number of steps, at least 2, over which each rank averages its data wait and its compute
    time. The longest value of each window is ignored."""
    patience: Count = 3
    """Report a rank after it has been slow in this many windows in a row."""
    threshold: Annotated[Positive, pydantic.Field(lt=1)] = 0.2
    """A rank is slow if it takes longer than the median rank by this fraction of the step time,
    between 0 and 1, and by at least 5 ms."""

    def on_start(self, run: Run) -> None:
        self._durations: dict[str, list[float]] = {"data_wait": [], "compute": []}
        self._streaks: dict[tuple[int, str], int] = {}
        self._reported: dict[tuple[int, str], int] = {}
        """For each reported rank and cause, the latest step at which it was slow."""
        self._first_step = run.clock.step + 1
        _own_time(run).start()

    @read_only
    def on_phase(self, run: Run, phase: Phase) -> None:
        _own_time(run).enter(phase)

    @read_only
    def on_before_update(self, run: Run) -> None:
        if run.update.turns:
            return
        compute_s = _own_time(run).lap()
        if run.step == self._first_step:
            return  # The first step includes compilation and the loader's start-up.
        self._durations["compute"].append(compute_s)
        if run.update.data_wait_s is not None:
            self._durations["data_wait"].append(run.update.data_wait_s)
        if len(self._durations["compute"]) == self.window:
            for name, values in self._durations.items():
                if len(values) > 1:
                    # Drop only the longest value: ignore a single stall, but not regular ones.
                    run.log({f"rank{run.rank}/{name}_s": statistics.fmean(sorted(values)[:-1])})
                values.clear()

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        if run.rank or "rank0/compute_s" not in metrics:
            return
        seconds: dict[str, dict[int, float]] = {"data_wait": {}, "compute": {}}
        for key, value in metrics.items():
            if match := _KEY.fullmatch(key):
                seconds[match[2]][int(match[1])] = value
        delays = self._delays(seconds["data_wait"], seconds["compute"])
        self._streaks = {who: self._streaks.get(who, 0) + 1 for who in delays}
        for who, streak in self._streaks.items():
            if streak >= self.patience:
                # Report the same straggler again only after 100 windows without it.
                if who not in self._reported or step - self._reported[who] > 100 * self.window:
                    self._report(run, step, *who, delays[who])
                self._reported[who] = step

    def _delays(
        self, waits: dict[int, float], computes: dict[int, float]
    ) -> dict[tuple[int, str], _Delay]:
        step_s = max(waits.get(rank, 0.0) + each for rank, each in computes.items())
        least = max(self.threshold * step_s, _MIN_DELAY_S)
        # Check data first: one rank's wait for data can show up as compute time on the others.
        for cause, by_rank in (("data", waits), ("compute", computes)):
            usual = statistics.median_low(by_rank.values() or [0.0])
            slow = {
                (rank, cause): _Delay(each, usual, step_s)
                for rank, each in by_rank.items()
                if each - usual >= least
            }
            if slow:
                return slow
        usual = statistics.median_low(waits.values() or [0.0])
        return {(_ALL_RANKS, "data"): _Delay(usual, 0.0, step_s)} if usual >= least else {}

    def _report(self, run: Run, step: int, rank: int, cause: str, delay: _Delay) -> None:
        steps, share = self.window * self.patience, (delay.seconds - delay.others_s) / delay.step_s
        own, others = f"{1000 * delay.seconds:,.0f} ms", f"{1000 * delay.others_s:,.0f} ms"
        if rank == _ALL_RANKS:
            message = (
                f"The run is starved of data: for {steps} steps it has waited {own} per step, "
                f"{share:.0%} of its time. Give the loader more workers, or preprocess the data."
            )
        else:
            verb = "waited for data" if cause == "data" else "computed"
            message = (
                f"Rank {rank} is slow because of its {cause}: for {steps} steps it has {verb} for "
                f"{own} per step, while others take {others}. That costs {share:.0%} of each step. "
                f"{_ADVICE[cause]}"
            )
        evidence = {"cause": cause, "slow_rank": None if rank == _ALL_RANKS else rank}
        run.report(
            "straggler",
            message,
            action="warn",
            evidence={**evidence, "share": share, **delay._asdict()},
            step=step,
            rank=max(rank, 0),
        )


def _own_time(run: Run) -> OwnTime:
    assert run.host.own_time is not None
    return run.host.own_time
