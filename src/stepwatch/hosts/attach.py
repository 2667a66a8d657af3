"""`attach`: stepwatch for a trainer."""

import os
from collections.abc import Sequence
from typing import Any

from stepwatch.config.loading import ConfigSource
from stepwatch.config.planning import make_plan
from stepwatch.core.callback import Callback
from stepwatch.core.errors import UnsupportedError
from stepwatch.core.imports import import_object
from stepwatch.core.sink import Sink
from stepwatch.hosts.pytorch.wrappers import is_instance
from stepwatch.hosts.trainer.handle import Handle
from stepwatch.hosts.trainer.session import Session

# The module that defines each `Trainer`, and the function that attaches to it.
_TRAINERS = {
    "transformers.trainer": "stepwatch.hosts.huggingface.attachment:attach_to",
    "lightning.pytorch": "stepwatch.hosts.lightning.unified:attach_to",
    "pytorch_lightning": "stepwatch.hosts.lightning.standalone:attach_to",
}


def attach(
    trainer: Any,
    *,
    callbacks: Sequence[Callback] | None = None,
    config: ConfigSource | None = None,
    defaults: bool = True,
    sinks: Sequence[Sink] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    run_name: str | None = None,
    resume: bool = True,
) -> Handle:
    """Watch everything that a Hugging Face or Lightning `Trainer` does from now on."""
    for module, attach_to in _TRAINERS.items():
        if is_instance(trainer, module, "Trainer"):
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
            session = Session(plan)
            return Handle(session, import_object(attach_to)(trainer, session))
    raise UnsupportedError(
        f"attach() takes a Hugging Face or Lightning Trainer, got {type(trainer).__name__}. "
        "For a loop of your own, use stepwatch.Watch."
    )
