import copy
import io

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import stepwatch as sw
from tests.support import toy
from tests.support.callbacks import Ask, Due, Trace


def test_hooks_come_in_the_order_of_a_step(run_dir):
    trace = Trace()
    toy.train(run_dir, data=toy.batches(2), epochs=1, accumulate=2, callbacks=[trace])
    batch = ["batch_start", "loss", "batch_end"]
    update = ["gradients", "before_update", "after_update", "step_end"]
    assert trace.names() == [
        *["start", "stage_start", "epoch_start", "step_start"],
        *batch * 2,
        *update,
        *["epoch_end", "stage_end", "close"],
    ]


@pytest.mark.parametrize("sized", [True, False])
def test_an_epochs_remainder_is_an_update_with_the_mean_loss(run_dir, sized):
    data, model = toy.batches(5), toy.Regressor()
    losses = [model(*batch).item() for batch in data]
    frozen = torch.optim.SGD(model.parameters(), lr=0.0)
    loader = data if sized else iter(data)
    watch = toy.train(run_dir, data=loader, epochs=1, model=model, optimizer=frozen, accumulate=3)

    expected = [sum(losses[:3]) / 3, sum(losses[3:]) / 2]
    assert toy.values(run_dir, "train/loss") == pytest.approx(expected)
    assert (watch.clock.step, watch.clock.epoch, watch.clock.samples) == (2, 1, 20)


def test_accumulating_gives_the_numbers_of_the_whole_batch(tmp_path):
    whole = toy.batches(3, size=8)
    halves = [(x[part], y[part]) for x, y in whole for part in (slice(4), slice(4, 8))]
    toy.train(tmp_path / "whole", data=whole, epochs=1)
    toy.train(tmp_path / "halves", data=halves, epochs=1, accumulate=2)
    for key in ("train/loss", "grad/norm", "train/samples"):
        expected = toy.series(tmp_path / "whole", key)
        assert toy.series(tmp_path / "halves", key) == pytest.approx(expected, rel=1e-5)


def test_a_loop_without_batches_sums_its_losses_and_reads_should_stop(run_dir, said):
    model, watch = toy.watch(run_dir, callbacks=[Ask("stop", 3)], total_steps=10)
    sums = []
    with watch:
        while not watch.should_stop:
            losses = [model(*batch) / 2 for batch in toy.batches(2)]
            for loss, batch in zip(losses, toy.batches(2), strict=True):
                watch.backward(loss, batch=batch)
            watch.step()
            sums.append(sum(losses).item())
    assert toy.values(run_dir, "train/loss") == pytest.approx(sums)
    assert toy.series(run_dir, "train/samples") == {1: 8, 2: 16, 3: 24}
    assert toy.manifest(run_dir)["starts"][0]["status"] == "stopped"
    assert len(said("stopping the run: a test asked")) == 1


def test_a_stop_waits_for_the_update_boundary(run_dir):
    watch = toy.train(run_dir, 10, accumulate=3, callbacks=[Ask("stop", 2, "on_batch_start")])
    assert (watch.clock.step, watch.clock.samples) == (2, 24)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_skipped_step_counts_and_advances_the_scheduler_but_changes_nothing(run_dir, scaled):
    model, trace = toy.Regressor(), Trace()
    before = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, fused=True)
    toy.train(
        run_dir,
        1,
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        scaler=torch.amp.GradScaler("cpu", enabled=scaled),
        clip_norm=0.1,
        callbacks=[Ask("skip", 1), trace],
    )
    assert toy.same_weights(model, before)
    assert not optimizer.state
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert all(parameter.grad is None for parameter in model.parameters())
    assert "after_update" not in trace.names()
    assert toy.series(run_dir, "guard/skipped") == {1: 1}
    assert toy.series(run_dir, "grad/clipped") == {1: 0}


def test_a_skip_requested_after_the_update_holds_for_the_next(run_dir):
    toy.train(run_dir, 4, callbacks=[Ask("skip", 2, "on_step_end")])
    assert toy.values(run_dir, "guard/skipped") == [0, 0, 1, 0]


@pytest.mark.parametrize("request_", ["save", "rollback"])
def test_saves_and_rollbacks_come_after_the_step(run_dir, request_):
    trace = Trace()
    toy.train(run_dir, 3, accumulate=2, callbacks=[Ask(request_, 2, "on_batch_start"), trace])
    names = trace.names()
    assert trace.steps(request_) == [2]
    assert names[names.index(request_) - 1] == "step_end"


def test_a_rollback_that_nothing_can_carry_out_is_not_silent(run_dir, said):
    toy.train(run_dir, 3, callbacks=[Ask("rollback", 2)])
    assert len(said("a rollback was requested, but no callback")) == 1


def test_a_callback_can_replace_the_loss(tmp_path):
    class Doubled(sw.Callback):
        def on_loss(self, run, loss):
            return 2 * loss

    toy.train(tmp_path / "plain", 1)
    toy.train(tmp_path / "doubled", 1, callbacks=[Doubled()])
    for key in ("train/loss", "grad/norm"):
        (plain,) = toy.values(tmp_path / "plain", key)
        assert toy.values(tmp_path / "doubled", key) == pytest.approx([2 * plain])


def test_evaluation_metrics_join_the_row_of_the_last_completed_step(run_dir):
    trace = Trace()
    model, watch = toy.watch(run_dir, callbacks=[trace])
    with watch:
        for batch in watch.batches(toy.batches(3)):
            if watch.clock.step == 2:
                with watch.evaluating():
                    assert len(list(watch.batches(toy.batches(2)))) == 2
                    watch.log({"loss": 0.5, "eval/accuracy": torch.tensor(0.25), "other/x": 1})
                with watch.evaluating("test"):
                    watch.log({"loss": 0.75})
            watch.log({"before": watch.clock.step})
            watch.backward(model(*batch))
            watch.step()
            watch.log({"after": watch.clock.step})

    row = sw.read_metrics(run_dir)[1]
    expected = {"eval/loss": 0.5, "eval/accuracy": 0.25, "other/x": 1, "eval/test_loss": 0.75}
    assert row.items() >= {"step": 2, "train/samples": 8, **expected}.items()
    assert toy.series(run_dir, "before") == {1: 0, 2: 1, 3: 2}
    assert toy.series(run_dir, "after") == {1: 1, 2: 2, 3: 3}
    assert trace.events.count(("batch_start", "validation", 2)) == 2
    assert watch.clock.samples == 12


def test_training_continues_after_an_evaluation_that_raised(run_dir):
    model, watch = toy.watch(run_dir)
    with watch:
        for batch in watch.batches(toy.batches(2)):
            watch.backward(model(*batch))
            watch.step()
            with pytest.raises(KeyError), watch.evaluating():
                raise KeyError
    assert list(toy.series(run_dir, "train/loss")) == [1, 2]


def test_totals_are_the_runs_and_a_bare_call_is_one_pass(run_dir, said):
    model, watch = toy.watch(run_dir)

    def updates(**totals):
        before = watch.clock.step
        for batch in watch.batches(toy.batches(3), **totals):
            watch.backward(model(*batch))
            watch.step()
        return watch.clock.step - before

    with watch:
        assert [updates(), updates(), updates(epochs=3), updates(epochs=3)] == [3, 3, 3, 0]
        assert [updates(steps=16), updates(epochs=50, steps=17)] == [7, 1]
    assert len(said("batches() yields nothing")) == 1


@pytest.mark.parametrize("leave", ["break", "continue"])
def test_a_batch_that_is_not_trained_on_leaves_no_step_and_no_count(run_dir, leave):
    model, watch = toy.watch(run_dir)
    with watch:
        for epoch in range(2):
            for index, batch in enumerate(watch.batches(toy.batches(3))):
                if index == 2 and leave == "break":
                    break
                if index < 2:
                    watch.backward(model(*batch))
                    watch.step()
            watch.log({"epoch": epoch})
    assert toy.series(run_dir, "epoch") == {2: 0, 4: 1}
    assert [row["train/samples"] for row in sw.read_metrics(run_dir)] == [4, 8, 12, 16]


def test_totals_hold_in_a_single_pass_and_in_an_evaluation(run_dir):
    model, watch = toy.watch(run_dir, total_steps=4)
    with watch:
        for batch in watch.batches(toy.batches(6)):
            watch.backward(model(*batch))
            watch.step()
        with watch.evaluating():
            assert len(list(watch.batches(toy.batches(6), steps=2))) == 2
    assert watch.clock.step == 4


def test_a_loop_that_never_steps_does_not_run_for_ever(run_dir):
    _, watch = toy.watch(run_dir)
    with pytest.raises(sw.StepwatchError, match=r"without watch\.step"), watch:
        list(watch.batches(toy.batches(2), steps=3))


def test_a_used_up_generator_ends_the_run_with_a_warning(run_dir, said):
    watch = toy.train(run_dir, 10, data=iter(toy.batches(3)))
    assert watch.clock.step == 3
    assert len(said("the loader gave no batch in epoch 2")) == 1


def test_each_epoch_reshuffles_a_distributed_sampler(run_dir):
    sampler = DistributedSampler(range(8), num_replicas=1, rank=0)
    _, watch = toy.watch(run_dir)
    with watch:
        first, second = watch.batches(DataLoader(range(8), 8, sampler=sampler), epochs=2)
    sampler.set_epoch(1)
    assert second.tolist() == list(sampler) != first.tolist()


def test_state_resumes_the_clock_the_data_and_the_records(run_dir, tmp_path):
    data = toy.batches(4)
    unbroken = toy.Regressor()
    toy.train(tmp_path / "unbroken", 10, data=data, model=unbroken)

    model, ema = toy.Regressor(), toy.Regressor(seed=5)
    _, watch = toy.watch(run_dir, model, callbacks=[Due("1ep")], state={"ema": ema})
    file = io.BytesIO()
    with watch:
        for batch in watch.batches(data, steps=8):
            watch.backward(model(*batch))
            watch.step()
            watch.log({"first_start": 1})
            if watch.clock.step == 6:
                with watch.saving():
                    assert len(sw.read_metrics(run_dir)) == 6
                    torch.save({"model": model.state_dict(), "watch": watch.state_dict()}, file)

    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model.load_state_dict(saved["model"])
    due, new_ema = Due("1ep"), toy.Regressor(seed=6)
    _, watch = toy.watch(run_dir, model, callbacks=[due], state={"ema": new_ema})
    watch.load_state_dict(saved["watch"])
    with watch:
        watch.log({"resumed": 1})
        for batch in watch.batches(data, steps=10):
            watch.backward(model(*batch))
            watch.step()

    assert toy.same_weights(model, unbroken)
    assert toy.same_weights(ema, new_ema)
    assert due.steps == [4, 8]
    for key in ("train/loss", "train/samples"):
        assert toy.series(run_dir, key) == toy.series(tmp_path / "unbroken", key)
    assert list(toy.series(run_dir, "first_start")) == [1, 2, 3, 4, 5, 6]
    assert toy.series(run_dir, "resumed") == {6: 1}
    assert [start["step"] for start in toy.manifest(run_dir)["starts"]] == [0, 6]


def test_a_newer_state_is_refused(run_dir):
    state = {**toy.train(run_dir, 1).state_dict(), "format_version": 2}
    with pytest.raises(sw.StepwatchError, match=r"format version 2.*Upgrade"):
        toy.train(run_dir, state=state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 0}, "accumulate must be a whole number"),
        ({"accumulate": 1.5}, "accumulate must be a whole number"),
        ({"clip_norm": 0}, "clip_norm must be above 0"),
        ({"clip_norm": "1"}, "clip_norm must be above 0"),
        ({"scaler": True}, "scaler must be a torch.amp.GradScaler"),
        ({"optimizer": "adam"}, "optimizer must be a torch.optim.Optimizer"),
        ({"state": {"ema": 3}}, r"state\['ema'\] needs state_dict"),
        ({"callbacks": [sw.GradMonitor]}, r"write GradMonitor\(\)"),
        ({"sinks": [sw.GradMonitor()]}, "sinks takes stepwatch.Sink objects"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(run_dir, options, message):
    with pytest.raises(sw.ConfigError, match=message):
        toy.watch(run_dir, **options)
    assert not run_dir.exists()


def test_an_object_whose_step_needs_an_argument_is_refused(run_dir):
    model = toy.Regressor()
    with pytest.raises(sw.ConfigError, match=r"LBFGS.* call watch.step\(closure\)"):
        toy.train(run_dir, model=model, optimizer=torch.optim.LBFGS(model.parameters()))
    optimizer = torch.optim.SGD(model.parameters())
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    with pytest.raises(sw.ConfigError, match=r"ReduceLROnPlateau.*step it yourself"):
        toy.watch(run_dir, model, optimizer, scheduler=plateau)


def test_misuse_gets_a_clear_error(run_dir):
    _, watch = toy.watch(run_dir)
    with watch:
        with pytest.raises(sw.ConfigError, match=r"one element, got shape \(3,\)"):
            watch.backward(torch.ones(3))
        with pytest.raises(sw.StepwatchError, match="inside"), watch.evaluating():
            watch.step()
        with pytest.raises(sw.StepwatchError, match="before entering"):
            watch.load_state_dict(watch.state_dict())
    with pytest.raises(sw.StepwatchError, match="closed"):
        watch.step()
