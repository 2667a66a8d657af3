"""A real kernel, over local sockets."""

import html
import json
import sys
from pathlib import Path

import pytest
from jupyter_client import KernelManager

import stepwatch as sw
from tests.support import toy
from tests.support.processes import environment, python

pytestmark = pytest.mark.slow

CELL = """
import time, torch, stepwatch as sw
from tests.support import toy
model = toy.Regressor(dropout=0.2)
with sw.Watch(model, torch.optim.SGD(model.parameters(), 0.01), callbacks=[{}], sinks=[]) as watch:
    for batch in watch.batches(toy.batches(12), steps=20):
        watch.backward(model(*batch))
        watch.step()
        if watch.clock.step == 5:
            print("interrupt me", flush=True)
            time.sleep(2)
toy.digest(model)
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    manager = KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder, env=environment() | {"JPY_SESSION_NAME": "work/study.ipynb"})
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(120)

    def run_cell(code):
        """Return what the cell shows as its result."""
        shown = {}

        def receive(message):
            shown.update(message["content"].get("data", {}))
            if "interrupt me" in message["content"].get("text", ""):
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=receive, timeout=300)["content"]
        assert reply["status"] == "ok", reply
        return shown

    yield folder / "runs" / "study", run_cell
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("callback", ["sw.CheckpointSaver(save_interval=100)", "sw.Preemption()"])
def test_an_interrupt_saves_and_returns_and_the_cell_then_resumes(notebook, callback, tmp_path):
    run_dir, run_cell = notebook
    run_cell("import shutil; shutil.rmtree('runs', ignore_errors=True)")
    run_cell(CELL.format(callback))
    (incident,) = sw.read_incidents(run_dir)
    assert "run the cell again to resume" in incident["message"]
    assert toy.checkpoints(run_dir) == [f"ep0-ba{incident['step']}"]

    unbroken = toy.Regressor(dropout=0.2)
    toy.train(tmp_path / "unbroken", 20, model=unbroken)
    assert run_cell(CELL.format(callback))["text/plain"] == repr(toy.digest(unbroken))


def test_the_status_and_the_report_show_inline(notebook, run_dir):
    toy.train(run_dir, run_name="<b>mine</b>")
    _, run_cell = notebook
    status = run_cell(f"import stepwatch as sw; sw.read_status({str(run_dir)!r})")["text/html"]
    assert "&lt;b&gt;mine&lt;/b&gt;: Finished" in status
    report = run_cell(f"sw.write_report({str(run_dir)!r})")["text/html"]
    assert report.startswith("<iframe")
    assert html.escape((run_dir / "report.html").read_text()) in report


def test_from_python_they_are_what_the_commands_give(run_dir):
    toy.train(run_dir)
    printed = python("-m", "stepwatch", "status", run_dir, "--json").stdout
    assert sw.read_status(run_dir) == json.loads(printed)
    assert sw.write_report([run_dir, str(run_dir)], "both.html") == Path("both.html")
    with pytest.raises(sw.StepwatchError, match="at least one run"):
        sw.write_report([])
