"""Raises a helpful error when a stepwatch callback is put into a trainer's own callback list.

The trainer is recognised by the name of the calling module. There is no other way: MindSpore and
Hugging Face's `add_callback` only inspect a callback's class, and call none of its methods.
"""

from types import FrameType

from stepwatch.utils.errors import ConfigError

# In these modules, trainers check the class of each callback and then fail on a stepwatch callback
# with an unhelpful error. The modules have no other reason to inspect a stepwatch callback.
_SORTERS = {
    "transformers.trainer_callback": "trainer",
    "lightning.pytorch.trainer.trainer": "trainer",
    "pytorch_lightning.trainer.trainer": "trainer",
    "lightning.pytorch.trainer.connectors.callback_connector": "trainer",
    "pytorch_lightning.trainer.connectors.callback_connector": "trainer",
    "composer.trainer.trainer": "trainer",
    "mindspore.train.model": "model",
}


def refuse_if_a_trainer_asks(cls: type, asker: FrameType) -> None:
    if asker.f_code.co_name == "__instancecheck__" and asker.f_back:  # Called through an ABC.
        asker = asker.f_back
    if target := _SORTERS.get(asker.f_globals.get("__name__", "")):
        raise ConfigError(
            f"{cls.__name__} is a stepwatch callback, and does not go into the trainer's own list. "
            f"Take it out, and write: stepwatch.attach({target}, callbacks=[{cls.__name__}(...)])"
        )
