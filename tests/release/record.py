"""Records a release, with that release installed: `python -m tests.release.record NAME TRAINER...`

It writes to `tests/release/NAME/`. Composer and MindSpore are recorded from their own environments.
"""

import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from typer.testing import CliRunner

from stepwatch.cli import app
from tests.release import jobs, names


def write(path, content):
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(trainer, home):
    job = getattr(jobs, trainer)
    weights = job("unbroken", jobs.Steps())
    job("run", jobs.Steps(stops=True))
    shutil.copytree("run", home / trainer / "run", symlinks=True)
    status = json.loads(CliRunner().invoke(app, ["status", "run", "--json"]).output)
    write(home / trainer / "expected.json", {"weights": weights, "status": status})
    if adapters := names.adapter_names(trainer):
        write(home / trainer / "adapters.json", adapters)
    if trainer == "loop":
        metric_keys, members = names.of_a_run()
        write(home / "python.json", names.python_names())
        write(home / "command_line.json", names.command_line())
        lists = {"yaml_keys": names.yaml_keys(), "metric_keys": metric_keys, "run_members": members}
        for name, each in lists.items():
            (home / f"{name}.txt").write_text("\n".join(each) + "\n")


if __name__ == "__main__":
    socket.gethostname = lambda: "node"
    release = Path(__file__).absolute().with_name(sys.argv[1])
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            record(name, release)
