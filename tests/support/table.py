"""Reads the support table in the docs."""

import functools
import re

from stepwatch.config.registry import CALLBACKS
from tests.support.processes import ROOT

COLUMNS = {
    "`observe`, `run`": ["observed", "accelerate.observed", "fabric.observed"],
    "`Watch`": ["loop", "accelerate.watched", "fabric.watched"],
    "Hugging Face": ["huggingface"],
    "Lightning": ["lightning"],
    "Composer": ["composer"],
    "MindSpore": ["mindspore"],
    "Manual optimization": ["lightning.manual"],
    "DeepSpeed": ["deepspeed.watched", "deepspeed.trainer"],
    "Pipeline": ["pipeline"],
}


@functools.cache
def _cells():
    text = (ROOT / "docs/trainers.md").read_text().split("\n| Callback |")[1].split("\n\n")[0]
    header, _, *lines = (
        [each.strip() for each in line.strip("|").split("|")] for line in text.splitlines()
    )
    return {
        (name, way): cell
        for names, *cells in lines
        for name in re.findall(r"`(\w+)`", names)
        for column, cell in zip(header, cells, strict=True)
        for way in COLUMNS[column]
    }


def cell(key, way):
    """`key` is a callback's name in YAML."""
    if way == "deepspeed.observed":
        return min(cell(key, "observed"), cell(key, "deepspeed.watched"))
    return _cells()[CALLBACKS.built_in[key].__name__, way]


def is_supported(key, way):
    return cell(key, way) == "yes"
