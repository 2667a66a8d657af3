"""The base class of monitors that need hooks in place before a step's first forward pass."""

from typing import ClassVar

from stepwatch.api.callback import Callback
from stepwatch.api.host import Capability
from stepwatch.api.inspection import Inspector
from stepwatch.api.run import Run


class ForwardWatcher(Callback):
    """Calls `_attach_if_due` early enough for the coming step's first forward pass.

    A plain loop without `watch.batches()` reports a step only after its forward pass, so there the
    hooks are attached at the end of the previous step. They are also attached when training begins,
    because the kind of loop is not known yet.
    """

    needs: ClassVar[tuple[Capability, ...]] = ("statistics",)

    def on_stage_start(self, run: Run) -> None:
        if run.stage == "train":
            self._attach_if_due(run)

    def on_step_start(self, run: Run) -> None:
        self._attach_if_due(run)

    def on_step_end(self, run: Run) -> None:
        if run.step_starts_after_forward:
            self._attach_if_due(run)

    def _attach_if_due(self, run: Run) -> None:
        raise NotImplementedError


def inspector_of(run: Run) -> Inspector:
    assert run.host.inspector is not None
    return run.host.inspector
