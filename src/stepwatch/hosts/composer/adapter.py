"""The callback that stands for stepwatch in a Composer trainer."""

import functools
from collections.abc import Callable
from typing import Any

from composer import Callback, Trainer

from stepwatch.hosts.composer import internals, support
from stepwatch.hosts.composer.fits import Fits
from stepwatch.hosts.composer.running import Running
from stepwatch.hosts.trainer.adapter import Adapter, calling_method
from stepwatch.hosts.trainer.patches import Patches
from stepwatch.hosts.trainer.session import Session


class ComposerCallback(Adapter, Callback):  # type: ignore[misc, unused-ignore]
    """For `composer.Trainer(callbacks=[...])`, with the arguments of `attach`."""

    _restored: dict[str, Any] | None
    _running: Running | None

    def init(self, state: Any, logger: Any) -> None:
        self._check_alone(state.callbacks)
        self._wrap(calling_method(Trainer, "__init__")["self"])

    def after_load(self, state: Any, logger: Any) -> None:
        """By now the model is sharded, and algorithms have had their say about the optimizer."""
        self._session.check(support.NAME, support.lacks(state))

    def state_dict(self) -> dict[str, Any]:
        return self._session.state(self._running.trainer_step if self._running else 0) or {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state or None

    @classmethod
    def _attach(cls, trainer: Any, session: Session) -> Callable[[], None]:
        adapter, callbacks = cls._of(session), trainer.state.callbacks
        adapter._check_alone(callbacks)
        adapter.after_load(trainer.state, trainer.logger)
        patches = adapter._wrap(trainer)
        callbacks.append(adapter)

        def detach() -> None:
            patches.undo()
            callbacks.remove(adapter)

        return detach

    def _bind(self, session: Session) -> None:
        super()._bind(session)
        self._restored = self._running = None
        self._fits = Fits()

    def _wrap(self, trainer: Any) -> Patches:
        """Only the trainer holds these: Composer keeps its callbacks until the process exits."""
        patches = Patches()
        for name, work in (
            (internals.TRAIN_LOOP, self._train),
            ("eval", lambda running, call: running.evaluate("validation", call)),
            ("predict", lambda running, call: running.evaluate("predict", call)),
        ):
            patches.wrap(trainer, name, functools.partial(self._around, trainer, work))
        return patches

    def _train(self, running: Running, train: Callable[[], None]) -> None:
        restored, self._restored = self._restored, None
        running.train(train, restored, type(self).__qualname__)

    def _around(
        self,
        trainer: Any,
        work: Callable[[Running, Callable[[], Any]], Any],
        original: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        call = functools.partial(original, *args, **kwargs)
        if self._running is not None:  # A callback evaluates in the middle of training.
            return work(self._running, call)
        self._running = Running(trainer, self._session, self._fits)
        try:
            with self._running:
                return work(self._running, call)
        finally:
            self._running = None


attach_to = ComposerCallback._attach
