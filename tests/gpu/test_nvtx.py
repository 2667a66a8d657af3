"""The nesting of the ranges, as the nvtx package is told it. test_nsys.py reads real ones back."""

import nvtx
import pytest

import stepwatch as sw
from tests.support import toy
from tests.support.hosts.job import Job


@pytest.fixture
def timeline(monkeypatch):
    class Timeline(list):
        """Each range with those around it, and each mark."""

    def push(name, color, domain):
        events.stack.append((name, domain))
        events.colours[domain] = color
        events.append(" > ".join(name for name, _ in events.stack))

    def pop(domain):
        assert events.stack.pop()[1] == domain

    events = Timeline()
    events.stack, events.colours = [], {}
    monkeypatch.setattr(nvtx, "push_range", push)
    monkeypatch.setattr(nvtx, "pop_range", pop)
    monkeypatch.setattr(
        nvtx, "mark", lambda name, color, domain: events.append(f"{domain}! {name}")
    )
    return events


def test_ranges_nest_and_only_the_scheduled_steps_have_them(host, run_dir, timeline):
    callbacks = [sw.Nvtx(sw.Fixed(5, 1)), sw.CheckpointSaver(save_interval=6)]
    host.run(Job(steps=7, accumulate=2, evaluate_every=3), run_dir, callbacks=callbacks)

    step = "epoch 2 > step 6"
    phases = ["forward", "backward", "forward", "backward", "sync", "optimizer"]
    in_steps = [each for each in timeline if "step" in each and "data" not in each]
    assert in_steps == [step, *(f"{step} > {phase}" for phase in phases)]
    assert timeline.count("epoch 1") == timeline.count("epoch 2 > validation") == 1
    assert {"epoch 2 > data", "epoch 2 > validation > forward", "epoch 2 > checkpoint"} < {
        *timeline
    }
    assert timeline.count("train! zero_grad") == 1
    assert len(set(timeline.colours.values())) == len(timeline.colours) == 3
    assert timeline.stack == []


def test_an_exception_is_marked_and_leaves_no_range_open(host, run_dir, timeline):
    model = host.Model()
    model.gain.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        host.run(Job(), run_dir, model=model, callbacks=[sw.Nvtx()])
    assert timeline[-2:] == ["epoch 1 > step 1 > backward", "error! exception ZeroDivisionError"]
    assert timeline.stack == []


def test_an_exception_that_the_loop_catches_leaves_the_nesting_right(run_dir, timeline):
    model, watch = toy.watch(run_dir, callbacks=[sw.Nvtx()])
    with watch:
        for batch in watch.batches(toy.batches(2)):
            watch.backward(model(*batch))
            watch.step()
            with pytest.raises(KeyError), watch.evaluating("test"):
                for _ in watch.batches(toy.batches(2)):
                    raise KeyError
    assert "epoch 1 > step 2 > forward" in timeline
    assert timeline.count("epoch 1 > test > forward") == 2


def test_a_resume_and_a_sanity_check_are_marked(host, run_dir, timeline):
    for steps in (1, 2):
        callbacks = [sw.Nvtx(), sw.CheckpointSaver()]
        host.run(Job(steps=steps, evaluate_every=2), run_dir, callbacks=callbacks)
    assert timeline.count("checkpoint! checkpoint load") == 1
    assert ("validation! sanity check end" in timeline) == host.__name__.endswith("lightning")
