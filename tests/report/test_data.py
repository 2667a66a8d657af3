"""What goes into the page."""

import json
import math
import random

import pytest

import stepwatch as sw
from stepwatch.report.digest import Digest
from stepwatch.report.file import write_report
from stepwatch.verdict import history
from tests.report.runs import data_of, eventful, lines_of, made_up
from tests.support import toy
from tests.support.hosts.job import Job


def points(line):
    return dict(zip(line["x"], line["y"], strict=True))


def spent(run_dir):
    digest = Digest(run_dir)
    digest.refresh()
    return digest.budget.spent()


def test_curves_markers_and_heat_map_are_those_of_the_run(run_dir):
    data = data_of(eventful(run_dir))
    for chart, key in [("loss", "train/loss"), ("norm", "grad/norm"), ("rate", "lr/group0")]:
        (line,) = data["lines"][chart]
        logged = toy.series(run_dir, key)
        finite = {step: value for step, value in logged.items() if math.isfinite(value)}
        assert points(line) == pytest.approx(finite, rel=1e-5)
        assert line["broken"] == sorted(logged.keys() - finite.keys()) == [5] * (chart != "rate")
    markers = [(each["type"], each["step"]) for each in data["markers"]]
    assert [step for kind, step in markers if kind == "save"] == [20, 30, 40, 60]
    assert {("restart", 30), ("incident", 5), ("incident", 40)} <= set(markers)
    assert data["runs"][0]["undone"] == [[20, 40]]
    heat = data["lines"]["heat-0"]
    cell = heat["z"][heat["y"].index("net.3.bias")][heat["from"].index(17)]
    assert 10**cell == pytest.approx(toy.series(run_dir, "grad_norm/net.3.bias")[17], rel=0.02)


@pytest.mark.slow
def test_each_bucket_has_the_extremes_and_the_mean_of_its_steps(run_dir):
    noise = random.Random(0)
    spikes = {1: 50.0, 12_345: 90.0, 20_002: -7.0, 33_333: math.inf, 40_000: 70.0}
    values = [spikes.get(step, noise.random()) for step in range(40_001)]
    rows = [{"step": n, "train/loss": each, "mine": each} for n, each in enumerate(values)][1:]
    data = data_of(made_up(run_dir, rows, incidents=[{"step": 500, "kind": "spike"}]))
    for (line,) in (lines_of(data, "Loss"), lines_of(data, "mine")):
        assert line["broken"] == [33_333] and 500 < len(line["from"]) <= 4096
        assert line["from"] == [1, *(each + 1 + (each == 33_332) for each in line["to"][:-1])]
        for first, last, *found in zip(
            *(line[key] for key in ("from", "to", "low", "high", "mean")), strict=True
        ):
            own = list(filter(math.isfinite, values[first : last + 1]))
            assert found == pytest.approx([min(own), max(own), sum(own) / len(own)], rel=1e-5)
    (around,) = (data["lines"][each["id"]][0] for each in data["charts"] if "span" in each)
    assert points(around) == pytest.approx({n: values[n] for n in range(450, 551)}, rel=1e-5)


@pytest.mark.slow
def test_a_run_with_very_much_of_everything_keeps_every_metric_and_stays_small(run_dir):
    keys = [f"group{n % 40}/{n}" for n in range(1200)] + [f"grad_norm/a.{n}.b" for n in range(900)]
    noise = random.Random(0)
    rows = [{"step": step, **{key: noise.random() for key in keys}} for step in range(1, 620)]
    incidents = [
        {"step": n, "kind": "spike", "message": "m" * 3000, "evidence": {"e": "e" * 9000}}
        for n in range(1000)
    ]
    data = data_of(made_up(run_dir, rows, incidents=[*incidents, {"step": 1, "kind": "xid"}]))
    assert {each["title"] for each in data["charts"] if data["lines"][each["id"]]} >= set(keys)
    page = run_dir / "report.html"
    assert page.stat().st_size < 15e6
    assert "of 1,001" in page.read_text() and "GPU error" in page.read_text()


def test_an_incident_shows_the_values_of_its_own_launch(run_dir):
    rows = [{"step": n, "time": n, "train/loss": 9.0} for n in range(1, 9)]
    rows += [{"step": n, "time": 20 + n, "train/loss": 1.0} for n in range(5, 11)]
    starts = [{"time": 0, "step": 0, "status": "running"}]
    starts.append({"time": 20, "step": 4, "status": "finished"})
    data = data_of(made_up(run_dir, rows, starts))
    (around,) = (each for each in data["charts"] if "span" in each)
    assert (around["step"], data["lines"][around["id"]][0]["y"]) == (8, [9] * 8)
    assert data["lines"]["loss"][0]["y"] == [9] * 4 + [1] * 6
    assert "A later one did these steps again" in (run_dir / "report.html").read_text()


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
    data = data_of(run_dir)
    found = {
        each["title"]: [(line["name"], *line["y"]) for line in data["lines"][each["id"]]]
        for each in data["charts"]
    }
    assert found == {
        "local_loss": [("rank 0", 1), ("rank 1", 2)],
        "compute_s": [("rank 0", 0.1), ("rank 1", 0.3)],
    }


@pytest.mark.parametrize("block", [7, 1 << 20])
@pytest.mark.parametrize("end", ["", '{"step": 9, "train/lo', '{"step": 9, "train/loss": 1}'])
def test_rows_are_read_backwards_past_damage(tmp_path, monkeypatch, said, block, end):
    monkeypatch.setattr("stepwatch.run_folder.readers._BLOCK", block)
    lines = [json.dumps({"step": step, "time": at}) for at, step in enumerate([1, 2, 3, 2])]
    (tmp_path / "rows").write_text("\n".join([*lines[:2], "\0\0", *lines[2:], end]))
    assert [row["time"] for row in history.rows_backwards(tmp_path / "rows")] == [3, 0]
    assert said("1 damaged")


def test_the_report_never_replaces_the_records(run_dir):
    toy.train(run_dir, 1)
    with pytest.raises(sw.StepwatchError, match=r"name an \.html file"):
        write_report([run_dir], run_dir / "metrics.jsonl")


def test_only_a_report_is_overwritten(tmp_path):
    for name in "ab":
        toy.train(tmp_path / name, 2)
    own = write_report(tmp_path / "a").read_bytes()
    assert write_report([tmp_path / "a", tmp_path / "b"]) == tmp_path / "a/comparison.html"
    assert (tmp_path / "a/report.html").read_bytes() == own
    notes = tmp_path / "notes.html"
    notes.write_text("<!doctype html><title>Mine</title>")
    with pytest.raises(sw.StepwatchError, match="is not a stepwatch report"):
        write_report(tmp_path / "a", notes)
    assert notes.read_text().endswith("Mine</title>")
    for replaceable in ("", "<!doctype html>\n<title>old · stepwatch</title>"):
        notes.write_text(replaceable)
        assert "Finished at step 2" in write_report(tmp_path / "a", notes).read_text()
