"""The base of the callbacks that stand for stepwatch in a trainer's own list."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from stepwatch.api.callback import Callback
from stepwatch.api.host import Scalar
from stepwatch.api.metrics import Reduce
from stepwatch.api.sink import Sink
from stepwatch.config.planning import make_plan
from stepwatch.hosts.common.attachment import Attachment
from stepwatch.utils.errors import ConfigError, UnsupportedError

T = TypeVar("T")
A = TypeVar("A", bound="Adapter")

ATTACHED_TWICE = "stepwatch is already among this trainer's callbacks; detach() that first"


class Adapter:
    """Takes the arguments of `attach`. Between runs it holds only its attachment, so it pickles."""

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
        self._bind(Attachment(plan))

    def log_metrics(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        """Record your own metrics in stepwatch. Lightning takes the name `log` for itself."""
        self._attachment.log(metrics, reduce)

    def _bind(self, attachment: Attachment) -> None:
        self._attachment = attachment


def adapter_for(attachment: Attachment, cls: type[A]) -> A:
    """The adapter that `attach` installs, which has its arguments resolved already."""
    adapter = cls.__new__(cls)
    adapter._bind(attachment)
    return adapter


def check_once(callbacks: Sequence[object]) -> None:
    """`callbacks` is the trainer's list, with the adapter that asks in it."""
    if len({id(each) for each in callbacks if isinstance(each, Adapter)}) > 1:
        raise ConfigError(ATTACHED_TWICE)


def calling_trainer(cls: type[T]) -> T:
    """Find the trainer that is calling an adapter from its `callbacks=` list.

    Composer and MindSpore pass their callbacks no reference to it, so only the stack has one.
    `attach` is given the trainer, and never needs this.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(found := frame.f_locals.get("self"), cls):
            return found
        frame = frame.f_back
    raise UnsupportedError(f"this callback works only in the callbacks of a {cls.__name__}")
