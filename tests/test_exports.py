import ast
from pathlib import Path

import pytest

import stepwatch as sw
from stepwatch.config.registry import CALLBACKS, SINKS
from tests.support.processes import python


def test_type_checkers_see_the_names_that_exist():
    tree = ast.parse(Path(sw.__file__).read_text())
    declared = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)} - {None}
    assert declared == {*sw.__all__, *sw._PACKAGE_OF}


def test_every_built_in_is_exported():
    for cls in [*CALLBACKS.built_in.values(), *SINKS.built_in.values()]:
        assert getattr(sw, cls.__name__) is cls


@pytest.mark.slow
def test_no_export_imports_a_trainer_or_an_optional_package():
    modules = python(
        "-c", "import sys; from stepwatch import *; print(*sys.modules)"
    ).stdout.split()
    optional = {"transformers", "accelerate", "lightning", "pytorch_lightning", "tensorboard"}
    optional |= {"torchao", "wandb", "mlflow", "prometheus_client"}
    assert "torch" in modules
    assert not optional.intersection(modules)
