"""Run folders to report on: real ones, and made-up ones whose times and values are known."""

import json
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import stepwatch as sw
from stepwatch.report.file import write_report
from stepwatch.run_folder import strict_json
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.faults import BadLoss
from tests.support.processes import ROOT, environment

HOSTILE = "</script><img src=x onerror=alert(1)><a href='http://localhost:1'>%{x}&lt;{{7*7}}\x1b[2J"


def made_up(folder, rows, starts=None, incidents=(), **manifest):
    folder.mkdir(parents=True)
    starts = starts or [{"time": 0, "step": 0, "status": "finished", "end_time": 1}]
    starts = [{"hostname": socket.gethostname(), **each} for each in starts]
    (folder / "run.json").write_text(
        json.dumps({"format_version": 1, "starts": starts, **manifest})
    )
    for name, lines in [("metrics.jsonl", rows), ("incidents.jsonl", incidents)]:
        (folder / name).write_text("".join(strict_json.dumps(each) + "\n" for each in lines))
    return folder


def eventful(run_dir):
    """With a NaN, a rollback, saves and a restart."""
    for steps in (30, 60):
        callbacks = [sw.GradMonitor(True), sw.CheckpointSaver(save_interval=20), sw.Rollback()]
        toy.train(run_dir, steps, callbacks=[*callbacks, BadLoss([5]), Ask("rollback", 40)])
    return run_dir


def data_of(*run_dirs):
    page = write_report(run_dirs).read_text()
    return json.loads(re.search(r'application/json">(.*?)</script>', page)[1])


def lines_of(data, title):
    """Those of the first chart with this title. The main curves come first."""
    return data["lines"][next(each["id"] for each in data["charts"] if each["title"] == title)]


def released(run_dir):
    return shutil.copytree(ROOT / "tests/release/7346067/loop/run", run_dir, symlinks=True)


@contextmanager
def served(*folders):
    """Yield the address of a real `stepwatch serve`, and its process."""
    command = [sys.executable, "-m", "stepwatch", "serve", *map(str, folders), "--port", "0"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0], server
        finally:
            server.kill()


_ON_DEMAND = """
import sys, torch, stepwatch as sw
from tests.support import toy
callbacks = [sw.GradMonitor(True), sw.CheckpointSaver(save_interval=20)]
model, watch = toy.watch(sys.argv[1], callbacks=callbacks)
with watch:
    until = 0
    for x, y in watch.batches(torch.utils.data.DataLoader(toy.batches(500), None)):
        if watch.clock.step >= until:
            with watch.saving():
                print(flush=True)
            until = int(input())
        watch.backward(model(x * (float("nan") if watch.clock.step == 44 else 1), y))
        watch.step()
"""


@contextmanager
def on_demand(run_dir):
    """Yield a real job, and a function that has it train up to a step. Step 45 has a NaN.

    Anything but a number crashes it.
    """
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE) | {"text": True, "bufsize": 1}
    command = [sys.executable, "-c", _ON_DEMAND, str(run_dir)]
    with subprocess.Popen(command, env=environment(), **pipes) as job:

        def train_until(step):
            print(step, file=job.stdin)
            job.stdout.readline()

        try:
            job.stdout.readline()
            yield job, train_until
        finally:
            job.kill()
