import json
from datetime import timedelta

import pytest
import torch

import stepwatch as sw
from stepwatch.api.interval import parse_interval
from stepwatch.api.schedules import as_schedule
from tests.support import toy
from tests.support.callbacks import Due


@pytest.mark.parametrize(
    ("text", "interval"),
    [
        (7, (7, "ba")),
        (1e3, (1000, "ba")),
        ("12", (12, "ba")),
        ("100ba", (100, "ba")),
        (" 1 EP ", (1, "ep")),
        ("5e4sp", (50_000, "sp")),
        ("2.5e9tok", (2_500_000_000, "tok")),
        ("1_000tok", (1000, "tok")),
        ("0.1dur", (0.1, "dur")),
        ("30min", (1800, "s")),
        ("1h20m", (4800, "s")),
        ("1h 20m 40s", (4840, "s")),
        ("250ms", (0.25, "s")),
        (timedelta(minutes=2), (120, "s")),
    ],
)
def test_time_strings(text, interval):
    assert parse_interval(text) == interval == parse_interval(str(parse_interval(text)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("10steps", "did you mean 'ba'"),
        ("2 epochs", "did you mean 'ep'"),
        ("5mn", "did you mean 'min'"),
        ("1.5ep", "not a whole number of epochs"),
        ("2dur", "cannot exceed 1"),
        ("1ep5ba", "only wall-clock units"),
        ("1h20", "only wall-clock units"),
        ("1e999ba", "finite"),
        (0, "above zero"),
        (-1, "above zero"),
        ("-1ba", "expected a number of steps"),
        ("", "expected a number of steps"),
        (True, "expected a number of steps"),
    ],
)
def test_bad_time_strings(text, message):
    with pytest.raises(sw.ConfigError, match=message):
        sw.Every(text)


def picked(run_dir, fake_time, schedule, accumulate=2, stop_at=None, state=None):
    """Twelve steps of 10 s, 8 samples and 24 tokens, in three epochs."""
    due, rows = Due(schedule), 8 // accumulate
    data = [torch.zeros(rows, 3, dtype=torch.long)] * 4 * accumulate
    model, watch = toy.watch(
        run_dir, torch.nn.Embedding(1, 1), accumulate=accumulate, callbacks=[due]
    )
    if state:
        watch.load_state_dict(state)
    with watch:
        for batch in watch.batches(data, epochs=3):
            fake_time.sleep(10 / accumulate)
            watch.backward(model(batch).sum())
            watch.step()
            if watch.clock.step == stop_at:
                return watch.state_dict()
    return due.steps


CASES = [
    (lambda: sw.Never(), []),
    (lambda: sw.Always(), list(range(1, 13))),
    (lambda: 5, [5, 10]),
    (lambda: "1ep", [4, 8, 12]),
    (lambda: "2ep", [8]),
    (lambda: "20sp", [3, 5, 8, 10]),
    (lambda: "1e2tok", [5, 9]),
    (lambda: "0.25dur", [3, 6, 9, 12]),
    (lambda: "35s", [4, 7, 11]),
    (lambda: sw.Elapsed("35s"), [1, 5, 9]),
    (lambda: sw.Fixed(2, 3), [3, 4, 5]),
    (lambda: sw.Every(2) & sw.Fixed(0, 7), [2, 4, 6]),
    (lambda: sw.Every(5) | "1ep", [4, 5, 8, 10, 12]),
    (lambda: ~sw.Fixed(1, 10), [1, 12]),
    (lambda: sw.Fixed(2, 99) & sw.Elapsed("35s"), [5, 9]),
    (lambda: sw.GlobalRank(0, 3) & sw.LocalRank(0) & 6, [6, 12]),
    (lambda: sw.GlobalRank(1) | sw.LocalRank(1), []),
]


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize(("schedule", "steps"), CASES)
def test_the_steps_a_schedule_picks(run_dir, fake_time, schedule, steps, accumulate):
    assert picked(run_dir, fake_time, schedule(), accumulate) == steps


@pytest.mark.parametrize("stop_at", [4, 6])
@pytest.mark.parametrize(("schedule", "steps"), CASES)
def test_a_resumed_run_picks_the_same_steps(run_dir, fake_time, schedule, steps, stop_at):
    state = picked(run_dir, fake_time, schedule(), stop_at=stop_at)
    fake_time.sleep(1234)
    assert picked(run_dir, fake_time, schedule(), state=state) == steps


@pytest.mark.parametrize(("schedule", "steps"), CASES)
def test_a_schedule_written_out_and_read_back_is_the_same(run_dir, fake_time, schedule, steps):
    spec = json.loads(json.dumps(as_schedule(schedule()).spec()))
    assert picked(run_dir, fake_time, spec) == steps


def test_batch_hooks_get_one_yes_per_update(run_dir):
    class PerBatch(sw.Callback):
        def on_batch_start(self, run, batch):
            steps.extend([run.step] * run.due(2))

    steps = []
    toy.train(run_dir, 4, accumulate=3, callbacks=[PerBatch()])
    assert steps == [2, 4]


def test_a_shared_wall_clock_schedule_answers_everyone(run_dir):
    shared = sw.Elapsed("1h")
    first, second = Due(shared), Due(shared)
    toy.train(run_dir, 3, callbacks=[first, second])
    assert first.steps == second.steps == [1]


def test_a_schedule_in_a_unit_that_the_run_lacks_says_so(run_dir, said):
    due = Due("10tok")
    toy.train(run_dir, 3, callbacks=[due])
    assert due.steps == []
    assert len(said("'10tok' cannot fire")) == 1
