"""The verdict as lines of text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from stepwatch.utils.messages import counted
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import Verdict, judge

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def describe_verdict(folder: Path) -> str:
    """Return the verdict for the end of a run. A healthy run gets one line."""
    verdict = judge(Glance(folder))
    made = f"{counted(len(verdict.checked), 'check')} made, {len(verdict.not_checked)} not"
    return printable(
        [f"stepwatch: {verdict.headline} {made}: stepwatch status {folder}", *answer_lines(verdict)]
    )


def answer_lines(verdict: Verdict) -> list[str]:
    return [
        *section("What went wrong", verdict.went_wrong),
        *section("What stepwatch did", verdict.did),
        *section("What to do next", verdict.next),
    ]


def check_lines(checked: Sequence[str], not_checked: Mapping[str, str]) -> list[str]:
    made = [", ".join(checked)] if checked else []
    return [*section("Checked", made), *section("Not checked", by_reason(not_checked))]


def by_reason(not_checked: Mapping[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, reason in not_checked.items():
        names[reason].append(name)
    return [f"{', '.join(each)}: {reason}" for reason, each in names.items()]


def printable(lines: Iterable[str]) -> str:
    """A terminal would obey an escape sequence in a name or a message."""
    return "\n".join(_CONTROL.sub(" ", line) for line in lines if line)


def section(title: str, items: Sequence[str]) -> list[str]:
    return [title, *(f"  - {item}" for item in items)] if items else []
