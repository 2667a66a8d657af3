import pytest
import torch

import stepwatch as sw
from stepwatch.replay.alarms import find_alarms
from stepwatch.replay.curves import read_curve
from stepwatch.replay.table import Columns
from tests.support import toy, waits
from tests.support.faults import BadLoss, BadWeights, States, SteadyJob, incidents, outline
from tests.support.hosts import HOSTS
from tests.support.hosts.job import Job
from tests.support.reads import HostReads


def all_guards():
    return [
        sw.NonFiniteGuard(keep_batch=True),
        sw.SpikeGuard(),
        sw.Rollback(every=20, lr_factor=0.5),
        sw.HangWatchdog(),
        sw.StragglerDetector(),
        sw.EarlyStopper("train/loss", patience=1000),
        sw.ThresholdStopper("train/loss", -1),
    ]


def test_a_spike_is_skipped_and_replay_finds_the_same(host, run_dir):

    states = States()
    host.run(SteadyJob(steps=50), run_dir, callbacks=[sw.SpikeGuard(), BadLoss([45], 50), states])

    assert states.unchanged == [45]
    (incident,) = incidents(run_dir)
    assert (incident["step"], incident["kind"], incident["action"]) == (45, "spike", "skip")
    assert incident["evidence"]["value"] == toy.series(run_dir, "grad/norm")[45]
    assert [alarm[:2] for alarm in find_alarms(read_curve(run_dir, Columns()).points)] == [
        (45, "spike")
    ]


def test_the_default_reports_a_spike_and_a_divergence_and_changes_nothing(host, run_dir, tmp_path):
    def run(folder, **options):
        faults = [BadLoss([45], 50), BadWeights([50])]
        return host.run(SteadyJob(steps=70), folder, callbacks=faults, **options).model

    assert toy.same_weights(run(run_dir), run(tmp_path / "plain", defaults=False))
    spikes = incidents(run_dir, "spike")
    assert [(e["step"], e["action"]) for e in spikes] == [(45, "warn"), (51, "warn"), (60, "warn")]
    assert spikes[-1]["evidence"]["since"] == 51


def test_what_is_normal_is_remembered_across_a_resume(run_dir):
    state = toy.train(run_dir, 60).state_dict()
    toy.train(run_dir, 62, state=state, callbacks=[sw.SpikeGuard(), BadLoss([61], 1e4)])
    assert outline(run_dir) == [(61, "spike", "skip")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        Job(steps=70, accumulate=2, dropout=0.1, evaluate_every=30),
        SteadyJob(steps=70, precision="fp16", fused=True, clip=None, dropout=0.1),
    ],
)
def test_without_a_fault_all_guards_leave_the_weights_bit_identical(host, job, run_dir, tmp_path):
    guarded = host.run(job, run_dir, callbacks=all_guards()).model
    assert toy.same_weights(guarded, host.run(job, tmp_path / "plain", defaults=False).model)
    assert incidents(run_dir) == []


@pytest.mark.slow
def test_all_guards_together_add_one_host_read_a_step_for_500_parameters(run_dir):
    class Counts(sw.Callback):
        def on_step_end(self, run):
            counts.append(reads.count)

    def per_step(callbacks):
        counts.clear()
        model = toy.Regressor(depth=249)
        assert len(list(model.parameters())) == 500
        toy.train(run_dir, 16, model=model, callbacks=[*callbacks, Counts()], defaults=False)
        return torch.tensor(counts).diff()

    counts = []
    with waits.running_ahead(False), HostReads() as reads:
        bare = per_step([sw.GradMonitor()])
        guarded = per_step([sw.GradMonitor(), *all_guards()])
    assert guarded.tolist() == [1] * 15
    assert bare.sum() < 4  # Only at a flush.


@pytest.mark.parametrize(
    ("skipped", "outcome"),
    [([45, 46], "Skipped steps"), ([46], "Skipped only 1 of steps"), ([], "Did not skip steps")],
)
def test_a_guard_that_only_warns_tells_what_others_have_skipped(run_dir, skipped, outcome):
    class Skips(sw.Callback):
        def on_before_update(self, run):
            if run.step in skipped:
                run.request_skip("it looks odd", unanimous=True)

    callbacks = [BadLoss([45, 46], 50), Skips()]
    HOSTS["loop"].run(SteadyJob(steps=50), run_dir, callbacks=callbacks)
    (incident,) = incidents(run_dir)
    assert incident["message"].startswith(f"{outcome} 45 to 46: ")
