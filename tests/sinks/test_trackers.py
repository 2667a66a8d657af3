"""W&B in its offline mode and MLflow's server on loopback, read back with their own code."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import threading
import urllib.request

import pytest
from mlflow import MlflowClient
from wandb.proto.wandb_internal_pb2 import Record

import stepwatch as sw
from tests.gpu.helpers import At
from tests.support import toy
from tests.support.processes import environment, free_port, wait_until


def busy(run):
    run.log({"odd (key)/../x": math.nan})
    run.report("spike", "it jumped")
    run.artifacts.write("notes/a.txt", "kept")


def crash_and_resume(run_dir, make_sink, between=lambda: None):
    crash = At(5, lambda _: 1 / 0)
    crash.critical = True
    with pytest.raises(ZeroDivisionError):
        callbacks = [At(2, busy), crash, sw.CheckpointSaver(save_interval=3)]
        toy.train(run_dir, run_name="gpt", callbacks=callbacks, sinks=[make_sink()])
    between()
    callbacks = [sw.CheckpointSaver(save_interval=3)]
    toy.train(run_dir, run_name="gpt", callbacks=callbacks, sinks=[make_sink()])
    assert [each["sinks"][0]["failures"] for each in toy.manifest(run_dir)["starts"]] == [0, 0]


@pytest.fixture
def server(tmp_path):
    """Returns its address, and a function that starts it."""
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri=sqlite:///{tmp_path}/mlflow.db"]
    variables = {**environment(), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}

    def answers():
        assert started[0].poll() is None
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200
        return False

    def start():
        started.append(subprocess.Popen(command, env=variables, start_new_session=True))
        wait_until(answers)

    started = []
    yield f"http://127.0.0.1:{port}", start
    for each in started:
        os.killpg(each.pid, signal.SIGKILL)
        each.wait()


@pytest.mark.slow
def test_mlflow_has_one_run_with_metrics_incidents_and_files(
    run_dir, tmp_path, server, monkeypatch, said
):
    (uri, start), statuses = server, []
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")

    def start_late(run):
        wait_until(lambda: said("MLflow failed"))
        start()
        wait_until(lambda: said("MLflow has connected"))

    toy.train(tmp_path / "early", 12, callbacks=[At(9, start_late)], sinks=[sw.MLflow(uri)])
    (early,) = MlflowClient(uri).search_runs(["0"])
    assert len(MlflowClient(uri).get_metric_history(early.info.run_id, "train/loss")) == 12

    def only_run():
        client = MlflowClient(uri)
        (run,) = client.search_runs([client.get_experiment_by_name("trials").experiment_id])
        statuses.append(run.info.status)
        return client, run

    crash_and_resume(run_dir, lambda: sw.MLflow(uri, "trials"), only_run)
    client, run = only_run()
    assert statuses == ["FAILED", "FINISHED"] and run.info.run_name == "gpt"
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert {each.step: each.value for each in history} == toy.series(run_dir, "train/loss")
    assert [math.isnan(v) for k, v in run.data.metrics.items() if k.startswith("odd")] == [True]
    client.download_artifacts(run.info.run_id, "", str(copy := tmp_path))
    assert (copy / "artifacts/notes/a.txt").read_text() == "kept"
    assert sw.latest_checkpoint(copy / "checkpoints").name == "ep0-ba6"
    assert json.loads(next(copy.glob("incidents/step2-*")).read_text())["message"] == "it jumped"


def records(path):
    """The file is a LevelDB log: after a header of 7 bytes, pieces in blocks of 32 KiB."""
    data, place, pieces = path.read_bytes(), 7, b""
    while place < len(data):
        if (room := 32768 - place % 32768) < 7:
            place += room
            continue
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        pieces, place = pieces + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


@pytest.mark.slow
def test_wandb_goes_on_under_one_id_with_metrics_incidents_and_files(
    run_dir, tmp_path, monkeypatch
):
    import wandb

    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    try:
        crash_and_resume(run_dir, lambda: sw.WandB("trials", mode="offline"))
        assert wandb.run is None
    finally:
        wandb.teardown()
    found = [
        each for path in sorted(run_dir.glob("wandb/offline-*/*.wandb")) for each in records(path)
    ]

    def of(kind):
        return [getattr(each, kind) for each in found if each.WhichOneof("record_type") == kind]

    identity = toy.manifest(run_dir)["run_id"], "gpt", "trials"
    assert [(each.run_id, each.display_name, each.project) for each in of("run")] == [identity] * 2
    assert [each.exit_code for each in of("exit")] == [1, 0]
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in each.item}
        for each in of("history")
    ]
    losses = {row["step"]: row["train/loss"] for row in rows if "train/loss" in row}
    assert losses == toy.series(run_dir, "train/loss")
    assert [row["incidents/spike"] for row in rows if "incidents/spike" in row] == ["it jumped"]
    files = [
        (each.type, {entry.path for entry in each.manifest.contents}) for each in of("artifact")
    ]
    assert files[0] == ("file", {"a.txt"})
    on_disk = {path.name for path in sw.latest_checkpoint(run_dir).iterdir()}
    assert [kind for kind, _ in files[1:]] == ["model"] * 2
    assert files[-1][1] | {"ending.json"} == on_disk  # The upload may begin before the run's end.
    assert not [*tmp_path.glob("[DC]*/**/*.distcp"), *tmp_path.glob("CACHE/artifacts/**/*/*")]
    assert len(list(tmp_path.glob("DATA/artifacts/staging/*"))) == 1  # a.txt
    assert len(list(run_dir.glob("wandb/offline-*/**/manifest.json"))) == 2


def test_a_tracker_that_hangs_holds_up_neither_saves_nor_the_end(run_dir, said, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(sw.MLflow, "close_timeout_s", 0.2)
    monkeypatch.setattr(MlflowClient, "__init__", lambda *_: release.wait())
    callbacks = [At(2, busy), sw.CheckpointSaver(save_interval=2, num_checkpoints_to_keep=0)]
    try:
        toy.train(run_dir, callbacks=callbacks, sinks=[sw.MLflow("sqlite:///a.db")])
    finally:
        release.set()
    assert said("MLflow did not finish") and "ep0-ba6" in toy.checkpoints(run_dir)


def test_a_password_in_the_address_stays_out_of_the_records(run_dir, caplog):
    toy.train(run_dir, sinks=[sw.MLflow("nothing://me:hush@localhost/db")])
    assert "MLflow failed" in caplog.text
    assert "hush" not in caplog.text + (run_dir / "run.json").read_text()


@pytest.mark.parametrize(
    ("sink", "module", "extra"),
    [
        (sw.WandB, "wandb", "wandb"),
        (sw.MLflow, "mlflow", "mlflow"),
        (sw.Prometheus, "prometheus_client", "prometheus"),
    ],
)
def test_a_missing_extra_says_what_to_install(monkeypatch, sink, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sw.ConfigError, match=rf"pip install 'stepwatch\[{extra}\]'$"):
        sink()
