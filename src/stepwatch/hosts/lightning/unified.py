"""The adapter for `lightning.pytorch`."""

from lightning.pytorch import Callback

from stepwatch.hosts.lightning.adapter import Hooks


class LightningCallback(Hooks, Callback):
    """For `lightning.pytorch.Trainer(callbacks=[...])`, with the arguments of `attach`."""


attach_to = LightningCallback._attach
