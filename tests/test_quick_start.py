"""Each host's script on the quick start page, in that host's environment."""

import re
from pathlib import Path

import pytest

import stepwatch as sw
from tests.support import toy
from tests.support.hosts import EVERY_HOST
from tests.support.processes import ROOT

ORDER = ["loop", "huggingface", "lightning", "composer", "mindspore"]


@pytest.mark.parametrize("name", EVERY_HOST)
def test_the_script_learns_and_a_second_start_finds_it_finished(name):
    scripts = re.findall(r"```python\n(.*?)```", (ROOT / "docs/quick-start.md").read_text(), re.S)
    for _ in range(2):
        exec(dict(zip(ORDER, scripts, strict=True))[name], {"__name__": "script"})
    run_dir = Path("runs/circle")
    assert [each["end_step"] for each in toy.manifest(run_dir)["starts"]] == [96, 96]
    assert min(toy.values(run_dir, "train/loss")[-5:]) < 0.2
    assert sw.read_incidents(run_dir) == []
