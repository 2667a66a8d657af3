"""Warnings that are given once."""

import logging

# Not `warnings`: under `-W error` a warning would become an exception in the training loop.
logger = logging.getLogger("stepwatch")


def warn(message: str, cause: BaseException | None = None) -> None:
    logger.warning("stepwatch: %s", message, exc_info=cause)


class Notices:
    """Remembers what one run has already said."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)
