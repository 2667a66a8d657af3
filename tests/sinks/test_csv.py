import csv
import math

import pytest

import stepwatch as sw
from tests.support import toy
from tests.support.hosts.job import Job


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return [{k: float(v) for k, v in line.items() if v} for line in csv.DictReader(file)]


class Odd(sw.Callback):
    def on_step_end(self, run):
        if run.step == 5:
            run.log({'a,"b"\nç': math.inf})


def test_it_has_the_rows_of_the_run_folder(host, run_dir):
    host.run(Job(steps=9, evaluate_every=3), run_dir, callbacks=[Odd()], sinks=[sw.CSV()])
    assert table(run_dir / "metrics.csv") == sw.read_metrics(run_dir)


@pytest.mark.parametrize("torn", ["", "7,17"])
def test_a_resume_replaces_the_steps_that_it_repeats(run_dir, tmp_path, torn):
    path = tmp_path / "out/table.csv"
    state = toy.train(run_dir, 3, sinks=[sw.CSV(path)]).state_dict()
    toy.train(run_dir, 6, state=state, sinks=[sw.CSV(path)])
    path.write_bytes(path.read_bytes() + torn.encode())
    toy.train(run_dir, 7, state=state, sinks=[sw.CSV(path)])
    assert table(path) == sw.read_metrics(run_dir)


def test_another_runs_file_is_kept(run_dir, tmp_path):
    for steps in (2, 3):
        toy.train(run_dir, steps, sinks=[sw.CSV(tmp_path / "a.csv")])
    assert [len(table(tmp_path / name)) for name in ("a.1.csv", "a.csv")] == [2, 3]
