"""What `attach` returns."""

from collections.abc import Callable, Mapping
from pathlib import Path

from stepwatch.core.errors import StepwatchError
from stepwatch.core.host import Scalar
from stepwatch.core.metrics.buffer import Reduce
from stepwatch.hosts.trainer.session import Session


class Handle:
    """stepwatch's attachment to one trainer."""

    def __init__(self, session: Session, remove: Callable[[], None]) -> None:
        self._session = session
        self._remove: Callable[[], None] | None = remove

    @property
    def run_dir(self) -> Path:
        return self._session.plan.folder

    def log(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        """Record numbers or one-element tensors, for the step in progress or just completed."""
        if self._remove is None:
            raise StepwatchError("this handle is detached")
        self._session.log(metrics, reduce)

    def detach(self) -> None:
        """Leave the trainer as it was before `attach`."""
        if self._session.engine is not None:
            raise StepwatchError("cannot detach while the trainer is running")
        remove, self._remove = self._remove, None
        if remove:
            remove()
