"""The adapter for `pytorch_lightning`."""

from pytorch_lightning import Callback

from stepwatch.hosts.lightning.adapter import Hooks


class PyTorchLightningCallback(Hooks, Callback):
    """For `pytorch_lightning.Trainer(callbacks=[...])`, with the arguments of `attach`."""


attach_to = PyTorchLightningCallback._attach
