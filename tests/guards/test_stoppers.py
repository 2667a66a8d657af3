import math
import re

import pytest

import stepwatch as sw
from tests.support import toy
from tests.support.hosts.job import Job

NAN = math.nan


class Scores(sw.Callback):
    """Gives the evaluation after step n the nth value, and then the last."""

    values: list[float]

    def on_stage_start(self, run):
        if run.stage == "validation":
            run.log({"eval/score": self.values[min(run.step, len(self.values)) - 1]})


def last_step(host, run_dir, *callbacks, steps=12):
    host.run(Job(steps=steps, evaluate_every=1), run_dir, callbacks=callbacks)
    return toy.manifest(run_dir)["starts"][-1]["end_step"]


@pytest.mark.parametrize(
    ("stopper", "values", "expected"),
    [
        (sw.EarlyStopper("eval/score", 2), [3, 2, 2, 1, 5, 1], 6),
        (sw.EarlyStopper("eval/score", 2), [NAN, 0.5, 0.4, -math.inf, NAN], 5),
        (sw.EarlyStopper("eval/score", 2), [NAN], 2),
        (sw.EarlyStopper("eval/score", 2, "max", 0.5), [1, 2, 2.3, 2.5, 9], 4),
        (sw.ThresholdStopper("eval/score", 1), [3, NAN, -math.inf, 1], 4),
        (sw.ThresholdStopper("eval/score", 0.9, "max"), [0.1, 0.95], 2),
    ],
)
def test_it_stops_at_the_evaluation_that_decides(host, run_dir, stopper, values, expected):
    assert last_step(host, run_dir, Scores(values), stopper) == expected
    assert toy.manifest(run_dir)["starts"][0]["status"] == "stopped"


def test_patience_survives_restarts_and_a_stopped_run_stays_stopped(host, run_dir):
    def start(steps, patience=3):
        stoppers = sw.EarlyStopper("eval/score", 9), sw.EarlyStopper("eval/score", patience)
        return last_step(host, run_dir, Scores([1]), *stoppers, sw.CheckpointSaver(), steps=steps)

    assert [start(2), start(3), start(12), start(12), start(12, patience=5)] == [2, 3, 4, 4, 6]


def test_a_training_metric_stops_the_run_a_few_steps_late(run_dir):
    toy.train(run_dir, 50, callbacks=[sw.ThresholdStopper("train/samples", 12, "max")])
    assert toy.manifest(run_dir)["starts"][0]["end_step"] == 6


def test_a_key_that_never_appears_is_an_incident_that_lists_the_others(host, run_dir, said):
    assert last_step(host, run_dir, sw.EarlyStopper("eval/los"), steps=2) == 2
    (incident,) = sw.read_incidents(run_dir)
    assert re.search(r"did you mean 'eval/loss'.*logged: .*train/loss", incident["message"])
    assert len(said("never appeared")) == 1
