"""Each host's way to run a `Job`: `run(job, run_dir, **stepwatch_arguments)`."""

import importlib
import importlib.util
from collections.abc import Mapping


class _Hosts(Mapping):
    """Imported on first use, since each trainer adds seconds to every child process."""

    def __init__(self, *names):
        self._names = names

    def __getitem__(self, name):
        return importlib.import_module(f"{__name__}.{name}")

    def __iter__(self):
        return iter(self._names)

    def __len__(self):
        return len(self._names)


# Composer has an environment of its own, with the plain loop to compare it with.
IS_COMPOSERS_VENV = importlib.util.find_spec("composer") is not None
TRAINERS = _Hosts("composer") if IS_COMPOSERS_VENV else _Hosts("huggingface", "lightning")
HOSTS = _Hosts("loop", *TRAINERS)
