"""Learning rates."""

from collections.abc import Mapping

from stepwatch.api.arrays import Scalar
from stepwatch.api.callback import Callback, ResultsNeeded, read_only
from stepwatch.api.optimization import LearningRates
from stepwatch.api.run import Run


class LRMonitor(Callback):
    """Logs the learning rate that each parameter group used in the step, as `lr/group<i>`."""

    needs = ("learning_rates",)

    @read_only
    def on_before_update(self, run: Run) -> None:
        rates, groups = _rates(run), run.update.groups
        computed = rates.self_computed()
        given = {
            index: rate
            for index, rate in enumerate(rates.current())
            if index not in computed and (groups is None or index in groups)
        }
        _log(run, given)

    def on_step_end(self, run: Run) -> None:
        if not run.update.skipped and (computed := _rates(run).self_computed()):
            _log(run, computed)

    def results_needed(self, run: Run) -> ResultsNeeded:
        return "later"


def _rates(run: Run) -> LearningRates:
    assert run.host.learning_rates is not None
    return run.host.learning_rates


def _log(run: Run, rates: Mapping[int, Scalar | None]) -> None:
    known = {f"lr/group{index}": rate for index, rate in rates.items() if rate is not None}
    if len(known) < len(rates):
        run.warn("lr/group<i> is not logged for groups whose optimizer does not tell its rate")
    run.log(known, reduce="none")
