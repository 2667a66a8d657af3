"""Reads what a training script has printed."""

import re

from stepwatch.replay.columns import matches
from stepwatch.replay.log import Log, Row, log_of
from stepwatch.utils.errors import ConfigError

_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d*\.?\d+\.?(?:e[-+]?\d+)?|nan\b|inf\b)"
_FIRST_WORD = (
    "train|training|val|valid|validation|eval|test|dev|lm|total|avg|average|mean|grad|gradient"
    "|learning|loss|global|params|param|weight|skipped|nan|best|min|max"
)
_PAIR = re.compile(
    rf"(?<![\w./-])(?P<name>(?:(?:{_FIRST_WORD})[ -])?[a-z_][\w/]*+)['\"]?"
    rf"(?:\s*[:=]\s*|\s+)(?:['\"\[#]\s*|tensor\(|np\.float\d+\()?(?P<value>{_NUMBER})"
    r"(?!:?\d|(?:ms|s|it)?/(?:it|s|step)\b)",
    re.IGNORECASE,
)
# `[3][ 50/500]` in torchvision and MMEngine, `Train: 3 [ 50/500` in timm.
_EPOCH_AND_STEP = re.compile(r"(?:\[\s*|(?:epoch|train):?\s*)(\d+)\]?\s*\[\s*(\d+)/\s*\d+", re.I)
_PROGRESS_BAR = re.compile(r"(\d+)/\d+ \[[\d:]+<")
_COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_ITERATION = re.compile(r"iter\(train\)\s*\[\s*(\d+)/", re.IGNORECASE)
_IS_EVALUATION = re.compile(
    r"(?:^|[\s(\[*])(?:val|valid|validat(?:ion|ing|e)|eval|evaluat(?:ion|ing|e)|test|testing)"
    r"(?:[)\]:]| set| loss at| epoch| \d+:)",
    re.IGNORECASE,
)
_RUNNING_AVERAGE = re.compile(rf"loss:?\s*{_NUMBER}\s*\(\s*({_NUMBER})\)", re.IGNORECASE)
_GROUPS = {"step", "epoch", "loss", "grad_norm", "lr", "eval_loss", "reward"}


def read_text_log(text: str, pattern: str | None) -> Log:
    numbered = enumerate(_COLOURS.sub("", text).split("\n"), start=1)
    lines = [(f"line {number}", line) for number, raw in numbered for line in raw.split("\r")]
    if pattern is None:
        bars = _Bars()
        rows = [Row(place, bars.values_in(line)) for place, line in lines]
        return log_of((row for row in rows if row.values), repeats_steps=bars.step is not None)
    own = _compiled(pattern)
    rows = [Row(place, found.groupdict()) for place, line in lines if (found := own.search(line))]
    if not rows:
        raise ConfigError(f"no line matches the pattern {pattern!r}")
    return log_of(rows)


class _Bars:
    """Gives a line without a step that of the progress bar. Each new bar is an epoch."""

    def __init__(self) -> None:
        self.step: int | None = None
        self._epoch = 0

    def values_in(self, line: str) -> dict[str, str]:
        values = _values_in(line)
        if _IS_EVALUATION.search(line) and not matches("eval_loss", values, None):
            return _evaluation_in(line, values)
        has_loss = bool(matches("loss", values, None))
        if bar := _PROGRESS_BAR.search(line):
            if has_loss:
                self._epoch += self.step is not None and int(bar[1]) < self.step
                values.setdefault("epoch", str(self._epoch))
            # Hugging Face prints its log beside a bar that has no loss, and has other bars too.
            if has_loss or (not self._epoch and int(bar[1]) >= (self.step or 0)):
                self.step = int(bar[1])
        if self.step is not None and has_loss and not matches("step", values, None):
            values["step"] = str(self.step)
        return values


def _values_in(line: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in _PAIR.finditer(line):
        values.setdefault(pair["name"].lower(), pair["value"])
    if position := _EPOCH_AND_STEP.search(line):
        values |= {"epoch": position[1], "step": position[2]}
    elif position := _ITERATION.search(line):
        values["step"] = position[1]
    return values


def _evaluation_in(line: str, values: dict[str, str]) -> dict[str, str]:
    """The lines of one evaluation all join the latest step, so its last one counts."""
    if average := _RUNNING_AVERAGE.search(line):
        return {"val loss": average[1]}
    names = matches("loss", values, None)
    return {"val loss": values[names[0]]} if names else {}


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"--pattern is not a regular expression: {error}") from None
    if "loss" not in compiled.groupindex:
        raise ConfigError(
            r"--pattern needs a group named loss, as in 'it (?P<step>\d+) L=(?P<loss>\S+)'. "
            f"These groups are read: {', '.join(sorted(_GROUPS))}."
        )
    return compiled
