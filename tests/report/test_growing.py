"""A run that is read bit by bit, through resumes and torn lines, against a plain replay of it."""

import json
import math
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwatch.report import curves
from stepwatch.report.buckets import Span
from stepwatch.report.digest import Digest
from stepwatch.run_folder import strict_json
from stepwatch.verdict.glance import Glance
from tests.report.runs import made_up
from tests.support import toy

EVENTS = st.tuples(st.sampled_from(["train", "resume", "evaluate", "read"]), st.integers(1, 70))
FIELDS = "from", "to", "low", "high", "mean"


def assert_same(curve, values, span):
    buckets = zip(
        *(curve.get(key, curve.get(exact)) for key, exact in zip(FIELDS, "xxyyy", strict=True)),
        strict=True,
    )
    covered = set()
    for first, last, *found in buckets:
        own = {step: value for step, value in values.items() if first <= step <= last}
        expected = min(own.values()), max(own.values()), sum(own.values()) / len(own)
        assert found == pytest.approx(expected, rel=1e-5)
        covered |= own.keys()
    assert covered >= {step for step in values if span.first <= step <= span.last}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(EVENTS, max_size=14))
def test_what_is_read_bit_by_bit_is_what_the_file_holds(events):
    few = mock.patch.multiple(curves, MAIN_BUCKETS=32, BUCKETS=16)
    with tempfile.TemporaryDirectory() as scratch, few:
        folder = made_up(Path(scratch, "run"), [])
        digest, current, unwritten, step, at, all_s = Digest(folder), {}, "", 0, 0, 0
        for kind, amount in [*events, ("read", 0)]:
            for _ in range(amount * (kind == "train")):
                step, at, all_s = step + 1, at + 1, all_s + 1
                row = {"step": step, "time": at, "train/loss": math.sin(at), "speed/step_s": 1}
                current = {n: each for n, each in current.items() if n < step} | {step: row}
                unwritten += json.dumps(row) + "\n"
            if kind == "resume":
                step = max(step - amount, 0)
            elif kind == "evaluate" and step in current:
                row = current[step] | {"score": amount}
                current = {n: each for n, each in current.items() if n < step} | {step: row}
                unwritten += json.dumps(row) + "\n"
            elif kind == "read":
                torn = max(len(unwritten) - amount, 0)
                with (folder / "metrics.jsonl").open("a") as file:
                    file.write(unwritten[:torn])
                unwritten = unwritten[torn:]
                digest.refresh()
                digest.curves.curve("score", Span(20, 45), 99)
        for key in ("train/loss", "score"):
            values = {n: row[key] for n, row in current.items() if key in row}
            for span in (Span(), Span(20, 45), Span(3, 9)):
                assert_same(digest.curves.curve(key, span, 10), values, span)
        assert list(digest.curves.rows.within(Span())) == list(current.values())
        assert digest.run.tail == Glance(folder).tail
        if current:
            parts = digest.budget.spent().parts
            assert (parts["compute"], parts["redone"]) == (len(current), all_s - len(current))


def test_a_refresh_reads_only_what_is_new(run_dir):
    def row(step):
        return {"step": step, "time": step, "train/loss": 1 / step, "speed/step_s": 1.0}

    incidents = [{"step": n, "kind": "spike", "message": "m" * 999} for n in range(200)]
    digest = Digest(made_up(run_dir, map(row, range(1, 9001)), incidents=incidents))
    digest.refresh()
    digest.curves.curve("train/loss", Span(6000, 9100), 4096)
    with (run_dir / "metrics.jsonl").open("a") as file:
        file.write(strict_json.dumps(row(9001)) + "\n")
    before = psutil.Process().io_counters().read_chars
    digest.refresh()
    curve = digest.curves.curve("train/loss", Span(6000, 9100), 4096)
    assert psutil.Process().io_counters().read_chars - before < 30_000  # Of 900,000.
    assert curve["x"] == list(range(6000, 9002)) and digest.run.step == 9001


def test_a_new_run_in_the_folder_replaces_the_old_one(run_dir):
    toy.train(run_dir, 30)
    digest = Digest(run_dir)
    digest.refresh()
    toy.train(run_dir, 40, model=toy.Regressor(seed=5))
    digest.refresh()
    expected = toy.values(run_dir, "train/loss")
    assert digest.curves.curve("train/loss", Span(), 99)["y"] == pytest.approx(expected, rel=1e-5)
    assert digest.run.recent("train/loss") == expected[::-1]
