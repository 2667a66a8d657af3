"""The base class of the callbacks that go into a trainer's own `callbacks=` list."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from stepwatch.api.arrays import Scalar
from stepwatch.api.callback import Callback
from stepwatch.api.metrics import Reduce
from stepwatch.api.sink import Sink
from stepwatch.config.planning import make_plan
from stepwatch.hosts.common.attachment import Attachment
from stepwatch.utils.errors import ConfigError, UnsupportedError

T = TypeVar("T")
A = TypeVar("A", bound="Adapter")

ATTACHED_TWICE = "stepwatch is already among this trainer's callbacks; detach() that first"


class Adapter:
    """Takes the arguments of `attach`. Between launches it can be pickled."""

    def __init__(
        self,
        *,
        callbacks: Sequence[Callback] | None = None,
        # `dict` must come first, or LightningCLI would convert a mapping to a string.
        config: dict[str, Any] | str | os.PathLike[str] | None = None,
        defaults: bool = True,
        sinks: Sequence[Sink] | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        run_name: str | None = None,
        resume: bool = True,
        objective: str = "auto",
    ) -> None:
        plan = make_plan(
            callbacks=callbacks,
            config=config,
            defaults=defaults,
            sinks=sinks,
            run_dir=run_dir,
            run_name=run_name,
            resume=resume,
            objective=objective,
            has_loggers=True,
        )
        self._bind(Attachment(plan))

    def log_metrics(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        """Log your own metrics, like `Handle.log`. Lightning reserves the name `log`.

        Args:
            metrics: Numbers or one-element tensors by key.
            reduce: How the ranks' values are combined, as in `Run.log`.
        """
        self._attachment.log(metrics, reduce)

    def _bind(self, attachment: Attachment) -> None:
        self._attachment = attachment


def adapter_for(attachment: Attachment, cls: type[A]) -> A:
    """Build the adapter that `attach` installs. Its arguments are already resolved."""
    adapter = cls.__new__(cls)
    adapter._bind(attachment)
    return adapter


def check_once(callbacks: Sequence[object]) -> None:
    """Raise if the trainer's list of callbacks contains more than one stepwatch adapter."""
    if len({id(each) for each in callbacks if isinstance(each, Adapter)}) > 1:
        raise ConfigError(ATTACHED_TWICE)


def calling_trainer(cls: type[T]) -> T:
    """Find the trainer that is calling an adapter from its `callbacks=` list.

    Composer and MindSpore do not pass the trainer to their callbacks, so this searches the call
    stack. `attach` is given the trainer, and never needs this.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(found := frame.f_locals.get("self"), cls):
            return found
        frame = frame.f_back
    raise UnsupportedError(f"this callback works only in the callbacks of a {cls.__name__}")
