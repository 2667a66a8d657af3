"""`stepwatch run`, with real launchers."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import stepwatch as sw
from tests.hosts.huggingface import tiny
from tests.support import toy
from tests.support.faults import outline
from tests.support.hosts.job import Job
from tests.support.hosts.reference import assert_rows, expected_rows
from tests.support.processes import environment, free_port, python

pytestmark = [pytest.mark.slow, pytest.mark.external]

BIN = Path(sys.executable).parent
SCRIPT = Path(__file__).with_name("scripts.py")
RUN = ["-m", "stepwatch", "run"]


@pytest.fixture(autouse=True)
def config(in_scratch_folder):
    Path("layers.yaml").write_text("callbacks: {grad_monitor: {log_layer_grad_norms: true}}")


def run(*command, config="layers.yaml", **options):
    return python(*RUN, "--config", config, "--run-dir", "run", "--", *command, **options)


def digests(done):
    return re.findall(r"digest \w+ [\d.]+", done.stdout)


def test_a_loop_has_the_numbers_of_the_reference_and_the_same_weights(run_dir):
    assert digests(run(sys.executable, SCRIPT, "loop")) == digests(python(SCRIPT, "loop")) != []
    assert_rows(run_dir, expected_rows(Job()))
    assert sw.read_status(run_dir)["state"] == "finished"


def test_under_torchrun_all_ranks_skip_a_nan(run_dir):
    launcher = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    first, second = digests(run(BIN / "torchrun", *launcher, SCRIPT, "loop", "11"))
    assert first == second
    assert outline(run_dir) == [(6, "nonfinite", "skip")]
    for key in ("train/loss", "grad/norm", "train/tokens"):
        assert toy.values(run_dir, key)[:5] == pytest.approx(
            [row[key] for row in expected_rows(Job(5))], rel=1e-5
        )
    assert sw.read_status(run_dir)["state"] == "finished"


def test_under_accelerate_launch(run_dir):
    run(BIN / "accelerate", "launch", "--cpu", "--num_processes=1", SCRIPT, "accelerated")
    assert_rows(run_dir, expected_rows(Job()))


def test_trls_own_command_is_preempted_and_resumed(tmp_path, run_dir):
    Path("data").mkdir()
    rows = [json.dumps({"text": tiny.text(8, seed)}) for seed in range(32)]
    Path("data/train.jsonl").write_text("\n".join(rows))
    Path("preempting.py").write_text(
        "import os, signal, stepwatch as sw\n"
        "class Preempt(sw.Callback):\n"
        "    def on_step_end(self, run):\n"
        "        if run.step == 2: os.kill(os.getpid(), signal.SIGTERM)\n"
    )
    Path("saving.yaml").write_text("callbacks: {'preempting:Preempt': {}, preemption: {}}")
    command = [BIN / "trl", "sft", "--model_name_or_path", tiny.save(tmp_path / "model")]
    command += ["--dataset_name", "data", "--output_dir", "out", "--use_cpu", "--bf16", "false"]
    command += ["--report_to", "none", "--num_train_epochs", "1"]
    assert run(*command, config="saving.yaml", check=False).returncode != 0
    assert len(toy.checkpoints(run_dir)) == 1
    run(*command, config="saving.yaml")
    assert toy.values(run_dir, "train/tokens") == [72, 144, 216, 288]
    assert [each["status"] for each in toy.manifest(run_dir)["starts"]] == ["preempted", "finished"]
    assert [each["kind"] for each in sw.read_incidents(run_dir)] == ["preemption"]


def test_each_trainer_of_a_script_is_a_run_with_its_own_checkpoints():
    Path("saving.yaml").write_text("callbacks: {checkpoint_saver: {}}")
    first, second = digests(run(sys.executable, SCRIPT, "sweep", config="saving.yaml"))
    assert first.split()[1] != second.split()[1]
    for run_dir in (Path("run"), Path("run-2")):
        assert toy.checkpoints(run_dir)[-1] == "ep1-ba6"
    assert_rows(
        "run",
        [{k: v for k, v in row.items() if "grad_norm/" not in k} for row in expected_rows(Job())],
    )


def test_forked_workers_that_are_no_ranks_each_get_a_run():
    run(sys.executable, SCRIPT, "hogwild")
    for run_dir in ("run", "run-2"):
        assert toy.values(run_dir, "train/samples") == [2, 4, 6]
        assert sw.read_status(run_dir)["state"] == "finished"


def test_a_signal_reaches_the_command_once_and_its_ending_is_passed_on(run_dir):
    command = [
        sys.executable,
        *RUN,
        "--run-dir",
        "run",
        "--",
        sys.executable,
        SCRIPT,
        "until_signalled",
    ]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "training" in line)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == -signal.SIGINT
    assert toy.manifest(run_dir)["starts"][0]["status"] == "interrupted"


def test_it_says_if_it_found_no_training_and_keeps_the_users_sitecustomize(monkeypatch, run_dir):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MINE = 7")
    script = (
        "import sys, sitecustomize; assert 'torch' not in sys.modules; sys.exit(sitecustomize.MINE)"
    )
    command = [sys.executable, *RUN, "--", sys.executable, "-c", script]
    variables = environment() | {"PYTHONPATH": "site"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, "found no training" in done.stderr) == (7, True)
    assert not Path("runs").exists()


def test_a_script_that_uses_stepwatch_is_left_alone_even_after_a_trial_pass(run_dir):
    Path("own.py").write_text(
        "import torch, stepwatch as sw\n"
        "model = torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "model(torch.ones(2, 2)).sum().backward()\n"
        "with sw.Watch(model, optimizer, run_dir='own') as watch:\n"
        "    watch.backward(model(torch.ones(2, 2)).sum()), watch.step()\n"
    )
    errors = run(sys.executable, "own.py").stderr
    assert ("leaves it alone" in errors, "found no training" in errors) == (True, False)
    assert (len(sw.read_metrics("own")), run_dir.exists()) == (1, False)


def test_bad_input_is_refused_before_the_command_starts():
    Path("bad.yaml").write_text("callbacks: {spike_gaurd: {}}")
    done = run("touch", "started", config="bad.yaml", check=False)
    assert (done.returncode, "spike_guard" in done.stderr, Path("started").exists()) == (
        1,
        True,
        False,
    )
    done = python(*RUN, "--", "no-such-command", check=False)
    assert (done.returncode, done.stderr.splitlines()) == (
        1,
        ["cannot start no-such-command: No such file or directory"],
    )
