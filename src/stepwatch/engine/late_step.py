"""A step that is over, while its results are still on their way from the device."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

from stepwatch.api.arrays import Array, Scalar
from stepwatch.api.callback import ResultsNeeded
from stepwatch.api.clock import Reading
from stepwatch.api.optimization import LearningRates
from stepwatch.api.ranks import Ranks
from stepwatch.api.run import Run
from stepwatch.engine.step_sync import Results
from stepwatch.utils.errors import StepwatchError


class DeviceSkip(Protocol):
    """Offered by a backend whose update needs nothing from the step's results."""

    @property
    def is_possible(self) -> bool:
        """Whether the device can skip the update without the CPU."""

    def skip_unless_finite(self, values: Sequence[Array]) -> Array:
        """Return a boolean on the device, which says whether the update is skipped."""

    def end_step(self) -> None: ...


class LateStep:
    """Keeps what the late hooks would have found in `run`, had they been called on time.

    Attributes:
        late: The callbacks whose `on_before_update` and `on_step_end` wait for the results.
        on_time: The other callbacks.
        is_skipped: A boolean on the device, if a callback has had the device decide.
    """

    def __init__(
        self,
        run: Run,
        results: Results,
        answers: Mapping[object, ResultsNeeded],
        is_skipped: Array | None,
    ) -> None:
        self.results, self.is_skipped = results, is_skipped
        self.on_time = [each for each, answer in answers.items() if answer == "never"]
        self.late = [each for each, answer in answers.items() if answer != "never"]
        self.has_ended = False
        self._run = run
        self._step, self._update, self._clock = run.step, run.update, copy.copy(run.clock)
        rates = run.host.learning_rates
        self._host = copy.copy(run.host)
        self._host.learning_rates = rates and _PastRates(rates)

    def end(self) -> None:
        """Call once the step has clipped and updated, before anything moves on to the next."""
        host = self._host
        host.statistics, host.samples = copy.copy(host.statistics), copy.copy(host.samples)
        self.has_ended = True

    def reading(self) -> Reading:
        """Wait for the counts. Unlike the hooks, one rank may do this alone."""
        ahead, (samples, tokens, _) = copy.copy(self._clock), self.results.counts()
        ahead.advance(samples, tokens, ahead.elapsed_s)
        return ahead.latest

    @contextmanager
    def shown(self, *, alone: bool) -> Iterator[None]:
        """With `alone`, a hook that gathers from the ranks hears only its own."""
        run = self._run
        now = run.step, run.stage, run.update, run.clock, run.host, run.ranks
        if alone:
            run.ranks = self._host.ranks = _cut_off(run.ranks)
        run.step, run.stage, run.update = self._step, "train", self._update
        run.clock, run.host = self._clock, self._host
        try:
            yield
        finally:
            run.step, run.stage, run.update, run.clock, run.host, run.ranks = now


def _cut_off(ranks: Ranks) -> Ranks:
    def refuse(*_: object, **__: object) -> None:
        raise StepwatchError("the other ranks cannot be reached after an error")

    alone = copy.copy(ranks)
    vars(alone).update(sum=refuse, start_sum=refuse, start_max=refuse, on_rank_zero=refuse)
    vars(alone)["gather"] = lambda message: {} if message is None else {ranks.rank: message}
    return alone


class _PastRates:
    def __init__(self, live: LearningRates) -> None:
        self._rates, self._live = live.current(), live

    def current(self) -> Sequence[Scalar | None]:
        return self._rates

    def self_computed(self) -> Mapping[int, Scalar | None]:
        return {}  # A step is never late with such an optimizer.

    def scale(self, factor: float) -> None:
        self._live.scale(factor)
