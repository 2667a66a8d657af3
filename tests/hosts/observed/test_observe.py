"""Loops as people write them."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import stepwatch as sw
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.faults import outline
from tests.support.processes import python


def start(run_dir, **options):
    model = toy.Regressor()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    observer = run_dir and sw.observe(model, optimizer, run_dir=run_dir, sinks=[], **options)
    return model, optimizer, observer


def by_value(parameters):
    nn.utils.clip_grad_value_(parameters, 0.1)


def by_hand(parameters):
    for each in parameters:
        each.grad.data.mul_(0.1)


@pytest.mark.parametrize("clip", [lambda each: clip_grad_norm_(each, 0.1), by_value, by_hand])
@pytest.mark.parametrize("clears_first", [False, True])
def test_the_norm_is_from_before_any_kind_of_clipping(clip, clears_first, run_dir):
    def train(run_dir):
        (model, optimizer, observer), norms = start(run_dir), []
        for batch in toy.batches(6):
            loss = model(*batch)
            if clears_first:
                optimizer.zero_grad(set_to_none=False)
            loss.backward()
            norms.append(toy.norm64(each.grad for each in model.parameters()))
            clip(list(model.parameters()))
            optimizer.step()
            if not clears_first:
                model.zero_grad()
        if observer:
            observer.close()
        return model, norms

    bare, norms = train(None)
    assert toy.same_weights(train(run_dir)[0], bare)
    assert toy.values(run_dir, "grad/norm") == pytest.approx(norms)
    assert toy.values(run_dir, "grad/clipped") == ([] if clip in (by_value, by_hand) else [1] * 6)


def test_other_backward_passes_and_evaluations_are_no_batches(run_dir):
    (model, optimizer, observer), probe, losses = start(run_dir), nn.Linear(2, 1), []
    with observer:
        for batch in toy.batches(3):
            probe(torch.ones(9, 2)).sum().backward()
            model.eval()
            model(*toy.batches(1, size=50)[0])
            model.train()
            losses.append(model(*batch))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert toy.values(run_dir, "train/samples") == [4, 8, 12]
    assert toy.values(run_dir, "train/loss") == pytest.approx([each.item() for each in losses])


def test_gradients_that_the_loop_drops_are_not_counted(run_dir):
    model, optimizer, observer = start(run_dir)
    with observer:
        for index, batch in enumerate(toy.batches(4)):
            optimizer.zero_grad()
            (model(*batch) * (math.nan if index == 1 else 1)).backward()
            if clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
    assert toy.values(run_dir, "train/samples") == [4, 8, 12]
    assert all(map(math.isfinite, toy.values(run_dir, "train/loss")))


def test_with_a_loader_an_incident_names_the_sample(run_dir):
    samples = [(x[0], y[0]) for x, y in toy.batches(24)]
    samples[13][0][0] = math.nan
    loader = torch.utils.data.DataLoader(samples, 4, shuffle=True)
    model, optimizer, observer = start(run_dir, loader=loader)
    with observer:
        for batch in loader:
            model(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    (incident,) = sw.read_incidents(run_dir)
    assert (incident["evidence"]["suspect_samples"][0], observer.clock.epoch) == (13, 1)


def test_a_compiled_step_stays_compiled_and_is_guarded(run_dir):
    def train(run_dir, data):
        torch.compiler.reset()
        model, optimizer, observer = start(run_dir)

        @torch.compile(backend="aot_eager")
        def step(batch):
            model(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        for batch in data:
            step(batch)
        if observer:
            observer.close()
        return model

    data = toy.batches(4)
    bare = train(None, data)
    data.insert(2, (data[0][0] * math.nan, data[0][1]))
    assert toy.same_weights(train(run_dir, data), bare)
    assert outline(run_dir) == [(3, "nonfinite", "skip")]


def test_a_stop_leaves_the_loop_and_keeps_the_weights(run_dir):
    model, optimizer, observer = start(run_dir, callbacks=[Ask("stop", 2)])
    with observer:
        for batch in toy.batches(9):
            model(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (observer.clock.step, toy.manifest(run_dir)["starts"][0]["status"]) == (2, "stopped")
    torch.testing.assert_close(
        torch.load(run_dir / "artifacts/weights-at-stop.pt"), model.state_dict()
    )


def test_the_model_can_be_copied_pickled_and_scripted_meanwhile(run_dir):
    model, _, observer = start(run_dir)
    with observer:
        assert b"stepwatch" not in pickle.dumps(model)
        assert not copy.deepcopy(model)._forward_pre_hooks
        batch = toy.batches(1)[0]
        assert torch.jit.script(model)(*batch) == model(*batch)


@pytest.mark.parametrize("callback", [sw.CheckpointSaver, sw.Preemption, sw.RerunGuard])
def test_what_needs_the_position_in_the_data_points_to_watch(callback, run_dir):
    with pytest.raises(sw.UnsupportedError, match=r"inside sw\.Watch"):
        start(run_dir, callbacks=[callback()])
    assert not run_dir.exists()


def test_an_optimizer_that_never_steps_is_not_called_healthy(run_dir, said):
    start(run_dir)[2].close()
    assert len(said("made no update")) == 1
    assert sw.read_status(run_dir)["health"] != "healthy"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"), [("", "finished"), ("1 / 0", "crashed"), ("sys.exit(3)", "interrupted")]
)
def test_the_run_ends_with_the_program(ending, status, run_dir):
    script = f"""
import sys, torch, stepwatch as sw
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
sw.observe(model, optimizer, run_dir={str(run_dir)!r})
for _ in range(3):
    model(torch.ones(2, 2)).sum().backward(), optimizer.step(), optimizer.zero_grad()
{ending}"""
    python("-c", script, check=False)
    (launch,) = toy.manifest(run_dir)["starts"]
    assert (launch["status"], toy.values(run_dir, "train/samples")) == (status, [2, 4, 6])


def test_gradients_that_the_loop_repairs_are_applied(run_dir):
    def train(run_dir):
        model, optimizer, observer = start(run_dir)
        for index, batch in enumerate(toy.batches(6)):
            optimizer.zero_grad()
            (model(*batch) + (model.net[0].bias[0] * 0 + index % 3).sqrt()).backward()
            for each in model.parameters():
                each.grad.data.nan_to_num_()
            optimizer.step()
        if observer:
            observer.close()
        return model

    assert toy.same_weights(train(run_dir), train(None))
    assert all(map(math.isfinite, toy.values(run_dir, "grad/norm")))
    assert sw.read_incidents(run_dir) == []


def test_without_a_loader_a_short_batch_is_known_and_no_place_is_made_up(run_dir):
    model, optimizer, observer = start(run_dir)
    data = toy.batches(80, size=64)
    data[70] = data[70][0][:1] * 3, data[70][1][:1] + 30
    data[75][0][5] = math.nan
    with observer:
        for batch in data:
            model(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    short, nan = (each["message"] for each in sw.read_incidents(run_dir))
    assert "only 1 sample instead of 64" in short
    assert ("row 5" in nan, "epoch" in nan) == (True, False)


def test_a_total_is_not_logged_for_steps_that_cannot_be_counted(run_dir):
    model, optimizer, observer = start(run_dir)
    with observer:
        for views, batch in enumerate(toy.batches(2), 1):
            sum(model(*batch) for _ in range(views)).backward()
            optimizer.step()
    assert toy.series(run_dir, "train/samples") == {1: 4}
