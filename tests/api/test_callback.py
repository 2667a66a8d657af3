import math
from collections.abc import Mapping

import pytest

import stepwatch as sw
from tests.support import toy


class LossFloor(sw.Callback):
    """Stop the run once the loss is low enough."""

    floor: float = 0.1

    def on_metrics(self, run: sw.Run, step: int, metrics: Mapping[str, float]) -> None:
        if metrics.get("train/loss", math.inf) < self.floor:
            run.request_stop(f"loss fell below {self.floor} at step {step}")


def test_a_users_callback_stops_the_run(run_dir):
    watch = toy.train(run_dir, 1000, data=toy.batches(1), callbacks=[LossFloor(5)])
    first = next(step for step, loss in toy.series(run_dir, "train/loss").items() if loss < 5)
    assert first < watch.clock.step <= first + 5
    assert toy.manifest(run_dir)["starts"][0]["reason"] == f"loss fell below 5.0 at step {first}"


def test_fields_are_checked_and_callbacks_are_distinct():
    assert len({LossFloor(), LossFloor()}) == 2
    with pytest.raises(sw.ConfigError, match=r"LossFloor: flor: .*did you mean 'floor'"):
        LossFloor(flor=1)
    with pytest.raises(sw.ConfigError, match="floor: should be a valid number"):
        LossFloor("low")


def test_a_callback_may_have_its_own_init_and_private_state(run_dir):
    class Noting(sw.Callback):
        def __init__(self, steps):
            self.steps = steps

        def on_step_end(self, run):
            self.steps.append(run.step)

    class Inherits(Noting):
        pass

    class Counting(sw.Callback):
        _count: int = 0

        def on_step_end(self, run):
            self._count += 1

    steps, counting = [], Counting()
    toy.train(run_dir, 2, callbacks=[Inherits(steps), counting])
    assert (steps, counting._count) == ([1, 2], 2)
    with pytest.raises(sw.ConfigError, match="unknown argument"):
        Counting(_count=1)


def test_a_misspelt_hook_is_pointed_out(run_dir, said):
    class Typo(sw.Callback):
        def on_step_ends(self, run):
            pass

    toy.train(run_dir, 1, callbacks=[Typo()])
    assert len(said("did you mean 'on_step_end'")) == 1


def test_a_statistic_is_refused_where_it_could_be_wrong(run_dir):
    class Late(sw.Callback):
        critical = True

        def on_step_end(self, run):
            run.statistic("grad_norm")

    with pytest.raises(sw.StepwatchError, match="on_before_update"):
        toy.train(run_dir, callbacks=[Late()])


def test_reported_incidents_keep_their_evidence(run_dir):
    class Reporter(sw.Callback):
        def on_before_update(self, run):
            evidence = {"norm": run.statistic("grad_norm").total, "loss": math.nan, "names": {"a"}}
            run.report("spike", "verdict", action="skip", evidence=evidence)

    toy.train(run_dir, 1, callbacks=[Reporter()])
    (incident,) = sw.read_incidents(run_dir)
    assert (incident["step"], incident["kind"], incident["action"]) == (1, "spike", "skip")
    assert math.isnan(incident["evidence"].pop("loss"))
    assert incident["evidence"] == {"norm": toy.values(run_dir, "grad/norm")[0], "names": ["a"]}
