"""The monitors' scenarios on two ranks. They run in the launch that every host has anyway."""

from functools import partial

import pytest

import stepwatch as sw
from tests.monitors.truth import Truth, everything, ours
from tests.support.callbacks import Heard
from tests.support.hosts.job import Job
from tests.support.toy import digest


def state(host, parallel, accumulate, run_dir):
    job, truth, heard = Job(steps=4, accumulate=accumulate, parallel=parallel), Truth(), Heard()
    monitors = [sw.TrainingStateMonitor(everything(), 2), sw.ActivationMonitor(2)]
    model = host.run(job, run_dir, callbacks=[*monitors, truth, heard]).model
    plain = host.run(job, f"{run_dir}-plain").model
    return {
        "local": truth.local,
        "shared": truth.shared,
        "heard": heard.rows,
        "is_same": digest(model) == digest(plain),
    }


def check(run_dir, results):
    first, second = results
    assert first["is_same"] and second["is_same"]
    assert first["heard"] == second["heard"]
    assert first["local"]["2"]["local_loss"] != pytest.approx(second["local"]["2"]["local_loss"])
    rows = [{row["step"]: row for row in sw.read_metrics(run_dir, rank=rank)} for rank in (0, 1)]
    assert list(rows[1]) == [2, 4]
    for step in (2, 4):
        expected = first["local"][str(step)] | first["shared"][str(step)]
        assert ours(rows[0][step]) == pytest.approx(expected, rel=1e-4)
        assert ours(rows[1][step]) == pytest.approx(second["local"][str(step)], rel=1e-4)
        assert 0 < rows[0][step]["activation_rms/up"] < rows[0][step]["activation_max/up"]


def scenarios(host):
    return {
        f"state-{parallel}-{accumulate}": partial(state, host, parallel, accumulate)
        for parallel in ("ddp", "fsdp2")
        for accumulate in (1, 2)
    }
