"""What goes into the page."""

import json
import math
import random

import pytest

import stepwatch as sw
from stepwatch.report.digest import Digest
from stepwatch.report.file import write_report
from stepwatch.verdict import history
from stepwatch.verdict.glance import Glance
from tests.report.runs import data_of, eventful, made_up
from tests.support import toy
from tests.support.hosts.job import Job


def points(line):
    return dict(zip(line["x"], line["y"], strict=True))


def spent(run_dir):
    return Digest(Glance(run_dir), lambda size: None).spent


def test_curves_marks_and_heat_map_are_those_of_the_run(run_dir):
    data = data_of(eventful(run_dir))
    for panel in data["main"]:
        (line,) = panel["lines"]
        logged = toy.series(run_dir, line["key"])
        finite = {step: value for step, value in logged.items() if math.isfinite(value)}
        assert points(line) == pytest.approx(finite, rel=1e-5)
        assert line["broken"] == sorted(logged.keys() - finite.keys())
    assert [len(panel["lines"][0]["broken"]) for panel in data["main"]] == [1, 1, 0]
    marks = [(each["type"], each["step"]) for each in data["marks"]]
    assert [step for kind, step in marks if kind == "save"] == [20, 30, 40, 60]
    assert {("restart", 30), ("incident", 5), ("incident", 40)} <= set(marks)
    assert data["undone"] == [[0, 20, 40]]
    (heat,) = data["heat"]
    cell = heat["z"][heat["y"].index("net.3.bias")][heat["x"].index(17)]
    assert 10**cell == pytest.approx(toy.series(run_dir, "grad_norm/net.3.bias")[17], rel=0.02)


@pytest.mark.slow
def test_thinning_keeps_every_lone_spike_at_its_step(run_dir):
    noise = random.Random(0)
    spikes = {1: 50.0, 12_345: 90.0, 20_002: -7.0, 33_333: math.inf, 40_000: 70.0}
    rows = [
        {"step": step, "train/loss": (loss := spikes.get(step, noise.random())), "mine": loss}
        for step in range(1, 40_001)
    ]
    data = data_of(made_up(run_dir, rows, incidents=[{"step": 500, "kind": "spike"}]))
    main, (own,) = data["main"][0]["lines"][0], data["sections"][0][0]["lines"]
    for line in (main, own):
        assert {step: y for step, y in points(line).items() if abs(y) > 1} == {
            step: y for step, y in spikes.items() if y < math.inf
        }
        assert line["broken"] == [33_333] and len(line["x"]) < 6200
    assert set(range(450, 551)) <= set(main["x"])
    assert own["mean"]["y"][5] == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_a_run_with_too_much_of_everything_stays_small(run_dir):
    keys = [f"group{n % 40}/{n}" for n in range(1200)] + [f"grad_norm/a.{n}.b" for n in range(900)]
    noise = random.Random(0)
    rows = [{"step": step, **{key: noise.random() for key in keys}} for step in range(1, 620)]
    incidents = [
        {"step": n, "kind": "spike", "message": "m" * 3000, "evidence": {"e": "e" * 9000}}
        for n in range(1000)
    ]
    page = write_report(
        [made_up(run_dir, rows, incidents=[*incidents, {"step": 1, "kind": "xid"}])]
    )
    assert page.stat().st_size < 15e6
    text = page.read_text()
    assert "more metrics than are drawn" in text and "of 1,001" in text and "GPU error" in text


def test_time_across_a_kill_a_resume_and_a_rollback(run_dir):
    def row(step, time, **more):
        own = {"speed/step_s": 10, "speed/data_wait_s": 2, "stepwatch/overhead_s": 1}
        return {"step": step, "time": time, **own, **more}

    rows = [row(1, 15), row(2, 25), row(2, 25, **{"eval/loss": 1})]
    rows += [row(3, 42, **{"time/evaluation_s": 4, "time/saving_s": 3}), row(4, 52)]
    rows += [row(2, 25), row(3, 115), row(4, 125), row(5, 135, **{"guard/skipped": 1}), row(6, 145)]
    ended = {"status": "finished", "end_time": 160, "evaluation_s": 6, "saving_s": 2}
    starts = [{"time": 0, "step": 0, "status": "running"}, {"time": 100, "step": 2, **ended}]
    starts.append({"time": 900, "step": 6, "status": "finished", "end_time": 901})
    rollback = {"step": 4, "time": 126, "kind": "rollback", "evidence": {"restored_step": 3}}
    found = spent(made_up(run_dir, rows, starts, [rollback]))
    assert found.parts == {
        "compute": 28,
        "data": 8,
        "stepwatch": 4,
        "evaluation": 10,
        "saving": 5,
        "redone": 40,
        "other": 18,
        "downtime": 48,
    }
    assert (found.goodput, found.overhead) == (40 / 161, 0.1)


def test_the_time_in_which_a_run_hung_is_downtime(run_dir):
    rows = [{"step": 1, "time": 10, "speed/step_s": 10}]
    hang = {"step": 2, "time": 100, "kind": "hang", "action": "abort"}
    found = spent(made_up(run_dir, rows, [{"time": 0, "step": 0, "status": "running"}], [hang]))
    assert (found.parts["downtime"], found.goodput) == (90, 0.1)


def test_evaluation_and_saving_are_timed_in_every_host(host, run_dir, fake_time):
    class Slow(sw.Callback):
        def on_batch_end(self, run):
            fake_time.sleep(1 if run.stage == "train" else 0.5)

        def on_save(self, run):
            fake_time.sleep(7)

    callbacks = [Slow(), sw.CheckpointSaver(save_interval=3)]
    host.run(Job(steps=6, evaluate_every=3), run_dir, callbacks=callbacks)
    parts = spent(run_dir).parts
    assert (parts["evaluation"], parts["saving"]) == (4, 14)
    assert parts["compute"] + parts["stepwatch"] + parts["data"] == 6
    assert toy.series(run_dir, "time/saving_s") == {4: 7}


def test_ranks_stand_side_by_side(run_dir):
    rows = [{"step": 1, "local_loss": 1.0, "rank0/compute_s": 0.1, "rank1/compute_s": 0.3}]
    made_up(run_dir, rows)
    (run_dir / "ranks/1").mkdir(parents=True)
    (run_dir / "ranks/1/metrics.jsonl").write_text('{"step": 1, "local_loss": 2.0}\n')
    (charts,) = data_of(run_dir)["sections"]
    found = {each["key"]: [(line["rank"], *line["y"]) for line in each["lines"]] for each in charts}
    assert found == {"local_loss": [(0, 1), (1, 2)], "compute_s": [(0, 0.1), (1, 0.3)]}


@pytest.mark.parametrize("block", [7, 1 << 20])
@pytest.mark.parametrize("end", ["", '{"step": 9, "train/lo', '{"step": 9, "train/loss": 1}'])
def test_rows_are_read_backwards_past_damage(tmp_path, monkeypatch, said, block, end):
    monkeypatch.setattr("stepwatch.run_folder.readers._BLOCK", block)
    lines = [json.dumps({"step": step, "time": at}) for at, step in enumerate([1, 2, 3, 2])]
    (tmp_path / "rows").write_text("\n".join([*lines[:2], "\0\0", *lines[2:], end]))
    found = [
        (row["time"], is_current) for row, is_current in history.rows_backwards(tmp_path / "rows")
    ]
    assert found == [(3, True), (2, False), (1, False), (0, True)]
    assert said("1 damaged")


def test_the_report_never_replaces_the_records(run_dir):
    toy.train(run_dir, 1)
    with pytest.raises(sw.StepwatchError, match=r"name an \.html file"):
        write_report([run_dir], run_dir / "metrics.jsonl")
