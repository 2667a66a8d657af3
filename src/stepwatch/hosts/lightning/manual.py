"""Lightning's batches, for updates that the module or a closure makes within them."""

from collections.abc import Callable

from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.observing.interception import Interception
from stepwatch.hosts.common.observing.updates import ObservedUpdates
from stepwatch.utils.patches import Patches


class ManualUpdates:
    """A step is a batch that has stepped an optimizer, however often."""

    has_called_model = False

    def __init__(
        self, engine: Engine, backend: TorchBackend, patches: Patches, end_batch: Callable[[], None]
    ) -> None:
        self.is_training = self.ends_epoch = False
        self._engine, self._end_batch = engine, end_batch
        self._updates, interception = ObservedUpdates(engine, backend, self), Interception()
        patches.add_undo(interception.undo)
        self._updates.intercept(interception)

    def batch_starts(self, *, ends_epoch: bool) -> None:
        self.is_training, self.ends_epoch = True, ends_epoch

    def batch_ends(self) -> bool:
        """Return whether the batch has made an update."""
        self._updates.stop_waiting()
        self.is_training = False
        return self._engine.in_step and bool(self._engine.run.update.turns)

    def before_backward(self, *, starts_over: bool) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def before_clipping(self) -> None:
        self._end_batch()

    def before_update(self, optimizer: int | None) -> bool:
        self._end_batch()
        return True

    def after_update(self, optimizer: int | None) -> None:
        pass
