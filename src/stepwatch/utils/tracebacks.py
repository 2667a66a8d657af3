"""Finds the real error behind a crash, and the user's own line that led to it."""

import re
import sysconfig
import traceback
from pathlib import Path
from typing import NamedTuple

from stepwatch.utils.errors import describe

# torch raises a worker's error again in the main process, with the worker's traceback as its text.
_RELAYED = re.compile(r"Caught \w+ in (?P<where>[^\n]*)\.\nOriginal (?P<traceback>.*)", re.DOTALL)
_FRAME = re.compile(
    r'^  File "(.*)", line (\d+), in .*\n(?:    (.*)\n)?(?:    .*\n)*', re.MULTILINE
)
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class Line(NamedTuple):
    file: str
    number: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def is_users(self) -> bool:
        path = Path(self.file)
        libraries = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]
        is_library = _PACKAGE_FOLDERS & set(path.parts) or any(map(path.is_relative_to, libraries))
        return not (is_library or self.file.startswith("<frozen "))


class Origin(NamedTuple):
    """`worker` is a phrase such as "DataLoader worker process 0"."""

    error: str
    users_line: Line | None
    raised_at: Line | None
    worker: str | None = None


def origin_of(error: BaseException) -> Origin:
    text, worker, trace = describe(error), None, error.__traceback__
    callers = traceback.extract_stack(trace.tb_frame)[:-1] if trace else []
    frames = [*callers, *traceback.extract_tb(trace)]
    if cause := error.__cause__:  # A library has wrapped the error in one of its own.
        text = f"{text} (caused by {describe(cause)})"
        frames += traceback.extract_tb(cause.__traceback__)
    lines = [Line(each.filename, each.lineno or 0, each.line or "") for each in frames]
    relayed = _RELAYED.search(describe(error))
    if relayed and (found := list(_FRAME.finditer(relayed["traceback"]))):
        text, worker = relayed["traceback"][found[-1].end() :].strip(), relayed["where"]
        lines += [Line(each[1], int(each[2]), each[3] or "") for each in found]
    users = [each for each in lines if each.is_users]
    return Origin(text, users[-1] if users else None, lines[-1] if lines else None, worker)
