"""Tells a user who has put one of our callbacks into a trainer's own list what to write instead.

It goes by the name of the caller's module. There is no other way: MindSpore and Hugging Face's
`add_callback` look only at a callback's class, and call nothing on it.
"""

from types import FrameType

from stepwatch.utils.errors import ConfigError

# The modules in which trainers sort their callbacks by class, before they fail on one of ours with
# an error that names no cause. None of them has another reason to look at one.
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
    if asker.f_code.co_name == "__instancecheck__" and asker.f_back:  # Of an abstract class.
        asker = asker.f_back
    if target := _SORTERS.get(asker.f_globals.get("__name__", "")):
        raise ConfigError(
            f"{cls.__name__} is a stepwatch callback, and does not go into the trainer's own list. "
            f"Take it out, and write: stepwatch.attach({target}, callbacks=[{cls.__name__}(...)])"
        )
