"""Learning rates."""

from stepwatch.api.callback import Callback, read_only
from stepwatch.api.run import Run


class LRMonitor(Callback):
    """Logs the learning rate that each parameter group used in the step, as `lr/group<i>`."""

    needs = ("learning_rates",)

    @read_only
    def on_before_update(self, run: Run) -> None:
        assert run.host.learning_rates is not None
        rates = run.host.learning_rates.current()
        known = {f"lr/group{index}": rate for index, rate in enumerate(rates) if rate is not None}
        if len(known) < len(rates):
            run.warn("lr/group<i> is not logged for groups whose optimizer sets no learning rate")
        run.log(known, reduce="none")
