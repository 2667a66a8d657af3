"""When a modifier's hooks come."""

import itertools
import math

import pytest
import torch

import stepwatch as sw
from tests.compression.helpers import data, network, train, zeros
from tests.support.callbacks import Ask
from tests.support.faults import BadGradient, BadLoss
from tests.support.hosts.job import Job


class Diary(sw.Modifier):
    def __post_init__(self):
        self.events, self.progress = [], {}

    def on_update(self, run, progress):
        self.progress[run.clock.step] = progress

    def steps(self, name):
        return [step for each, step in self.events if each == name]


STEP = ["batch_start", "loss", "batch_end", "gradients", "before_optimizer", "after_optimizer"]
for _name in [*STEP, "initialize", "start", "end", "finalize", "close"]:
    setattr(Diary, f"on_{_name}", lambda s, run, *_, n=_name: s.events.append((n, run.step)))


@pytest.mark.parametrize("precision", ["32", "fp16"])
def test_the_optimizer_hooks_come_once_for_each_applied_update(host, run_dir, precision):
    diary = Diary(start=1, end=5)
    job = Job(steps=6, accumulate=2, evaluate_every=2, precision=precision)
    callbacks = [sw.Compression(diary), Ask("skip", 3), BadLoss([4], math.inf)]
    host.run(job, run_dir, callbacks=callbacks)
    assert [name for name, step in diary.events if step == 2] == ["start", *STEP[:3], *STEP]
    assert diary.steps("loss") == [2, 2, 3, 3, 4, 4, 5, 5]
    assert diary.steps("before_optimizer") == diary.steps("after_optimizer") == [2, 5]
    assert diary.events[-3:] == [("end", 5), ("finalize", 6), ("close", 6)]
    assert diary.progress == {1: 0, 2: 0.25, 3: 0.5, 4: 0.75, 5: 1}


def test_an_overflow_is_no_update_even_where_only_pruned_gradients_have_it(host, run_dir):
    diary = Diary()
    pruning = sw.MagnitudePruningModifier(1.0, targets="up", end=0)
    callbacks = [BadGradient([2], "up.weight"), sw.Compression([pruning, diary])]
    host.run(Job(steps=3), run_dir, callbacks=callbacks)
    assert diary.steps("after_optimizer") == [1, 3]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"start": "0.5ep", "end": "2ep", "update": "0.5ep"}, {2: 0, 4: 1 / 3, 6: 2 / 3, 8: 1}),
        ({"start": "0.2dur", "end": "1dur", "update": "0.4dur"}, {2: 0, 6: 0.5, 10: 1}),
        ({"start": 2, "end": "48sp", "update": 3}, {2: 0, 5: 0.75, 6: 1}),
        ({"start": "0ep", "end": "1ep", "update": "16sp"}, {0: 0, 2: 0.5, 4: 1}),
    ],
)
def test_times_in_any_unit(host, run_dir, times, expected):
    diary = Diary(**times)
    host.run(Job(steps=10, accumulate=2), run_dir, callbacks=[sw.Compression(diary)])
    assert diary.progress == pytest.approx(expected)


def test_a_fractional_update_misses_none(run_dir):
    diary = Diary(start="0.1ep", end="3ep", update="0.1ep")
    train(run_dir, diary, 30)
    assert list(diary.progress) == list(range(1, 31))


def test_a_loop_without_batches_is_changed_only_between_steps(run_dir):
    recipe = [sw.MagnitudePruningModifier(0.5, start=1, end=4), sw.QuantizationModifier(start=2)]
    expected = train(run_dir / "batches", recipe)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    with sw.Watch(model, optimizer, callbacks=[sw.Compression(recipe)], sinks=[]) as watch:
        for batch in data(6):
            watch.backward((model(batch) - 1).square().mean())
            watch.step()
    assert torch.equal(model[0].weight.qdata, expected[0].weight.qdata)


@pytest.mark.parametrize(
    ("time", "cause"),
    [("0.5dur", "length is unknown"), ("0.5ep", "an epoch is unknown"), ("9tok", "be counted")],
)
def test_a_time_that_can_never_come_is_an_error(run_dir, time, cause):
    with pytest.raises(sw.ConfigError, match=f"Diary cannot schedule {time}, because .*{cause}"):
        train(run_dir, Diary(start=time), None, batches=itertools.chain(data()))


def test_a_run_that_is_too_short_says_so(run_dir, said):
    train(run_dir, [sw.MagnitudePruningModifier(0.5, end=9), sw.QuantizationModifier(start=7)])
    assert said("MagnitudePruningModifier did not finish") and said("Modifier did nothing")
    assert not (run_dir / "artifacts").exists()


@pytest.mark.parametrize("modifier", [Diary, sw.ConstantPruningModifier, sw.QuantizationModifier])
@pytest.mark.parametrize("target", ["upp", "re:own", "Conv2d", torch.nn.Conv2d])
def test_a_target_that_matches_nothing_fails_before_any_step(host, run_dir, modifier, target):
    diary = Diary()
    compression = sw.Compression([diary, modifier(targets=["up", target], start=3)])
    with pytest.raises(sw.ConfigError, match=r"matches no .*Nearest"):
        host.run(Job(), run_dir, callbacks=[compression])
    assert [name for name, _ in diary.events] == ["initialize", "close"]


def test_two_runs_side_by_side_share_nothing(run_dir):
    models = [network(), network()]
    watches = [
        sw.Watch(
            model,
            torch.optim.SGD(model.parameters(), lr=0.1),
            callbacks=[sw.Compression(sw.MagnitudePruningModifier(sparsity, end=2))],
            run_dir=run_dir / str(sparsity),
            sinks=[],
        )
        for model, sparsity in zip(models, (0.25, 0.75), strict=True)
    ]
    with watches[0], watches[1]:
        for batch, (model, watch) in itertools.product(data(3), zip(models, watches, strict=True)):
            watch.backward(model(batch).sum())
            watch.step()
    assert [zeros(model[0].weight) for model in models] == [128, 384]
