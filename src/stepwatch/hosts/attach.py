"""`attach`: stepwatch for a trainer."""

import os
from collections.abc import Sequence
from typing import Any

from stepwatch.api.callback import Callback
from stepwatch.api.sink import Sink
from stepwatch.config.loading import ConfigSource
from stepwatch.config.planning import make_plan
from stepwatch.hosts.common.attachment import Attachment, Handle
from stepwatch.utils.errors import UnsupportedError
from stepwatch.utils.imports import import_object, is_instance

# The module and name of each trainer's class, and the module that attaches to it.
_TRAINERS = {
    ("transformers.trainer", "Trainer"): "huggingface.adapter",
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
            attachment = Attachment(plan)
            attach_to = import_object(f"stepwatch.hosts.{host}:attach_to")
            return Handle(attachment, attach_to(trainer, attachment))
    raise UnsupportedError(
        "attach() takes a Hugging Face, Lightning or Composer Trainer or a MindSpore Model, got "
        f"{type(trainer).__name__}. For a loop of your own, use stepwatch.Watch."
    )
