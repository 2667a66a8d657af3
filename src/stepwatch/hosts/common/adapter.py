"""The base of the callbacks that stand for stepwatch in a trainer's own list."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from stepwatch.api.callback import Callback
from stepwatch.api.host import Scalar
from stepwatch.api.metrics import Reduce
from stepwatch.api.sink import Sink
from stepwatch.config.planning import make_plan
from stepwatch.hosts.common.attachment import Session
from stepwatch.utils.errors import ConfigError, UnsupportedError

ATTACHED_TWICE = "stepwatch is already among this trainer's callbacks; detach() that first"


class Adapter:
    """Takes the arguments of `attach`. Between runs it holds only its session, so it pickles."""

    def __init__(
        self,
        *,
        callbacks: Sequence[Callback] | None = None,
        # The dict stands first, or LightningCLI would turn a mapping into text.
        config: dict[str, Any] | str | os.PathLike[str] | None = None,
        defaults: bool = True,
        sinks: Sequence[Sink] | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        run_name: str | None = None,
        resume: bool = True,
    ) -> None:
        plan = make_plan(
            callbacks=callbacks,
            config=config,
            defaults=defaults,
            sinks=sinks,
            run_dir=run_dir,
            run_name=run_name,
            resume=resume,
            has_loggers=True,
        )
        self._bind(Session(plan))

    def log_metrics(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        """Record your own metrics in stepwatch. Lightning takes the name `log` for itself."""
        self._session.log(metrics, reduce)

    @classmethod
    def _of(cls, session: Session) -> Self:
        adapter = cls.__new__(cls)
        adapter._bind(session)
        return adapter

    def _bind(self, session: Session) -> None:
        self._session = session

    def _check_alone(self, callbacks: Sequence[object]) -> None:
        if any(isinstance(each, Adapter) and each is not self for each in callbacks):
            raise ConfigError(ATTACHED_TWICE)


def calling_method(cls: type, *names: str) -> Mapping[str, Any]:
    """The variables of the innermost of these methods, for hooks that do not show the trainer."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in names and isinstance(frame.f_locals.get("self"), cls):
            return frame.f_locals
        frame = frame.f_back
    raise UnsupportedError(f"this callback works only when {cls.__name__}.{names[0]} calls it")
