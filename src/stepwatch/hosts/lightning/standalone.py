"""The adapter for `pytorch_lightning`."""

from functools import partial

from pytorch_lightning import Callback

from stepwatch.hosts.lightning import adapter


class PyTorchLightningCallback(adapter.Hooks, Callback):
    """For `pytorch_lightning.Trainer(callbacks=[...])`, with the arguments of `attach`."""


attach_to = partial(adapter.attach_to, PyTorchLightningCallback)
