"""`help()` describes the arguments of `attach` in the same words on each adapter."""

import ast

import pytest

import stepwatch as sw
from tests.support.processes import ROOT

ADAPTERS = {
    "LightningCallback": "lightning/unified.py",
    "PyTorchLightningCallback": "lightning/standalone.py",
    "ComposerCallback": "composer/adapter.py",
    "MindSporeCallback": "mindspore/adapter.py",
}


def shared_arguments(docstring):
    return docstring[docstring.index("    callbacks: ") :].split("\n\n")[0].split()


@pytest.mark.parametrize("name", ADAPTERS)
def test_each_adapter_describes_the_arguments_of_attach(name):
    # Read from the source, since no environment has every trainer installed.
    module = ast.parse((ROOT / "src/stepwatch/hosts" / ADAPTERS[name]).read_text())
    (cls,) = (each for each in module.body if getattr(each, "name", None) == name)
    assert shared_arguments(ast.get_docstring(cls)) == shared_arguments(sw.attach.__doc__)
