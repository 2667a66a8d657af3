"""The errors stepwatch raises, and the hints that go into them."""

import difflib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

KeyPath = tuple[str | int, ...]


class StepwatchError(Exception):
    """The base class of every error that stepwatch raises on purpose."""


class ConfigError(StepwatchError, ValueError):
    """An argument or a configuration is invalid."""


class UnsupportedError(StepwatchError):
    """The trainer cannot support a callback or a training set-up correctly."""


class RunFolderError(StepwatchError):
    """A run folder cannot be used or read."""


class FolderInUseError(RunFolderError):
    """Another run that is still going has the folder."""


class CheckpointError(StepwatchError):
    """A checkpoint cannot be written, or cannot be resumed from."""


class CheckpointExistsError(CheckpointError, FileExistsError):
    """The checkpoint folder already has checkpoints from later steps than the run's current one."""


class OtherRunError(CheckpointError):
    """The folder holds another run. A launch that ends with this leaves no trace in its records."""


class SubmissionExistsError(StepwatchError, FileExistsError):
    """An existing MLPerf result would be overwritten."""


class GuardError(StepwatchError):
    """A guard has ended a run that it could not recover. The run's incidents have the evidence."""


class Problem(NamedTuple):
    """One configuration error, and the path of keys that leads to the invalid value."""

    path: KeyPath
    message: str

    def under(self, *keys: str | int) -> "Problem":
        return Problem((*keys, *self.path), self.message)

    def __str__(self) -> str:
        where = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path)
        return f"{where.removeprefix('.')}: {self.message}" if where else self.message


class ArgumentError(ConfigError):
    """Errors that keep their key paths, so that the loader of a file can add line numbers."""

    def __init__(self, problems: Sequence[Problem], owner: str = "") -> None:
        super().__init__(problems, owner)
        self.problems = problems
        self.owner = owner

    def __str__(self) -> str:
        prefix = f"{self.owner}: " if self.owner else ""
        return "\n".join(f"{prefix}{problem}" for problem in self.problems)


def unknown(what: str, name: object, valid: Iterable[str]) -> str:
    """Return an "unknown name" message that suggests the closest valid name, or lists them all."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1)
    if nearest:
        return f"unknown {what} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {what} {name!r}; valid: {', '.join(names) or 'none'}"


def describe(error: BaseException) -> str:
    """Return an exception's type and text, even if its `__str__` raises."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
