"""The recipe's batch script under a real Slurm. Jobs mostly wait, so all scenarios run at once."""

import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import stepwatch as sw
from tests.support import slurm as cluster
from tests.support import toy
from tests.support.processes import ROOT, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.external,
    pytest.mark.skipif(not shutil.which("slurmctld"), reason="`make slurm` installs it"),
]

RECIPE = (ROOT / "docs/recipes.md").read_text().partition("## Slurm")[2]
SCRIPT, CONFIG = re.findall(r"```\w+\n(.*?)```", RECIPE, re.DOTALL)[:2]


class Job:
    def __init__(self, slurm, folder, *options, ranks=1, hangs=""):
        self.slurm, self.folder = slurm, folder
        slurm.variables["PATH"] = f"{Path(sys.executable).parent}:{slurm.variables['PATH']}"
        config = CONFIG
        if hangs:
            (folder / "hangs").write_text(hangs)
            config = config.replace("watchdog: {", "watchdog: {timeout: 3, ")
            config = config.replace("30min", "2")
        (folder / "stepwatch.yaml").write_text(config)
        (folder / "job.sh").write_text(SCRIPT.replace(" --gpus-per-node=8", ""))
        shutil.copy(Path(__file__).with_name("train.py"), folder)
        sizes = "--nodes=1", f"--ntasks-per-node={ranks}"
        self.id = slurm("sbatch", "--parsable", *sizes, *options, "job.sh", cwd=folder)

    def trains(self, *tasks):
        for task in tasks or [""]:
            wait_until((self.folder / f"run{task}" / "training").exists)
        return self

    def ends(self):
        wait_until(lambda: not self.slurm("squeue", "-h"), 300)
        self.fields = self.slurm.job(self.id)
        return self

    def launches(self, task=""):
        return [each["status"] for each in toy.manifest(self.folder / f"run{task}")["starts"]]

    def incidents(self):
        return sw.read_incidents(self.folder / "run")

    def has_lost_nothing(self, task=""):
        first, second = toy.manifest(self.folder / f"run{task}")["starts"]
        steps = list(toy.series(self.folder / f"run{task}", "train/loss"))
        return second["step"] == first["end_step"] and steps == [*range(1, second["end_step"] + 1)]


def cancelled(slurm, folder):
    job = Job(slurm, folder).trains()
    slurm("scancel", job.id)
    return job.ends()


def near_its_limit(slurm, folder):
    job = Job(slurm, folder, ranks=2).trains()
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    wait_until(lambda: slurm.job(job.id)["Restarts"] == "1")
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=240")
    return job.ends()


def preempted_in(partition):
    def scenario(slurm, folder):
        job = Job(slurm, folder, f"--partition={partition}").trains()
        slurm("sbatch", "--exclusive", "--wrap=true", cwd=folder)
        return job.ends()

    return scenario


def in_an_array(slurm, folder):
    job = Job(slurm, folder, "--array=0-1").trains(0, 1)
    # This task has the array's own ID.
    assert slurm.job(f"{job.id}_1")["JobId"] == job.id
    slurm("scancel", "--signal=USR1", f"{job.id}_1")
    wait_until(lambda: job.launches(1)[1:] == ["finished"])
    job.other_task = slurm.job(f"{job.id}_0")
    slurm("scancel", job.id)
    return job.ends()


SCENARIOS = {
    "hanging for ever": lambda slurm, folder: Job(slurm, folder, hangs="1 1 1 1").ends(),
    "near its limit": near_its_limit,
    "hanging once": lambda slurm, folder: Job(slurm, folder, ranks=2, hangs="3").ends(),
    "cancelled": cancelled,
    "array": in_an_array,
    **{name: preempted_in(name) for name in ("requeues", "cancels", "graceful")},
}


@pytest.fixture(scope="module")
def job_that_was(tmp_path_factory):
    def play(scenario, folder):
        with cluster.running() as slurm:
            return scenario(slurm, folder)

    with ThreadPoolExecutor(len(SCENARIOS)) as pool:
        jobs = {
            name: pool.submit(play, scenario, tmp_path_factory.mktemp("slurm"))
            for name, scenario in SCENARIOS.items()
        }
        yield lambda name: jobs[name].result()


def test_a_cancelled_job_saves_and_stays_cancelled(job_that_was):
    job = job_that_was("cancelled")
    assert (job.fields["JobState"], job.fields["Restarts"]) == ("CANCELLED", "0")
    (incident,) = job.incidents()
    assert incident["action"] == "stop" and "was cancelled" in incident["message"]
    assert f"ep0-ba{incident['step']}" in toy.checkpoints(job.folder / "run")


@pytest.mark.parametrize("name", ["near its limit", "requeues", "cancels", "graceful"])
def test_a_job_that_must_leave_saves_comes_back_once_and_resumes(job_that_was, name):
    job = job_that_was(name)
    assert (job.fields["JobState"], job.fields["Restarts"]) == ("COMPLETED", "1")
    assert job.launches() == ["preempted", "finished"] and job.has_lost_nothing()
    (incident,) = job.incidents()
    assert incident["evidence"]["cause"] == ("SIGUSR1" if name == "near its limit" else "SIGTERM")
    assert ("Slurm has queued" if name == "requeues" else "will be queued") in incident["message"]
    assert "Traceback" not in (job.folder / f"slurm-{job.id}.out").read_text()


def test_one_task_of_an_array_is_requeued_alone(job_that_was):
    job = job_that_was("array")
    assert (job.other_task["JobState"], job.other_task["Restarts"]) == ("RUNNING", "0")
    assert job.launches(0) == ["preempted"] and job.has_lost_nothing(1)


def test_a_hung_job_comes_back(job_that_was):
    job = job_that_was("hanging once")
    assert (job.fields["JobState"], job.fields["Restarts"]) == ("COMPLETED", "1")
    assert [each["step"] for each in toy.manifest(job.folder / "run")["starts"]] == [0, 2]
    (incident,) = job.incidents()
    assert incident["kind"] == "hang" and "will be queued again" in incident["message"]


def test_a_job_that_makes_no_progress_stops_and_says_why(job_that_was):
    job = job_that_was("hanging for ever")
    assert (job.fields["JobState"], job.fields["Restarts"]) == ("FAILED", "3")
    (incident,) = job.incidents()
    assert "3 times from step 0 without saving" in incident["message"]
    assert "ended with this hang: The run hangs in step 1" in incident["message"]
    assert "Restarted without progress" in str(sw.read_status(job.folder / "run"))
