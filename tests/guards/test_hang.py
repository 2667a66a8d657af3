import contextlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import stepwatch as sw
from stepwatch.guards.hang import diagnosis, nccl
from stepwatch.guards.hang.timeouts import Timeouts
from tests.hosts.ranks.launch import Launch
from tests.support import toy
from tests.support.callbacks import Keep
from tests.support.faults import incidents, outline
from tests.support.hosts.job import Job
from tests.support.processes import environment, python

pytestmark = pytest.mark.slow


def test_a_call_that_holds_the_gil_is_found_with_its_stack_and_killed(run_dir):
    done = python("-m", "tests.guards.hanging", run_dir, check=False)

    assert done.returncode == -signal.SIGKILL
    (incident,) = incidents(run_dir)
    assert (incident["step"], incident["kind"], incident["action"]) == (4, "hang", "abort")
    assert "in the forward pass, at stuck_with_the_gil" in incident["message"]
    assert "holds the GIL" in done.stderr
    stacks = Path(incident["evidence"]["stacks"], "rank0.txt").read_text()
    assert stacks.startswith("rank 0, step 4, phase forward")
    assert "in train" in stacks


@pytest.mark.parametrize(("method", "killer"), [("forkserver", "watchdog"), ("fork", "another")])
def test_a_stuck_loader_worker_dies_with_its_rank_and_no_other_child(run_dir, method, killer):
    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(process).status() != psutil.STATUS_ZOMBIE

    command = [sys.executable, "-m", "tests.guards.hanging", run_dir, "worker", method, killer]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as job:
        other = int(job.stdout.readline())
        assert job.wait() == -signal.SIGKILL
    worker, deadline = int(run_dir.with_name("worker").read_text()), time.monotonic() + 20
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    survivors = list(filter(is_running, (worker, other)))
    for each in survivors:
        psutil.Process(each).kill()
    assert survivors == [other]
    assert outline(run_dir) == [(4, "hang", "abort")] * (killer == "watchdog")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("hang"), "tests.guards.hanging")


@pytest.mark.parametrize("place", ["data", "backward"])
def test_of_two_ranks_the_one_that_is_behind_is_named(launch, place):
    (incident,) = incidents(launch.folder / place)
    assert (incident["step"], incident["rank"], incident["evidence"]["behind"]) == (4, 1, [1])
    assert incident["evidence"]["ranks"]["1"]["phase"] == place
    assert "Rank 1 is behind" in incident["message"]
    stacks = [Path(incident["evidence"]["stacks"], f"rank{r}.txt").read_text() for r in (0, 1)]
    assert ["stuck_in_python" in each for each in stacks] == [False, True]
    # After each batch of a stream, the ranks ask whether one of them has run out.
    assert ("in _fetch" if place == "data" else "in backward") in stacks[0]


@pytest.mark.parametrize("place", ["evaluation", "saving", "batches"])
def test_waiting_for_another_ranks_slow_pause_is_no_hang(launch, place):
    assert incidents(launch.folder / place) == []


class Stall(sw.Callback):
    """Sleeps in the first step, in each evaluation and in each save."""

    seconds: float

    def on_step_start(self, run):
        time.sleep(self.seconds * (run.step == 1))

    def on_stage_end(self, run):
        time.sleep(self.seconds * (run.stage == "validation"))

    def on_save(self, run):
        time.sleep(self.seconds)


def test_the_first_step_evaluations_and_saves_have_their_own_limits(host, run_dir):
    callbacks = [sw.HangWatchdog(1, "warn"), Stall(1.3), sw.CheckpointSaver(save_interval=9)]
    host.run(Job(steps=3, evaluate_every=2), run_dir, callbacks=callbacks)
    assert incidents(run_dir) == []


def test_an_evaluation_past_its_own_limit_is_a_hang_and_reaches_the_sinks(run_dir):
    sink, watchdog = Keep(), sw.HangWatchdog(0.5, "warn", evaluation_timeout=0.5)
    model, watch = toy.watch(run_dir, callbacks=[watchdog], sinks=[sink])
    with watch:
        for batch in watch.batches(toy.batches(1)):
            watch.backward(model(*batch))
            watch.step()
        with watch.evaluating():
            while not sink.incidents:
                time.sleep(0.05)
    assert outline(run_dir) == [(1, "hang", "warn")]
    assert "in an evaluation" in sink.incidents[0].message


def test_work_after_the_loop_is_no_hang(run_dir):
    model, watch = toy.watch(run_dir, callbacks=[sw.HangWatchdog(1, "warn")])
    with watch:
        for batch in watch.batches(toy.batches(5)):
            watch.backward(model(*batch))
            watch.step()
            if watch.clock.step == 3:
                break
        time.sleep(1.5)
    assert incidents(run_dir) == []


def test_a_sentinel_that_dies_is_missed(run_dir, said):
    before = set(psutil.Process().children())
    with toy.watch(run_dir, callbacks=[sw.HangWatchdog()])[1]:
        (sentinel,) = set(psutil.Process().children()) - before
        sentinel.kill()
        while not said("hangs are not detected"):
            time.sleep(0.05)
    assert len(said("hangs are not detected")) == 1


def test_the_limit_is_learned_from_steps_and_not_from_pauses(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    limits = Timeouts(
        fixed_s=None, least_s=60, first_step_s=900, evaluation_s=700, saving_s=800, killed={9: 1000}
    )

    def after(phase, steps_done, seconds):
        allowance = limits.allowance(phase, steps_done + 1, steps_done)
        now[0] += seconds
        limits.allowance("idle", steps_done + 1, steps_done)
        return allowance, limits.step_s

    assert after("forward", 0, 20) == (900, 60)
    assert after("forward", 1, 40) == (900, 80)
    assert after("forward", 3, 2) == (None, 80)
    assert after("evaluation", 3, 500) == (700, 80)
    assert after("saving", 3, 500) == (800, 80)
    assert after("data", 4, 30) == (None, 300)
    assert after("data", 8, 1) == (2000, 300)
    limits.longest_stall = lambda: 2.0  # The job was suspended.
    assert after("data", 9, 5000) == (None, 300)


@pytest.mark.parametrize(
    ("collectives", "world_size", "expected"),
    [
        ({0: 8, 1: 8, 2: 7}, 3, "Rank 2 is behind"),
        ({0: 8, 1: -1}, 2, "Rank 1 is behind"),
        ({0: 8, 2: 8}, 3, "Rank 1 is silent"),
        ({0: 8, 1: 8}, 2, "No rank is behind"),
    ],
)
def test_the_verdict(collectives, world_size, expected):
    place = {"step": 5, "in_step": 2, "phase": "sync", "frame": None, "stalled_s": 9, "limit_s": 8}
    reports = {rank: {**place, "collectives": count} for rank, count in collectives.items()}
    assert expected in diagnosis.diagnose(reports, world_size, writer=0)["message"]


@pytest.mark.parametrize(
    ("started", "expected"),
    [
        ([8, 7, 8], "Rank 1 is behind: it hangs in step 5, in a collective. Its GPU has not"),
        ([8, 8, 8], "so check what they share"),
        ([-1, -1, -1], "a stuck GPU or the network. With TORCH_NCCL_ENABLE_TIMING=1"),
    ],
)
def test_a_stuck_gpu_is_not_blamed_on_the_network(started, expected, monkeypatch):
    def report(last_started):
        """There is no NCCL here. The form is that of torch's FlightRecorderDetail.hpp."""
        counts = {"enqueued": 9, "started": last_started, "completed": 7}
        status = {"0": {f"last_{stage}_collective": str(n) for stage, n in counts.items()}}
        dump = lambda includeCollectives: json.dumps({"pg_status": status})  # noqa: E731
        monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", dump, False)
        place = {"step": 5, "in_step": 2, "phase": "sync", "frame": None}
        return {**place, "stalled_s": 9, "limit_s": 8, **nccl.progress()}

    reports = dict(enumerate(map(report, started)))
    assert expected in diagnosis.diagnose(reports, 3, writer=0)["message"]


class SlowStart(list):
    def __iter__(self):
        time.sleep(1.2)
        return super().__iter__()


def test_a_resume_keeps_the_limit_that_a_slow_start_of_an_epoch_taught(run_dir):
    for steps in (2, 12):
        callbacks = [sw.HangWatchdog(action="warn", min_timeout=0.6), sw.CheckpointSaver()]
        toy.train(run_dir, steps, data=SlowStart(toy.batches(8)), callbacks=callbacks)
    assert incidents(run_dir) == []
    assert len(toy.values(run_dir, "train/loss")) == 12


def test_a_long_replay_is_no_hang(host, run_dir, monkeypatch):
    job = {"accumulate": 4, "workers": int("huggingface" in host.__name__)}
    host.run(Job(steps=3, **job), run_dir, callbacks=[sw.CheckpointSaver()])
    fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher
    fetch = fetcher.fetch
    monkeypatch.setattr(fetcher, "fetch", lambda *args: time.sleep(0.25) or fetch(*args))
    watchdog = sw.HangWatchdog(2, "warn", 2, 2, 2, 2)
    host.run(Job(steps=4, **job), run_dir, callbacks=[sw.CheckpointSaver(), watchdog])
    assert [each["step"] for each in toy.manifest(run_dir)["starts"]] == [0, 3]
    assert [each for each in incidents(run_dir) if each["kind"] == "hang"] == []


def test_a_step_that_was_only_slow_is_killed_once(run_dir):
    codes = [python("-m", "tests.guards.hanging", run_dir, "slow", check=False) for _ in range(2)]
    assert [each.returncode for each in codes] == [-signal.SIGKILL, 0]


def test_a_suspended_run_is_left_alone_and_learns_nothing_from_it(run_dir):
    command = [sys.executable, "-m", "tests.guards.hanging", run_dir, "suspended"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as job:
        while psutil.Process(job.pid).status() != psutil.STATUS_STOPPED:
            assert job.poll() is None
            time.sleep(0.05)
        time.sleep(3)
        job.send_signal(signal.SIGCONT)
        learned_s = float(job.communicate()[0])
    assert (job.returncode, incidents(run_dir)) == (0, [])
    assert learned_s < 30


def test_a_containers_first_process_is_ended_too(run_dir):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*container, "true"]).returncode:
        pytest.skip("this system allows no PID namespace")
    command = [*container, sys.executable, "-m", "tests.guards.hanging", run_dir]
    assert subprocess.run(command, env=environment()).returncode == signal.SIGRTMIN + 8
    assert outline(run_dir) == [(4, "hang", "abort")]
