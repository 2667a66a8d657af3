"""`attach`: stepwatch for a trainer."""

import os
from collections.abc import Sequence
from typing import Any

from stepwatch.config.loading import ConfigSource
from stepwatch.config.planning import make_plan
from stepwatch.core.callback import Callback
from stepwatch.core.errors import UnsupportedError
from stepwatch.core.imports import import_object, is_instance
from stepwatch.core.sink import Sink
from stepwatch.hosts.trainer.handle import Handle
from stepwatch.hosts.trainer.session import Session

# The module and name of each trainer's class, and the module that attaches to it.
_TRAINERS = {
    ("transformers.trainer", "Trainer"): "huggingface.attachment",
    ("lightning.pytorch", "Trainer"): "lightning.unified",
    ("pytorch_lightning", "Trainer"): "lightning.standalone",
    ("composer.trainer", "Trainer"): "composer.adapter",
    ("mindspore.train", "Model"): "mindspore.adapter",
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
    """Watch everything that a trainer does from now on."""
    for (module, name), host in _TRAINERS.items():
        if is_instance(trainer, module, name):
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
            attach_to = import_object(f"stepwatch.hosts.{host}:attach_to")
            return Handle(session, attach_to(trainer, session))
    raise UnsupportedError(
        "attach() takes a Hugging Face, Lightning or Composer Trainer or a MindSpore Model, got "
        f"{type(trainer).__name__}. For a loop of your own, use stepwatch.Watch."
    )
