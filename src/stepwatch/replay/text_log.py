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
_IS_EVALUATION = re.compile(
    r"(?:^|[\s(\[*])(?:val|valid|validation|eval|test)(?:\)|\]|:| set)", re.I
)
_GROUPS = {"step", "epoch", "loss", "grad_norm", "lr", "eval_loss", "reward"}


def read_text_log(text: str, pattern: str | None) -> Log:
    own = None if pattern is None else _compiled(pattern)
    rows, has_bars, bar_step = [], False, None
    for number, raw in enumerate(_COLOURS.sub("", text).split("\n"), start=1):
        for line in raw.split("\r"):
            if own:
                found = own.search(line)
                values = {k: v for k, v in found.groupdict().items() if v} if found else {}
            else:
                values = _values_in(line)
                if bar := _PROGRESS_BAR.search(line):
                    has_bars, bar_step = True, bar[1]
                # Hugging Face prints its log beside the bar, with no step of its own.
                if bar_step and not matches("step", values, None) and "eval_loss" not in values:
                    values["step"] = bar_step
            if values:
                rows.append(Row(f"line {number}", values))
    if own and not rows:
        raise ConfigError(f"no line matches the pattern {pattern!r}")
    return log_of(rows, repeats_steps=has_bars)


def _values_in(line: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in _PAIR.finditer(line):
        values.setdefault(pair["name"].lower(), pair["value"])
    if position := _EPOCH_AND_STEP.search(line):
        values |= {"epoch": position[1], "step": position[2]}
    if "loss" in values and _IS_EVALUATION.search(line):
        return {"val loss": values["loss"]}
    return values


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
