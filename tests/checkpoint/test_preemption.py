import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import stepwatch as sw
from tests.support import toy
from tests.support.hosts import HOSTS
from tests.support.hosts.job import Job
from tests.support.processes import environment, torchrun


class Do(sw.Callback):
    """Calls a function in the given hook of a step."""

    def __init__(self, step, action, hook="on_batch_start"):
        self._step, self._action, self._hook = step, action, hook

    def on_batch_start(self, run, batch):
        if (run.step, "on_batch_start") == (self._step, self._hook):
            self._action()

    def on_save(self, run):
        if (run.step, "on_save") == (self._step, self._hook):
            self._action()


def send(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_finishes_the_step_saves_without_a_saver_and_exits(host, run_dir, number):
    earlier, job = signal.getsignal(number), Job(accumulate=1, dropout=0.2)
    with pytest.raises(SystemExit) as exit_:
        host.run(job, run_dir, callbacks=[Do(3, send(number)), sw.Preemption()])
    assert (exit_.value.code, signal.getsignal(number)) == (143, earlier)
    assert (toy.checkpoints(run_dir), len(sw.read_metrics(run_dir))) == (["ep0-ba3"], 3)
    (incident,) = sw.read_incidents(run_dir)
    assert (incident["kind"], incident["evidence"]["cause"]) == ("preemption", number.name)

    resumed = host.run(job, run_dir, callbacks=[sw.Preemption()]).model
    assert toy.same_weights(resumed, host.run(job, run_dir.with_name("unbroken")).model)
    assert [start["status"] for start in toy.manifest(run_dir)["starts"]] == [
        "preempted",
        "finished",
    ]


def test_without_an_exit_code_training_returns(host, run_dir):
    callbacks = [
        Do(2, send(signal.SIGTERM)),
        sw.Preemption(exit_code=None),
        sw.CheckpointSaver(save_interval=2),
    ]
    host.run(Job(accumulate=2), run_dir, callbacks=callbacks)
    assert (toy.checkpoints(run_dir), len(sw.read_metrics(run_dir))) == (["ep0-ba2"], 2)
    assert len(sw.read_incidents(run_dir)) == 1


def test_a_signal_during_a_save_leaves_it_whole(host, run_dir):
    callbacks = [
        Do(2, send(signal.SIGTERM), "on_save"),
        sw.Preemption(),
        sw.CheckpointSaver(save_interval=2),
    ]
    with pytest.raises(SystemExit):
        host.run(Job(), run_dir, callbacks=callbacks)
    assert toy.checkpoints(run_dir) == ["ep0-ba2", "ep0-ba3"]


def test_a_second_ctrl_c_aborts(run_dir):
    with pytest.raises(KeyboardInterrupt):
        toy.train(run_dir, callbacks=[Do(2, send(signal.SIGINT, signal.SIGINT)), sw.Preemption()])
    assert (toy.checkpoints(run_dir), len(sw.read_metrics(run_dir))) == ([], 1)


@pytest.mark.parametrize("swaps_weights", [False, True])
def test_a_long_evaluation_is_cut_short_unless_it_swapped_the_weights(run_dir, swaps_weights):
    model, watch = toy.watch(run_dir, callbacks=[sw.Preemption()])
    evaluated = 0
    with pytest.raises(SystemExit), watch:
        for batch in watch.batches(toy.batches(4), steps=4):
            watch.backward(model(*batch))
            watch.step()
            trained = {name: each.clone() for name, each in model.state_dict().items()}
            with watch.evaluating(), torch.no_grad():
                if swaps_weights:
                    model.load_state_dict(toy.Regressor(seed=1).state_dict())
                signal.raise_signal(signal.SIGTERM)
                for each in toy.batches(50):
                    model(*each)
                    evaluated += 1
                model.load_state_dict(trained)
    assert evaluated == (50 if swaps_weights else 0)
    resumed, watch = toy.watch(run_dir)
    with watch:
        assert watch.clock.step == 1
    torch.testing.assert_close(resumed.state_dict(), trained, rtol=0, atol=0)


@pytest.mark.parametrize("job_id", [0, None])
def test_a_flag_stops_the_run_but_one_left_from_an_earlier_start_does_not(
    run_dir, monkeypatch, job_id
):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    flag = Path("77" if job_id is None else "0")

    def raise_flag():
        flag.touch()
        time.sleep(0.2)

    def run(*callbacks):
        preemption = sw.Preemption(flag_dir=".", job_id=job_id, exit_code=None)
        return toy.train(run_dir, 8, callbacks=[*callbacks, preemption]).clock.step

    assert [run(Do(2, raise_flag)), run(Do(5, raise_flag)), run()] == [2, 5, 8]


def test_a_flag_that_is_raised_while_the_checkpoint_loads_stops_the_run(run_dir):
    class Loading(sw.Callback):
        def state_dict(self):
            return {"some": "state"}

        def load_state_dict(self, state):
            Path("flag").touch()

    toy.train(run_dir, 2, callbacks=[Loading(), sw.CheckpointSaver()])
    preemption = sw.Preemption(flag_dir=".", job_id="flag", exit_code=None)
    assert toy.train(run_dir, 8, callbacks=[Loading(), preemption]).clock.step == 3
    assert toy.train(run_dir, 8, callbacks=[preemption]).clock.step == 8


@pytest.mark.parametrize("from_slurm", [False, True])
def test_a_near_time_limit_leaves_room_for_the_save(run_dir, fake_time, monkeypatch, from_slurm):
    class Slow(sw.Callback):
        def on_batch_start(self, run, batch):
            fake_time.sleep(600)

    monkeypatch.setattr(time, "monotonic", lambda: fake_time.now)
    if from_slurm:
        monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3600))
    preemption = sw.Preemption(time_limit=None if from_slurm else "1h", exit_code=None)
    # After step 4, two more steps and two minutes would not fit into the hour.
    assert toy.train(run_dir, 100, callbacks=[Slow(), preemption]).clock.step == 4


def test_a_requeue_that_cannot_be_asked_for_is_not_promised(run_dir, monkeypatch):
    monkeypatch.setenv("PATH", "")
    preemption = sw.Preemption(job_id=5, requeue=True, exit_code=0)
    with pytest.raises(SystemExit, match="0"):
        toy.train(run_dir, callbacks=[Do(2, send(signal.SIGUSR1, signal.SIGTERM)), preemption])
    (incident,) = sw.read_incidents(run_dir)
    assert (incident["action"], toy.checkpoints(run_dir)) == ("stop", ["ep0-ba2"])
    assert "`scontrol show job 5` failed" in incident["message"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"signals": ["SIGTREM"]}, "unknown signal"),
        ({"signals": [9]}, "SIGKILL cannot be caught"),
        ({"time_limit": "5ep"}, "expected seconds or wall time"),
        ({"flag_dir": "flags"}, "needs a job_id"),
    ],
)
def test_bad_arguments(run_dir, arguments, message):
    with pytest.raises(sw.ConfigError, match=message):
        toy.train(run_dir, callbacks=[sw.Preemption(**arguments)])


@pytest.mark.slow
@pytest.mark.parametrize("name", HOSTS.params)
def test_a_signal_to_every_process_of_the_job_spares_the_loaders_workers(run_dir, name):
    script = f"""
import time, stepwatch as sw
from tests.support.hosts import HOSTS, job
class Wait(sw.Callback):
    def on_batch_start(self, run, batch):
        if (run.step, run.update.micro_batches) == (2, 1):
            input("ready\\n")
            time.sleep(0.5)
long_steps = job.Job(accumulate=8, workers=2, log_every=99)
HOSTS[{name!r}].run(long_steps, {str(run_dir)!r}, callbacks=[Wait(), sw.Preemption()])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", script], env=environment(), **pipes) as job:
        assert b"ready\n" in iter(job.stdout.readline, b"")
        os.killpg(job.pid, signal.SIGTERM)
        job.communicate(b"\n", timeout=120)
    assert (job.returncode, toy.checkpoints(run_dir)) == (143, ["ep0-ba2"])


@pytest.mark.slow
def test_a_signal_that_kills_torchrun_counts(run_dir):
    Path("job.py").write_text(f"""
import os, signal, time, stepwatch as sw
from tests.support import toy
class Kill(sw.Callback):
    def on_batch_start(self, run, batch):
        if run.step == 2:
            os.kill(os.getppid(), signal.SIGUSR1)
            time.sleep(2)
toy.train({str(run_dir)!r}, callbacks=[Kill(), sw.Preemption()])
""")
    torchrun("job.py", ranks=1, check=False)
    assert toy.checkpoints(run_dir) == ["ep0-ba2"]


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["time_limit=1", "flag_dir='.', job_id='flag'"])
def test_torchrun_does_not_restart_a_run_that_has_left_on_purpose(run_dir, cause):
    Path("job.py").write_text(f"""
import pathlib, time, stepwatch as sw
from tests.support import toy
class Slow(sw.Callback):
    def on_batch_start(self, run, batch):
        pathlib.Path("flag").touch()
        time.sleep(0.2)
try:
    toy.train({str(run_dir)!r}, 100, callbacks=[Slow(), sw.Preemption({cause})])
finally:
    time.sleep(0.5)
    print("cleaned up")
""")
    done = torchrun("--max-restarts=2", "job.py", ranks=1, check=False)
    assert [each["status"] for each in toy.manifest(run_dir)["starts"]] == ["preempted"]
    assert done.returncode and "cleaned up" in done.stdout


@pytest.mark.parametrize(("exit_code", "raised"), [(143, SystemExit), (None, sw.CheckpointError)])
def test_a_preemption_whose_save_fails_says_so_and_still_leaves(
    run_dir, monkeypatch, exit_code, raised, said
):
    def fail(path):
        time.sleep(0.2)
        raise OSError("the disk is gone")

    monkeypatch.setattr("stepwatch.checkpoint.save_job.RETRY_WAITS_S", ())
    monkeypatch.setattr("stepwatch.checkpoint.save_job.sync", fail)
    monkeypatch.setattr("stepwatch.checkpoint.manager.SLOW_SAVE_S", 0.01)
    callbacks = [Do(2, send(signal.SIGTERM)), sw.Preemption(exit_code=exit_code)]
    with pytest.raises(raised):
        toy.train(run_dir, callbacks=callbacks)
    failure, preemption = sw.read_incidents(run_dir)[:2]
    assert "the disk is gone" in failure["message"] and said("training has waited")
    assert "The save has failed" in preemption["message"]
