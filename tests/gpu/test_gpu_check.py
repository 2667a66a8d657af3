import json
from pathlib import Path

import pytest

from tests.support.processes import python


@pytest.mark.slow
def test_the_check_runs_on_a_cpu_and_writes_its_results():
    python("-m", "benchmarks.gpu_check", "--device=cpu")
    results = json.loads(Path("gpu-check.json").read_text())
    for model in ("launch-bound", "compute-bound"):
        both = [results[f"{model}, {label}"] for label in ("fused", "not fused")]
        assert [each["waits_for_own_work_a_step"] for each in both] == [0, 1]
