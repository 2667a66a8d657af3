import copy
import json
import math
from pathlib import Path

import pytest
import torch

import stepwatch as sw
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.faults import BadLoss, BadWeights, States, SteadyJob, incidents, outline
from tests.support.hosts import loop
from tests.support.processes import python


def restored(run_dir):
    return [(e["step"], e["evidence"]["restored_step"]) for e in incidents(run_dir, "rollback")]


def test_it_restores_a_proven_snapshot_while_step_data_and_scheduler_go_on(host, run_dir, tmp_path):
    states = States()
    callbacks = [BadWeights([65]), sw.Rollback(every=20, lr_factor=0.5), states]
    host.run(SteadyJob(steps=90, accumulate=2), run_dir, callbacks=callbacks)

    # Step 60's snapshot is sound, but six steps had not proved that.
    assert restored(run_dir) == [(76, 40)]
    assert states.restored[76] == states.after[40]
    factors = [1] * 76 + [0.5 * climbed / 50 for climbed in range(1, 15)]
    rates = [1e-3 * 0.999**done * factor for done, factor in enumerate(factors)]
    assert toy.values(run_dir, "lr/group0") == pytest.approx(rates)
    assert toy.values(run_dir, "train/samples") == list(range(8, 721, 8))
    assert toy.values(run_dir, "guard/rollbacks") == [0] * 75 + [1] * 15
    losses = toy.series(run_dir, "train/loss")
    assert losses[77] == losses[41] > losses[89]  # The same batch comes every four steps.
    assert not (run_dir / "checkpoints").exists()


def test_a_slow_rise_is_undone_from_before_it_began(run_dir):
    class Creep(sw.Callback):
        @torch.no_grad()
        def on_after_update(self, run):
            if run.step > 90 and not restored(run.folder):
                run.model.down.bias += 0.01 * torch.arange(-4, 4)

    loop.run(SteadyJob(steps=200), run_dir, callbacks=[Creep(), sw.Rollback(every=50)])
    ((step, snapshot),) = restored(run_dir)
    assert snapshot == 50
    assert step > 100 + 20  # So the snapshot of step 100 had seemed proven.


def test_a_streak_of_nans_rolls_back_to_the_start_and_needs_no_defaults(host, run_dir):
    callbacks = [BadWeights([5], 1e30), sw.Rollback()]
    host.run(SteadyJob(steps=20), run_dir, callbacks=callbacks, defaults=False)

    assert outline(run_dir) == [(6, "nonfinite", "rollback"), (15, "rollback", "rollback")]
    assert toy.series(run_dir, "train/loss")[17] < toy.series(run_dir, "train/loss")[1] + 0.1


def test_suspect_checkpoints_are_passed_over_and_the_factor_survives_a_resume(host, run_dir):
    def callbacks():
        return [sw.Rollback(every=20, lr_factor=0.5), sw.CheckpointSaver(save_interval=35)]

    host.run(SteadyJob(steps=78), run_dir, callbacks=[BadWeights([65]), *callbacks()])
    marked = [path.parent.name for path in run_dir.glob("checkpoints/*/suspect.txt")]
    assert marked == ["ep17-ba70"]
    assert toy.checkpoints(run_dir) == ["ep17-ba70", "ep19-ba76", "ep19-ba78", "ep8-ba35"]

    host.run(SteadyJob(steps=80), run_dir, callbacks=callbacks())
    assert toy.series(run_dir, "lr/group0")[80] == pytest.approx(0.5e-3 * 0.999**79 * 4 / 50)
    assert toy.series(run_dir, "guard/rollbacks")[80] == 1

    for name in ("ep19-ba76", "ep19-ba78", "ep20-ba80"):  # As if killed before these were saved.
        (run_dir / "checkpoints" / name).rename(name)
    assert "ep8-ba35" in str(sw.latest_checkpoint(run_dir))
    host.run(SteadyJob(steps=36), run_dir, callbacks=callbacks())
    assert toy.manifest(run_dir)["starts"][-1]["step"] == 35
    assert "is suspect" in incidents(run_dir, "checkpoint")[0]["message"]


def test_verify_says_which_checkpoints_are_suspect(run_dir):
    callbacks = [BadWeights([65]), sw.Rollback(), sw.CheckpointSaver(save_interval=35)]
    loop.run(SteadyJob(steps=78), run_dir, callbacks=callbacks)
    lines = python("-m", "stepwatch", "verify", run_dir).stdout.splitlines()
    assert [line.split(":")[0] for line in lines if "suspect" in line] == ["ep17-ba70"]


@pytest.mark.slow
def test_out_of_attempts_it_stops_with_the_good_state_saved(host, run_dir):
    states = States()
    saver = sw.CheckpointSaver(save_interval=5, num_checkpoints_to_keep=1)
    callbacks = [BadWeights([65, 85, 105]), sw.Rollback(20, max_rollbacks=2), saver, states]
    host.run(SteadyJob(steps=200), run_dir, callbacks=callbacks)

    assert restored(run_dir) == [(76, 40), (94, 40), (116, 40)]
    assert [e["action"] for e in incidents(run_dir, "rollback")] == ["rollback"] * 2 + ["stop"]
    assert toy.manifest(run_dir)["starts"][0]["status"] == "stopped"
    assert toy.checkpoints(run_dir) == ["ep29-ba116"]
    resumed = host.run(SteadyJob(steps=116), run_dir, callbacks=[saver]).model
    weights = [each.flatten().tolist() for each in resumed.parameters()]
    assert weights == states.after[40][: len(weights)]


def test_the_last_good_state_is_saved_without_a_saver_too(host, run_dir):
    host.run(SteadyJob(steps=99), run_dir, callbacks=[BadWeights([55]), sw.Rollback(20, 0)])
    saved = [*Path().glob("run*/checkpoint*-66"), *Path().glob("run*/checkpoints/*66*")]
    assert len(saved) == 1


def test_a_run_that_resumes_into_trouble_goes_back_a_checkpoint(host, run_dir):
    states = States()

    def run(steps, *faults):
        saver = sw.CheckpointSaver(save_interval=10)
        host.run(SteadyJob(steps=steps), run_dir, callbacks=[*faults, sw.Rollback(), saver, states])

    run(70, BadWeights([65]))
    run(80)
    assert restored(run_dir) == [(76, 40)]
    assert states.restored[76] == states.after[40]
    assert toy.values(run_dir, "train/loss")[-1] < toy.series(run_dir, "train/loss")[40]


def test_with_nothing_from_before_the_trouble_it_stops_and_says_so(run_dir):
    def run(steps, *faults):
        saver = sw.CheckpointSaver(save_interval=1000)
        loop.run(SteadyJob(steps=steps), run_dir, callbacks=[*faults, sw.Rollback(), saver])

    run(70, BadWeights([65]))
    with pytest.raises(sw.GuardError, match="neither a snapshot nor a checkpoint"):
        run(99)


@pytest.mark.slow
def test_harder_data_costs_one_rollback_and_not_the_run(run_dir):
    harder = BadLoss(list(range(90, 400)), 3.0)
    callbacks = [harder, sw.SpikeGuard(), sw.Rollback(20, lr_factor=0.5)]
    loop.run(SteadyJob(steps=300), run_dir, callbacks=callbacks)

    assert len(restored(run_dir)) == 1
    assert "rebase" in [each["action"] for each in incidents(run_dir)]
    assert toy.values(run_dir, "guard/rollbacks")[-1] == 0
    assert toy.values(run_dir, "lr/group0")[-1] == pytest.approx(1e-3 * 0.999**299)
    assert sum(toy.values(run_dir, "guard/skipped")) <= 16
    assert toy.manifest(run_dir)["starts"][0]["status"] == "finished"


@pytest.mark.slow
def test_data_that_keeps_getting_harder_does_not_use_the_attempts_up(run_dir):
    class Curriculum(sw.Callback):
        def on_loss(self, run, loss):
            return loss * (1 + max(0, run.step - 80) / 40)

    job = SteadyJob(steps=600)
    job.optimizer = lambda model: (torch.optim.SGD(model.parameters(), lr=1e-4), None)
    loop.run(job, run_dir, callbacks=[Curriculum(), sw.Rollback(max_rollbacks=1)])
    assert len(restored(run_dir)) > 1
    assert toy.manifest(run_dir)["starts"][0]["status"] == "finished"


@pytest.mark.parametrize(("harder_from", "factor"), [(90, 3.0), (20, 30.0)], ids=["late", "early"])
def test_a_needless_rollback_is_undone_with_its_marks(host, run_dir, harder_from, factor):
    states, harder = States(), BadLoss(list(range(harder_from, 200)), factor)
    rollback, saver = sw.Rollback(20, lr_factor=0.5), sw.CheckpointSaver(save_interval=18)
    host.run(
        SteadyJob(steps=harder_from + 24), run_dir, callbacks=[harder, rollback, saver, states]
    )

    ((step, _),) = restored(run_dir)
    (undone,) = (each for each in incidents(run_dir) if each["action"] == "rebase")
    assert (undone["step"], undone["evidence"]["returned_to_step"]) == (step + 8, step)
    steps_taken = [each[0] for each in states.after[step + 9] if len(each) == 1][-1]
    assert steps_taken == step + 1  # Adam's own count: only the trial's eight steps are lost.
    assert toy.series(run_dir, "lr/group0")[step + 9] == pytest.approx(1e-3 * 0.999 ** (step + 8))
    assert incidents(run_dir, "rollback")[0]["evidence"]["suspect_checkpoints"] or harder_from < 40
    assert not list(run_dir.glob("checkpoints/*/suspect.txt"))


def test_a_trial_is_decided_before_the_run_ends(run_dir):
    def run(folder, steps, *callbacks):
        harder = BadLoss(list(range(90, 200)), 3.0)
        return loop.run(SteadyJob(steps=steps), folder, callbacks=[harder, *callbacks]).model

    model = run(run_dir, 103, sw.Rollback(20))
    ((step, _),) = restored(run_dir)
    assert 103 - 8 < step < 103
    assert toy.same_weights(model, run("unguarded", step))


def test_a_streak_of_bad_batches_costs_no_earlier_step(run_dir):
    def run(folder, steps, *callbacks):
        return loop.run(SteadyJob(steps=steps), folder, callbacks=callbacks).model

    model = run(run_dir, 52, BadLoss(list(range(41, 53))), sw.Rollback())
    assert restored(run_dir) == [(50, 0)]
    assert toy.same_weights(model, run("clean", 40))


def test_a_restart_during_a_trial_says_what_it_lost(run_dir):
    for steps in (103, 120):
        callbacks = [BadLoss(list(range(90, 200)), 3.0), sw.Rollback(20), sw.CheckpointSaver()]
        loop.run(SteadyJob(steps=120), run_dir, callbacks=[*callbacks, Ask("stop", steps)])
    (incident,) = incidents(run_dir, "resume")
    assert incident["evidence"]["exact"] is False
    assert toy.values(run_dir, "guard/rollbacks")[-1] == 0


@pytest.mark.parametrize("warmup_steps", [0, 4])
def test_each_further_rollback_climbs_twice_as_long(run_dir, warmup_steps):
    asks = [Ask("rollback", 2), Ask("rollback", 8)]
    toy.train(run_dir, 18, callbacks=[sw.Rollback(warmup_steps=warmup_steps), *asks])
    shares = [1, 1, 1 / 4, 2 / 4, 3 / 4, 1, 1, 1, *(n / 8 for n in range(1, 9)), 1, 1]
    expected = [0.01 * (share if warmup_steps else 1) for share in shares]
    assert toy.values(run_dir, "lr/group0") == pytest.approx(expected)


def test_state_objects_and_weights_outside_the_optimizer_go_back_too(run_dir):
    model = toy.Regressor()
    model.teacher = copy.deepcopy(model.net).requires_grad_(False)
    average = torch.optim.swa_utils.AveragedModel(model.net)
    optimizer = torch.optim.AdamW(model.net.parameters(), lr=0.01)
    callbacks = [sw.Rollback(every=20), Ask("rollback", 55), Ask("rollback", 58)]
    _, watch = toy.watch(run_dir, model, optimizer, state={"ema": average}, callbacks=callbacks)
    seen = {}
    with watch:
        for batch in watch.batches(toy.batches(12), steps=58):
            watch.backward(model(*batch))
            average.update_parameters(model.net)
            model.teacher[0].bias.data.lerp_(model.net[0].bias.data, 0.1)
            watch.step()
            seen[watch.clock.step] = copy.deepcopy([model.state_dict(), average.state_dict()])

    assert restored(run_dir) == [(55, 20), (58, 20)]
    torch.testing.assert_close([seen[55], seen[58]], [seen[20]] * 2, rtol=0, atol=0)


def test_lightnings_weight_average_goes_back_too(run_dir):
    import lightning.pytorch as pl

    from tests.support.hosts import lightning

    job, average = SteadyJob(steps=80), pl.callbacks.WeightAveraging()
    model, trainer = (
        lightning.model_for(job),
        lightning.trainer_for(job, "root", callbacks=[average]),
    )
    sw.attach(trainer, run_dir=run_dir, callbacks=[BadWeights([65]), sw.Rollback(20)], sinks=[])
    trainer.fit(model)

    assert restored(run_dir) == [(76, 40)]
    assert model.gain.item() == pytest.approx(1, abs=0.05)  # It was -6 for eleven steps.


def test_estimates_in_an_optimizers_groups_go_back_and_its_rate_does_not(run_dir):
    class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["k"] = self.param_groups[0].get("k", 0) + 1
            self.param_groups[0]["lr"] /= 2

    model = toy.Regressor()
    optimizer = Counting(model.parameters(), lr=1.0)
    callbacks = [sw.Rollback(20), Ask("rollback", 45)]
    toy.train(run_dir, 45, model=model, optimizer=optimizer, callbacks=callbacks)
    assert (optimizer.param_groups[0]["k"], optimizer.param_groups[0]["lr"]) == (20, 0.5**45)


def test_a_blow_up_in_the_first_steps_goes_back_to_the_start(run_dir):
    loop.run(SteadyJob(steps=60), run_dir, callbacks=[BadWeights([12]), sw.Rollback()])
    assert restored(run_dir) == [(15, 0)]


def test_it_says_how_much_memory_it_takes(run_dir, said):
    model = toy.Regressor()
    model.trained = torch.nn.Parameter(torch.zeros(250_000))
    model.frozen = torch.nn.Parameter(torch.zeros(1_000_000), requires_grad=False)
    model.register_forward_hook(lambda _, __, loss: loss + model.trained.sum())
    optimizer = torch.optim.AdamW(model.parameters())
    toy.train(run_dir, 1, model=model, optimizer=optimizer, callbacks=[sw.Rollback()])
    assert said(f"take {2 * 3 * 1 + 4}.0 MB")  # Twice weights and moments, and once the frozen.


def test_a_lazy_model_gets_its_first_snapshot_once_it_has_weights(run_dir):
    model = toy.Regressor()
    model.net[0] = torch.nn.LazyLinear(8)
    toy.train(run_dir, 5, model=model, callbacks=[sw.Rollback(), Ask("rollback", 4)])
    assert restored(run_dir) == [(4, 1)]


def test_its_evidence_is_strict_json(run_dir):
    toy.train(run_dir, 14, callbacks=[BadLoss(list(range(2, 12)), math.inf), sw.Rollback()])
    lines = (run_dir / "incidents.jsonl").read_text().splitlines()
    kinds = [json.loads(line, parse_constant=pytest.fail)["kind"] for line in lines]
    assert kinds == ["nonfinite", "rollback"]
