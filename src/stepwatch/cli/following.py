"""The output of `stepwatch status`, as text or JSON, and its exit code."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from stepwatch.utils.errors import StepwatchError
from stepwatch.verdict import status
from stepwatch.verdict.glance import Glance, names_of
from stepwatch.verdict.judge import Health, judge, worst
from stepwatch.verdict.text import printable

POLL_S = 2.0
_EXIT_CODES = {"attention": 3, "failed": 4}
"""1 is an error of ours, and 2 a wrong command line."""


class Following:
    def __init__(self, folders: Sequence[Path], complain: Callable[[str], None]) -> None:
        self._complain, self._has_complained = complain, False
        self._runs = [run for each in folders if (run := self._read(each))]
        self._is_several = len(folders) > 1
        self._healths: dict[str, Health] = {}

    def updates(self, *, follow: bool, as_json: bool) -> Iterator[str]:
        """Yield each run's status. With `follow`, yield again on each change until all end."""
        runs = dict(zip(names_of(self._runs), self._runs, strict=True))
        printed: dict[str, tuple[object, int]] = {}
        while True:
            for name, run in runs.items():
                verdict = judge(run)
                self._healths[name] = verdict.health
                current = verdict.state, verdict.health, run.incidents.count, len(run.starts)
                before, step = printed.get(name, (None, -1))
                if as_json and (current, run.step) != (before, step):
                    yield status.as_json(run, verdict)
                elif current != before:
                    gap = "\n" * (self._is_several and bool(printed))
                    yield gap + status.as_text(run, verdict, name)
                elif run.step != step:
                    whose = f"{name}: " * self._is_several
                    yield printable([f"{whose}Step {run.step:,}  {status.figures(run)}"])
                printed[name] = current, run.step
            if not (follow and any(run.is_live for run in runs.values())):
                return
            time.sleep(POLL_S)
            runs = {name: run for name, run in runs.items() if self._read(run)}

    def exit_code(self, *, by_verdict: bool) -> int:
        code = _EXIT_CODES.get(worst("healthy", *self._healths.values()), 0)
        return (code if by_verdict else 0) or int(self._has_complained)

    def _read(self, run: Path | Glance) -> Glance | None:
        """One folder that cannot be read does not hide the others."""
        try:
            if not isinstance(run, Glance):
                return Glance(run)
            run.refresh()
        except StepwatchError as error:
            self._complain(str(error))
            self._has_complained = True
            return None
        return run
