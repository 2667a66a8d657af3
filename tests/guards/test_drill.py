"""The fault drill, cut short."""

import json

import pytest

from tests.support.processes import ROOT, python

pytestmark = [pytest.mark.slow, pytest.mark.external]


def test_each_fault_is_caught_and_the_run_ends_near_the_clean_loss():
    name = "loop"  # `make bench-fault_drill` has the trainers.
    options = ["--hosts", name, "--steps", 200, "--guarded-only", "--json"]
    result = json.loads(python(ROOT / "benchmarks/fault_drill.py", *options).stdout)[name]
    rows = {row["fault"]: row for row in result["faults"]}

    assert result["identical_without_fault"]
    assert all(row["guarded"] <= 1.05 * row["clean"] for row in rows.values())
    assert [rows[fault]["rank"] for fault in ("nan", "spike", "hang")] == [1, 1, 1]
    assert [rows[fault]["steps_lost"] for fault in ("nan", "spike", "hang")] == [1, 1, 4]
    assert rows["hang"]["guarded"] == rows["hang"]["clean"]
