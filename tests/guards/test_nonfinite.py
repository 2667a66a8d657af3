import math

import pytest
import torch
from torch import nn

import stepwatch as sw
from tests.support import toy
from tests.support.faults import BadGradient, BadLoss, States, incidents, outline
from tests.support.hosts.job import Job


@pytest.mark.parametrize("job", [Job(accumulate=2), Job(fused=True, precision="fp16", clip=None)])
def test_a_nan_loss_leaves_nothing_behind_and_is_logged_as_it_was(host, job, run_dir):
    states = States()
    host.run(job, run_dir, callbacks=[BadLoss([3]), states])

    assert states.unchanged == [3]
    assert toy.values(run_dir, "guard/skipped") == [0, 0, 1, 0, 0, 0]
    assert math.isnan(toy.series(run_dir, "train/loss")[3])
    assert math.isfinite(toy.series(run_dir, "train/loss")[6])
    assert outline(run_dir) == [(3, "nonfinite", "skip")]


def test_the_incident_names_only_the_parameter_hit_although_the_host_clips(host, run_dir):
    states = States()
    host.run(Job(), run_dir, callbacks=[BadGradient([2, 3]), states])

    (incident,) = incidents(run_dir)
    assert states.unchanged == incident["evidence"]["steps"] == [2, 3]
    assert incident["evidence"]["parameters"] == ["up.bias"]
    assert "Skipped steps 2 to 3" in incident["message"]
    assert "the loss was finite, and the gradients of up.bias" in incident["message"]


def test_an_infinite_loss_with_finite_gradients_is_skipped(run_dir):
    class Infinite(sw.Callback):
        def on_loss(self, run, loss):
            return loss + math.inf if run.step == 2 else None

    toy.train(run_dir, 3, callbacks=[Infinite()])
    assert toy.values(run_dir, "guard/skipped") == [0, 1, 0]


class Averages(nn.Module):
    """Assigns its buffers anew, and one of them grows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        self.seen.resize_(len(self.seen) + 1)[-1] = x.detach().max()
        return x


@pytest.mark.parametrize("uses_batches", [True, False])
@pytest.mark.parametrize("bad", [0, 2])
def test_the_run_equals_one_that_never_saw_the_bad_batch(run_dir, uses_batches, bad):
    def train(data):
        model = toy.Regressor()
        model.net.insert(1, nn.Sequential(nn.BatchNorm1d(8), Averages()))
        optimizer = torch.optim.AdamW(model.parameters())
        with toy.watch(run_dir, model, optimizer, accumulate=2)[1] as watch:
            for batch in watch.batches(data) if uses_batches else data:
                watch.backward(model(*batch))
                watch.step()
        return model

    data = toy.batches(8)
    data[2 * bad + 1][0][0, 0] = math.nan
    assert toy.same_weights(train(data), train(data[: 2 * bad] + data[2 * bad + 2 :]))


def test_running_statistics_are_put_back_in_every_host(host, run_dir):
    model, states = host.Model(), States()
    model.drop = nn.BatchNorm1d(6)
    host.run(Job(accumulate=2), run_dir, model=model, callbacks=[BadLoss([3]), states])
    assert states.unchanged == [3]
    assert model.drop.num_batches_tracked == 10


class Overflows(Job):
    def scaler(self):
        return torch.amp.GradScaler("cpu", init_scale=2.0**32)


def test_a_scalers_search_for_its_scale_is_counted_and_changes_nothing(host, run_dir, tmp_path):
    job = Overflows(steps=24, precision="fp16")
    guarded = host.run(job, run_dir).model
    plain = host.run(job, tmp_path / "plain", defaults=False).model

    overflows = sum(toy.values(run_dir, "grad/overflow"))
    assert 10 < overflows == toy.values(run_dir, "guard/overflows")[-1] < 24
    assert incidents(run_dir) == []
    assert toy.same_weights(guarded, plain)


@pytest.mark.parametrize("fused", [False, True])
def test_nan_losses_leave_the_scale_alone_and_advance_the_scheduler(host, fused, run_dir):
    class Scale(sw.Callback):
        def on_step_end(self, run):
            run.log({"scale": run.host.precision.loss_scale()})

    job = Job(precision="fp16", fused=fused, clip=None)
    host.run(job, run_dir, callbacks=[BadLoss([2, 4]), Scale()])
    assert toy.values(run_dir, "scale") == [1000] * 6
    assert toy.values(run_dir, "lr/group0") == pytest.approx([0.05 * 0.9**n for n in range(6)])


def test_gradients_that_no_scale_cures_are_a_fault(run_dir):
    model, scaler = toy.Regressor(), torch.amp.GradScaler("cpu", init_scale=8.0)
    model.net[0].bias.register_hook(lambda grad: grad * math.nan)
    with pytest.raises(sw.GuardError):
        toy.train(run_dir, 30, model=model, scaler=scaler)
    assert incidents(run_dir)[0]["evidence"]["steps"] == list(range(4, 14))


def test_a_gradient_that_goes_bad_after_the_scaler_has_looked_is_no_overflow(host, run_dir):
    states = States()
    host.run(Job(precision="fp16"), run_dir, callbacks=[BadGradient([3]), states])
    assert states.unchanged == [3]
    assert outline(run_dir) == [(3, "nonfinite", "skip")]


def test_clipping_cannot_spread_an_overflow_to_a_second_optimizer(run_dir):
    model = toy.Regressor()
    optimizers = [torch.optim.SGD(model.net[i].parameters(), lr=0.1) for i in (0, -1)]
    model.net[0].bias.register_hook(lambda grad: grad * math.nan)
    scaler = torch.amp.GradScaler("cpu")
    toy.train(run_dir, 2, model=model, optimizer=optimizers, scaler=scaler, clip_norm=1.0)
    assert toy.same_weights(model, toy.Regressor())


def test_ten_in_a_row_end_the_run_with_one_incident_and_a_good_checkpoint(host, run_dir):
    saver = sw.CheckpointSaver(save_interval=3, num_checkpoints_to_keep=1)
    with pytest.raises(sw.GuardError, match="10 steps in a row were not finite"):
        host.run(Job(steps=30), run_dir, callbacks=[BadLoss(list(range(5, 30))), saver])

    assert outline(run_dir) == [(5, "nonfinite", "stop")]
    assert toy.manifest(run_dir)["starts"][0]["status"] == "crashed"
    assert max(toy.series(run_dir, "train/loss")) == 14
    assert "ep0-ba3" in str(sw.latest_checkpoint(run_dir))
    host.run(Job(steps=8), run_dir, callbacks=[saver])
    assert toy.manifest(run_dir)["starts"][1]["step"] == 3


def test_a_good_step_ends_the_streak_and_a_resume_does_not(run_dir):
    def callbacks():
        return [sw.NonFiniteGuard(max_consecutive=3), BadLoss([1, 2, 4, 5, 6])]

    state = toy.train(run_dir, 5, callbacks=callbacks()).state_dict()
    with pytest.raises(sw.GuardError, match="Skipped step 6"):
        toy.train(run_dir, 9, callbacks=callbacks(), state=state)


def test_warn_lets_the_update_through_and_stop_ends_the_run_at_once(run_dir):
    model = toy.Regressor()
    toy.train(run_dir, 15, model=model, callbacks=[sw.NonFiniteGuard("warn"), BadLoss([2])])
    assert model.net[0].bias.isnan().all()
    assert outline(run_dir) == [(2, "nonfinite", "warn"), (3, "finding", "warn")]

    model = toy.Regressor()
    with pytest.raises(sw.GuardError):
        toy.train(run_dir, 5, model=model, callbacks=[sw.NonFiniteGuard("stop"), BadLoss([1])])
    assert toy.same_weights(model, toy.Regressor())


def test_repeats_are_folded_and_all_are_counted(run_dir):
    toy.train(run_dir, 400, callbacks=[BadLoss(list(range(2, 401, 2)))])

    found = incidents(run_dir)
    assert [each["step"] for each in found] == [2, 4, 6, 8, 10, 40, 160, 400]
    assert sum(1 + each["evidence"].get("repeats", 0) for each in found) == 200


def test_the_kept_batch_reproduces_the_fault(run_dir):
    data = toy.batches(6)
    data[3][1][2] = math.inf
    toy.train(run_dir, 3, data=data, accumulate=2, callbacks=[sw.NonFiniteGuard(keep_batch=True)])

    (path,) = incidents(run_dir)[0]["evidence"]["batches"]
    losses = [toy.Regressor()(*batch).item() for batch in torch.load(path, weights_only=True)]
    assert list(map(math.isfinite, losses)) == [True, False]


def test_a_batch_that_cannot_be_kept_does_not_end_the_run(run_dir, said):
    data = [[*batch, lambda: None] for batch in toy.batches(3)]
    callbacks = [sw.NonFiniteGuard(keep_batch=True), BadLoss([2])]
    model, watch = toy.watch(run_dir, callbacks=callbacks)
    with watch:
        for x, y, _ in watch.batches(data):
            watch.backward(model(x, y))
            watch.step()
    assert said("could not keep a batch")
    assert outline(run_dir) == [(2, "nonfinite", "skip")]
