"""Each trainer's way to run a `Job`: `run(job, run_dir, **stepwatch_arguments)`."""

import importlib
import os
from collections.abc import Mapping

import pytest

ENVIRONMENT_VARIABLE = "STEPWATCH_TEST_ENVIRONMENT"
OWN_ENVIRONMENTS = ("composer", "mindspore")


def params(*names):
    """As parameters of a test, with their markers. `make check` takes only the plain loop."""
    marks = {"loop": (), **{name: getattr(pytest.mark, name) for name in OWN_ENVIRONMENTS}}
    return [pytest.param(name, marks=marks.get(name, pytest.mark.slow)) for name in names]


class _Hosts(Mapping):
    """Imported on first use, since each trainer adds seconds to every child process."""

    def __init__(self, *names):
        self._names = names
        self.params = params(*names)

    def __getitem__(self, name):
        return importlib.import_module(f"{__name__}.{name}")

    def __iter__(self):
        """Those that this environment has. The plain loop is in all of them."""
        here = os.environ.get(ENVIRONMENT_VARIABLE, "main")
        homes = {name: name if name in OWN_ENVIRONMENTS else "main" for name in self._names}
        return (name for name, home in homes.items() if name == "loop" or home == here)

    def __len__(self):
        return len(list(iter(self)))


TRAINERS = _Hosts("huggingface", "lightning", "composer")
HOSTS = _Hosts("loop", "huggingface", "lightning", "composer")
"""The trainers that use torch, and the plain loop."""
EVERY_HOST = params("loop", "huggingface", "lightning", "composer", "mindspore")
