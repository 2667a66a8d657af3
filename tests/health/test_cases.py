"""The benchmark's short trainings on one rank. Memory, whose heap is reused, has its own tests."""

import pytest

from benchmarks.health.cases import CASES, fill_cache, leak
from benchmarks.health.trainers import TRAINERS
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import judge

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=[pytest.mark.composer] * (case.trainer == "composer"))
        for name, case in CASES.items()
        if case.ranks == 1 and case.steps <= 200 and case.after_step not in (leak, fill_cache)
    ],
)
def test_a_bug_is_named_and_a_healthy_training_is_not_accused(case, run_dir):
    TRAINERS[case.trainer](case, run_dir, 0)
    verdict = judge(Glance(run_dir))
    expected = [case.check, *case.also] if case.check else []
    assert [each["check"] for each in verdict.findings] == expected
    assert (verdict.health in ("healthy", "recovered")) == (case.check is None)
    assert not [reason for reason in verdict.not_checked.values() if "failed" in reason]
