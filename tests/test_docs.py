"""The samples in the README and the docs run, and their links lead somewhere."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stepwatch as sw
from stepwatch.config.loading import load_config
from stepwatch.config.registry import CALLBACKS
from stepwatch.utils.configurable import fields_of
from tests.support import toy
from tests.support.hosts.huggingface import trainer_for
from tests.support.hosts.job import Job
from tests.support.processes import ROOT, environment, free_port

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def samples(language):
    pattern = rf"```{language}\n(.*?)```"
    found = [
        (page.name, code) for page in PAGES for code in re.findall(pattern, page.read_text(), re.S)
    ]
    # LightningCLI's sample and the quick start's scripts have tests of their own.
    return [
        pytest.param(code, id=name)
        for name, code in found
        if not code.startswith("trainer:") and (name, language) != ("quick-start.md", "python")
    ]


@pytest.mark.parametrize("code", samples("python"))
def test_python_samples_run(code):
    toy.train("runs/gpt", 1)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    names = {"sw": sw, "torch": torch, "math": math, "model": model, "optimizer": optimizer}
    names["scheduler"] = torch.optim.lr_scheduler.ConstantLR(optimizer)
    names["loader"], names["loss_fn"] = toy.batches(4), torch.nn.MSELoss()
    names["trainer"] = trainer_for(Job(), "out")
    exec(code, names)
    if "observer" in names:
        names["observer"].close()


@pytest.mark.parametrize("text", samples("yaml"))
def test_yaml_samples_load(text):
    Path("stepwatch.yaml").write_text(text)
    assert load_config("stepwatch.yaml").callbacks


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", [each for each in samples("sh") if "make " not in each.values[0]]
)
def test_shell_samples_run(script):
    for name in ("gpt", "circle", "a", "b"):
        toy.train(f"runs/{name}", 2)
    Path("train.py").write_text("open('started', 'a')")
    Path("srun").write_text('#!/bin/sh\nexec "$@"')  # There is no Slurm here.
    Path("srun").chmod(0o755)
    path = os.pathsep.join([str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {**environment(), "PATH": path, "PET_MASTER_PORT": str(free_port())}
    subprocess.run(["bash", "-ec", script], env=variables, check=True, timeout=120)
    assert Path("started").exists() == ("train.py" in script)


@pytest.mark.parametrize("text", [each for each in samples("yaml") if each.id == "recipes.md"])
def test_the_recipes_train(text, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    Path("stepwatch.yaml").write_text(text)
    toy.train("runs/gpt", 10, config="stepwatch.yaml")
    (start,) = toy.manifest(Path("runs/gpt"))["starts"]
    assert (start["end_step"], {each["failures"] for each in start["callbacks"].values()}) == (
        10,
        {0},
    )


@pytest.mark.parametrize("cls", CALLBACKS.built_in.values(), ids=CALLBACKS.built_in)
def test_each_callback_has_an_entry_that_names_all_its_arguments(cls):
    index = (ROOT / "docs/reference.md").read_text()
    ((page, anchor, star),) = re.findall(rf"\[`{cls.__name__}`\]\(([^#]*)#([^)]*)\)(\*?)", index)
    sections = re.split(r"^## ", (ROOT / "docs" / page).read_text(), flags=re.M)
    (entry,) = (each for each in sections if anchor_of(each.partition("\n")[0]) == anchor)
    arguments = fields_of(cls).keys() - {cls.extra_arguments_field}
    assert [name for name in arguments if not re.search(rf"[`( ]{name}[`=,)]", entry)] == []
    assert bool(star) == (cls in map(type, sw.defaults()))


def anchor_of(title):
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in map(anchor_of, titles)
