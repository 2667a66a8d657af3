"""Each trainer's way to run a `Job`: `run(job, run_dir, **stepwatch_arguments)`."""

import importlib
import os
from collections.abc import Mapping

import pytest

ENVIRONMENT_VARIABLE = "STEPWATCH_TEST_ENVIRONMENT"
OWN_ENVIRONMENTS = ("composer", "mindspore", "deepspeed")
OLDER = "older-transformers"


def home_of(name):
    return library if (library := name.partition(".")[0]) in OWN_ENVIRONMENTS else "main"


def params(*names):
    """As parameters of a test, with their markers. `make check` takes only the plain loops."""

    def marks(name):
        if (home := home_of(name)) != "main":
            return getattr(pytest.mark, home)
        return () if name in ("loop", "observed") else pytest.mark.slow

    return [pytest.param(name, marks=marks(name)) for name in names]


class _Hosts(Mapping):
    """Imported on first use, since each trainer adds seconds to every child process."""

    def __init__(self, *names):
        self.names = names
        self.params = params(*names)

    def __getitem__(self, name):
        module, _, way = name.partition(".")
        found = importlib.import_module(f"{__name__}.{module}")
        return getattr(found, way) if way else found

    def __iter__(self):
        """Those that this environment has. The plain loop is in all of them."""
        here = os.environ.get(ENVIRONMENT_VARIABLE, "main").replace(OLDER, "main")
        return (name for name in self.names if name == "loop" or home_of(name) == here)

    def __len__(self):
        return len(list(iter(self)))


TRAINERS = _Hosts("huggingface", "lightning", "composer")
HOSTS = _Hosts("loop", "huggingface", "lightning", "composer")
"""The trainers that use torch, and the plain loop."""
EVERY_HOST = params("loop", "huggingface", "lightning", "composer", "mindspore")

OBSERVED = ("observed", "accelerate.observed", "fabric.observed", "deepspeed.observed")
RESUMING = ("accelerate.watched", "fabric.watched", "lightning.manual")
RESUMING += ("deepspeed.watched", "deepspeed.trainer")
WAYS = _Hosts(*OBSERVED, *RESUMING)
"""Further ways in, which share most of their code with one of the `HOSTS`."""
