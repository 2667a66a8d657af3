"""The adapter for `lightning.pytorch`."""

from functools import partial

from lightning.pytorch import Callback

from stepwatch.hosts.lightning import adapter


class LightningCallback(adapter.Hooks, Callback):
    """For `lightning.pytorch.Trainer(callbacks=[...])`, with the arguments of `attach`."""


attach_to = partial(adapter.attach_to, LightningCallback)
