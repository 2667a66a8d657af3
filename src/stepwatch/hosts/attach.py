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
    objective: str = "auto",
) -> Handle:
    """Add stepwatch to a trainer, and watch all its training and evaluation from now on.

    Call it before `train()` or `fit()`. If a callback cannot work in the trainer's set-up, a
    default one is dropped with a warning, and one that you passed raises `UnsupportedError`.

    Args:
        trainer: A Hugging Face, Lightning or Composer `Trainer`, or a MindSpore `Model`.
        callbacks: Callbacks to run in addition to `defaults()`. A callback of the same class as a
            default one replaces it.
        config: More callbacks and sinks, as the path of a YAML file or a mapping with the same
            content.
        defaults: If false, the default callbacks are not added. The two default guards stay if you
            pass a `Rollback`, which depends on them.
        sinks: Where to send metrics, incidents and files, instead of the console and the trainer's
            own loggers. The run folder is always written.
        run_dir: The run folder. By default `runs/<run_name>`.
        run_name: The run's name. By default the name of the script.
        resume: Whether to continue from the newest valid stepwatch checkpoint. If false, an earlier
            run in the folder is moved aside.
        objective: `supervised`, `reinforcement` or `adversarial`. Only under `supervised` does a
            rising loss mean a worse model. With `auto`, stepwatch recognizes it from the run.

    Returns:
        A `Handle`, to log your own metrics and to detach.
    """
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
                objective=objective,
                has_loggers=True,
            )
            attachment = Attachment(plan)
            attach_to = import_object(f"stepwatch.hosts.{host}:attach_to")
            return Handle(attachment, attach_to(trainer, attachment))
    raise UnsupportedError(
        "attach() takes a Hugging Face, Lightning or Composer Trainer or a MindSpore Model, got "
        f"{type(trainer).__name__}. For a loop of your own, use stepwatch.observe or "
        "stepwatch.Watch."
    )
