"""The adapter for `lightning.pytorch`."""

from functools import partial

from lightning.pytorch import Callback

from stepwatch.hosts.lightning import adapter


class LightningCallback(adapter.Hooks, Callback):
    """Adds stepwatch to a `lightning.pytorch.Trainer` through its own `callbacks=` list.

    It is an alternative to `attach`, and also works in LightningCLI. List it last, so that the
    other callbacks have seen a step before stepwatch saves it.

    Three more adapters take the same arguments: `PyTorchLightningCallback` for `pytorch_lightning`,
    `ComposerCallback` for Composer and `MindSporeCallback` for MindSpore.

    Args:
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
    """


attach_to = partial(adapter.attach_to, LightningCallback)
