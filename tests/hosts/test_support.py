"""Checks the support table in the docs, each column in its own environment."""

import importlib

import pytest

import stepwatch as sw
from stepwatch.config.loading import load_config
from stepwatch.config.registry import CALLBACKS
from tests.support import table, toy
from tests.support.hosts import EVERY_HOST, WAYS
from tests.support.hosts.job import Job
from tests.test_contract import REQUIRED

ARGUMENTS = REQUIRED | {"compression": "{recipe: [constant_pruning_modifier]}"}


def failures(name, callback, run_dir):
    """`None` if it is refused."""
    host = WAYS[name]
    options = {"callbacks": [callback], "defaults": False, "sinks": []}
    try:
        if name == "mindspore":
            sw.attach(model := host.model_for(), run_dir=run_dir, **options)
            model.train(1, host.dataset())
        else:
            host.run(Job(steps=4), run_dir, **options)
    except sw.UnsupportedError as error:
        assert f"{type(callback).__name__} needs" in str(error)
        return None
    return toy.manifest(run_dir)["starts"][0]["callbacks"][type(callback).__name__]["failures"]


@pytest.mark.parametrize("key", CALLBACKS.built_in)
@pytest.mark.parametrize("name", EVERY_HOST + WAYS.params)
def test_the_table_says_what_runs_and_what_is_refused(name, key, tmp_path):
    cls = CALLBACKS.built_in[key]
    (tmp_path / "config.yaml").write_text(f"callbacks:\n  {key}: {ARGUMENTS.get(key, '')}")
    (callback,) = load_config(tmp_path / "config.yaml").callbacks
    cell = table.cell(key, name)
    assert failures(name, callback, tmp_path / "run") == (0 if cell == "yes" else None)
    if cell not in ("yes", "no"):
        assert cell == '`action="warn"`'
        assert failures(name, cls(action="warn"), tmp_path / "warning") == 0


@pytest.mark.parametrize("name", EVERY_HOST[1:])
def test_a_callback_in_a_trainers_own_list_fails_at_once_with_the_line_to_write(name):
    host, own = importlib.import_module(f"tests.support.hosts.{name}"), [sw.GradMonitor()]
    attempts = {
        "huggingface": [
            lambda: host.trainer_for(Job(), "out", trainer_callbacks=own),
            lambda: host.trainer_for(Job(), "out").add_callback(own[0]),
        ],
        "lightning": [
            lambda: host.trainer_for(Job(), "root", callbacks=own),
            lambda: host.trainer_for(Job(), "root", callbacks=own[0]),
            lambda: importlib.import_module("pytorch_lightning").Trainer(callbacks=own),
        ],
        "composer": [lambda: host.trainer_for(Job(), callbacks=own)],
        "mindspore": [
            lambda: host.model_for().train(1, host.dataset(), own),
            lambda: host.model_for().eval(host.dataset(), own[0]),
        ],
    }
    for attempt in attempts[name]:
        line = r"stepwatch.attach\((trainer|model), callbacks=\[GradMonitor\(...\)\]\)"
        with pytest.raises(sw.ConfigError, match=line):
            attempt()
