import os
import pty
import re
import subprocess
import sys

import pytest

import stepwatch as sw
from stepwatch.sinks.formatting import duration
from tests.support import toy
from tests.support.processes import environment


def test_a_log_file_gets_plain_lines_for_the_first_and_last_step(run_dir, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    toy.train(run_dir, 12, sinks=[sw.Console(line_interval_s=3600)])
    output = capsys.readouterr().out
    first, last, verdict = output.splitlines()
    assert verdict.startswith("stepwatch: Finished at step 12, and healthy. ")
    losses = toy.series(run_dir, "train/loss")
    assert first.startswith(f"step 1/12  loss {losses[1]:.4g}  grad norm ")
    assert last.startswith(f"step 12/12  loss {losses[12]:.4g}  grad norm ")
    assert "ETA" in first
    assert not re.search(r"[\x1b\r]", output)


def test_chosen_keys_evaluations_and_incidents_are_shown(run_dir, capsys):
    class Reporter(sw.Callback):
        def on_step_end(self, run):
            run.report("spike", "[bold]kept as text")

    model, watch = toy.watch(run_dir, callbacks=[Reporter()], sinks=[sw.Console(keys=["mine"])])
    with watch:
        watch.backward(model(*toy.batches(1)[0]))
        watch.log({"mine": 7})
        watch.step()
        with watch.evaluating():
            watch.log({"accuracy": 0.5})
    progress, verdict = capsys.readouterr().out.split("stepwatch: Finished at step 1, but ")
    assert "What went wrong\n  - Spike in the loss" in verdict
    assert set(progress.splitlines()) == {
        "step 1  mine 7",
        "step 1  eval/accuracy 0.5",
        "spike at step 1: [bold]kept as text",
    }


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_an_eta(run_dir):
    script = f"""
import logging, sys, time
import stepwatch as sw
from stepwatch.sinks.formatting import duration
from tests.support import toy
logging.basicConfig(stream=sys.stdout)
class Talker(sw.Callback):
    def on_step_end(self, run):
        time.sleep(0.02)
        logging.warning("said at %d", run.step)
stdout = sys.stdout
toy.train({str(run_dir)!r}, 30, sinks=None, callbacks=[Talker()])
assert sys.stdout is stdout is logging.root.handlers[0].stream
"""
    ours, theirs = pty.openpty()
    env = {**environment(), "TERM": "xterm", "COLUMNS": "100", "LANG": "C.UTF-8"}
    with subprocess.Popen([sys.executable, "-c", script], stdout=theirs, env=env) as job:
        os.close(theirs)
        screen = b""
        try:
            while chunk := os.read(ours, 4096):
                screen += chunk
        except OSError:  # How Linux says that the other end has closed.
            pass
    os.close(ours)

    assert job.returncode == 0
    text = re.sub(r"\x1b\[[?0-9;]*[A-Za-z]", "", screen.decode())
    assert re.search(r"step 30/30 ━+ 100%  ETA 0 s\s+loss ", text)
    assert b"\x1b[2KWARNING:root:said at 29\r\n" in screen  # On a line of its own.
    assert b"\x1b[1A" not in screen  # No line above the bar is ever erased.
    assert b"\x1b[?25hstepwatch: Finished at step 30" in screen  # The cursor is back.


def test_a_duration_just_under_a_second_has_no_exponent():
    assert [duration(each) for each in (0.9994, 0.9997, 1)] == ["999 ms", "1 s", "1 s"]
