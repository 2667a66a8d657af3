"""Spreads the test files over the workers to end together, and keeps garbage collection short."""

import gc

import pytest

# These start real processes and take minutes. Begun last, one would leave the other cores idle.
SLOW = (
    "test_exact_resume.py",
    "test_slurm.py",
    "test_drill.py",
    "test_any_host.py",
    "test_contract.py",
    "test_ways.py",
    "test_run.py",
    "test_two_ranks.py",
    "test_cases.py",
    "test_layouts.py",
    "test_nsys.py",
    "test_cli.py",
    "test_hang.py",
    "test_examples.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: SLOW.index(item.path.name) if item.path.name in SLOW else len(SLOW))
    gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish():
    """Accelerate collects in every run, and would walk all modules imported so far each time."""
    gc.collect()
    gc.freeze()
