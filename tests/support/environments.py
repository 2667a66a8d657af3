"""Composer, MindSpore and DeepSpeed need environments of their own.

`--environment` says which one pytest runs in. A test marked with one of their names runs in that
environment, and every other test in `main`. What happens to be importable decides nothing.
`older-transformers` runs the Hugging Face tests of `main` that `_OLDER_RUNS` names.
"""

import functools
import os
from pathlib import Path

import pytest

from tests.support.hosts import ENVIRONMENT_VARIABLE, OLDER, OWN_ENVIRONMENTS

_TESTS = Path(__file__).parents[1]
# These import packages that only some environments have. Every other file is collected everywhere,
# so an entry that is missing here shows as an import error.
_IMPORTABLE_ONLY_IN = {
    ("composer",): ["hosts/composer", "compat/test_composer.py"],
    ("mindspore",): ["hosts/mindspore", "compat/test_mindformers.py"],
    ("deepspeed",): ["hosts/deepspeed"],
    ("main", "composer"): [
        "compression/test_quantization.py",
        "compression/test_two_ranks.py",
        "gpu/test_nvtx.py",
        "monitors/test_mlperf.py",
    ],
    ("main",): [
        "checkpoint/test_bitsandbytes.py",
        "checkpoint/test_other_weights.py",
        "checkpoint/test_remote.py",
        "cli",
        "cluster",
        "compat/test_fkat.py",
        "compat/test_llmcompressor.py",
        "compat/test_neuralops.py",
        "compression/test_company.py",
        "config/test_loading.py",
        "gpu/test_gpu_check.py",
        "gpu/test_on_each_device.py",
        "guards/test_online_learning.py",
        "hosts/automatic",
        "hosts/huggingface",
        "hosts/lightning",
        "replay",
        "report/browser",
        "sinks/test_prometheus.py",
        "sinks/test_trackers.py",
        "test_docs.py",
        "test_notebooks.py",
        "test_examples.py",
        "test_reference.py",
    ],
}
_OLDER_RUNS = (
    "hosts/huggingface/test_resume.py",
    "hosts/huggingface/test_trainer.py",
    "hosts/test_parity.py",
    "checkpoint/test_preemption.py",
    "checkpoint/test_saver.py",
    "checkpoint/test_verification.py",
    "guards/test_nonfinite.py",
    "guards/test_rollback.py",
)


def pytest_addoption(parser):
    parser.addoption("--environment", choices=["main", OLDER, *OWN_ENVIRONMENTS], default="main")


def pytest_configure(config):
    os.environ[ENVIRONMENT_VARIABLE] = config.getoption("environment")  # For child processes too.


@functools.cache
def _can_import(environment, path):
    if environment == OLDER:
        return any((_TESTS / name).is_relative_to(path) for name in _OLDER_RUNS)
    return all(
        environment in environments
        for environments, names in _IMPORTABLE_ONLY_IN.items()
        if any(path.is_relative_to(_TESTS / name) for name in names)
    )


def pytest_ignore_collect(collection_path, config):
    return None if _can_import(config.getoption("environment"), collection_path) else True


def pytest_collection_modifyitems(config, items):
    kept, others = [], []
    for item in items:
        environment = next(filter(item.get_closest_marker, OWN_ENVIRONMENTS), "main")
        if not _can_import(environment, item.path):
            raise pytest.UsageError(f"{item.nodeid} would never run: {environment} leaves it out")
        if config.getoption("environment") == OLDER and "huggingface" in item.nodeid:
            environment = OLDER
        (kept if environment == config.getoption("environment") else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = kept
