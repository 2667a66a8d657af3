"""Run folders to report on: real ones, and made-up ones whose times and values are known."""

import json
import re
import socket

import stepwatch as sw
from stepwatch.report.file import write_report
from stepwatch.run_folder import strict_json
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.faults import BadLoss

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
