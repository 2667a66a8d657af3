"""The samples in the README and the docs run, and their links lead somewhere."""

import math
import re
from pathlib import Path

import pytest
import torch

import stepwatch as sw
from stepwatch.config.loading import load_config
from tests.support import toy
from tests.support.hosts.huggingface import trainer_for
from tests.support.hosts.job import Job
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(language):
    pattern = rf"```{language}\n(.*?)```"
    found = [
        (page.name, code) for page in PAGES for code in re.findall(pattern, page.read_text(), re.S)
    ]
    return [pytest.param(code, id=name) for name, code in found if not code.startswith("trainer:")]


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


@pytest.mark.parametrize("text", samples("yaml"))
def test_yaml_samples_load(text):
    Path("stepwatch.yaml").write_text(text)
    assert load_config("stepwatch.yaml").callbacks


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]
