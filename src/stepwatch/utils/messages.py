"""Warnings, and helpers for the text of messages."""

import logging
from collections.abc import Sequence

# Not `warnings`: under `-W error` a warning would become an exception in the training loop.
logger = logging.getLogger("stepwatch")


def warn(message: str, cause: BaseException | None = None) -> None:
    logger.warning("stepwatch: %s", message, exc_info=cause)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Sequence[object], shown: int = 3) -> str:
    more = len(names) - shown
    return ", ".join(map(str, names[:shown])) + (f" and {more} more" if more > 0 else "")


INEXACT = "this resume may not be exact"
