import contextlib
import json
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

import stepwatch as sw
from stepwatch.cli import app, following
from stepwatch.sinks.formatting import moment
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import judge
from tests.report.runs import HOSTILE, data_of, eventful, made_up
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.faults import BadLoss, outline
from tests.support.hosts import TRAINERS
from tests.support.hosts.job import Job
from tests.support.processes import environment, python, torchrun


def verdict(run_dir):
    return judge(Glance(run_dir))


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_healthy_run(run_dir):
    toy.train(run_dir, 50)
    assert verdict(run_dir)[:6] == (
        "finished",
        "healthy",
        "Finished at step 50, and healthy.",
        [],
        [],
        [],
    )


def test_a_run_that_healed_itself(run_dir):
    toy.train(run_dir, 60, callbacks=[sw.Rollback(), BadLoss([5]), Ask("rollback", 40)])
    found = verdict(run_dir)
    assert found.health == "recovered"
    what, why = found.went_wrong
    assert what == "Loss or gradients not finite, at step 5."
    assert why.startswith("Step 5: The cause is the data: other batches were normal on the same")
    assert found.next == [sw.read_incidents(run_dir)[0]["evidence"]["advice"]]
    assert found.did == ["Skipped 1 non-finite step.", "Rolled back from step 40 to 0."]


def test_a_resume_that_was_not_exact_needs_attention(run_dir):
    found = verdict(eventful(run_dir))
    assert found.health == "attention"
    assert found.went_wrong[0].startswith("The resume was not exact, at step 40.")
    assert found.did[-1].startswith("Verified the loaded state of the resume. No step has been")


def test_status_and_the_report_say_what_was_checked_and_why_not(run_dir):
    toy.train(run_dir, 50, callbacks=[sw.HealthCheck(ignore=["eval_mode"])])
    status = json.loads(command("status", run_dir, "--json").stdout)
    assert {"no_gradient", "not_updating", "blow_up", "divergence"} <= set(status["checked"])
    reasons = {"eval_mode": "it is switched off", "replica_drift": "there is one rank"}
    assert status["not_checked"].items() >= reasons.items()
    assert not status["not_checked"].keys() & status["checked"]
    command("report", run_dir)
    for text in (command("status", run_dir).stdout, (run_dir / "report.html").read_text()):
        assert "replica_drift: there is one rank" in text
    toy.train(run_dir, 50, defaults=False)
    assert verdict(run_dir)[-2:] == ([], {"HealthCheck": "it did not run"})


def test_a_check_of_the_users_own_counts(run_dir):
    class Mine(sw.Callback):
        def on_step_end(self, run):
            run.record_check("labels", sw.Outcome("open" if run.step > 3 else "passed"))

    toy.train(run_dir, 3, callbacks=[Mine()])
    assert (verdict(run_dir).health, "labels" in verdict(run_dir).checked) == ("healthy", True)
    toy.train(run_dir, 4, callbacks=[Mine()])
    assert verdict(run_dir).went_wrong == ["The check labels has found a fault."]


@pytest.mark.parametrize(("failures", "health"), [(2, "healthy"), (3, "attention")])
def test_a_callback_that_keeps_failing_needs_attention_until_a_restart(run_dir, failures, health):
    class Flaky(sw.Callback):
        def on_step_end(self, run):
            assert run.step > failures

    for steps, expected in [(5, health), (9, health.replace("attention", "recovered"))]:
        toy.train(run_dir, steps, callbacks=[Flaky(), sw.CheckpointSaver()])
        assert verdict(run_dir).health == expected


def test_an_evaluation_that_a_rollback_undid_does_not_count(run_dir):
    model, watch = toy.watch(run_dir, callbacks=[sw.Rollback(), Ask("rollback", 8)])
    with watch:
        for batch in watch.batches(toy.batches(12), steps=10):
            watch.backward(model(*batch))
            watch.step()
            if watch.clock.step == 6:
                with watch.evaluating():
                    watch.log({"loss": float("nan")})
    assert verdict(run_dir).health == "recovered"


class Crash(sw.Callback):
    critical = True

    def on_step_end(self, run):
        if run.step == 5:
            raise ZeroDivisionError


def test_a_crash_and_the_resume_that_leaves_it_behind(run_dir):
    with pytest.raises(ZeroDivisionError):
        toy.train(run_dir, callbacks=[Crash(), sw.CheckpointSaver(save_interval=2)])
    found = verdict(run_dir)
    assert (found.state, found.health) == ("crashed", "failed")
    assert "ZeroDivisionError" in found.went_wrong[0] and "checkpoint of step 4" in found.next[-1]
    toy.train(run_dir, callbacks=[sw.CheckpointSaver()])
    found = verdict(run_dir)
    assert (found.health, found.next) == ("recovered", [])
    assert found.did == [
        "Resumed from step 4.",
        "Verified the resume on 1 step that had been done before.",
    ]


@pytest.mark.parametrize(
    ("options", "state", "health", "text"),
    [
        ({"callbacks": [BadLoss([3])], "defaults": False}, "finished", "failed", "since step 3"),
        (
            {"callbacks": [BadLoss(list(range(3, 30)))]},
            "crashed",
            "failed",
            "Stopped the run at step 12.",
        ),
        ({"callbacks": [BadLoss([45])]}, "finished", "recovered", "Skipped 1"),
        ({"callbacks": [Ask("stop", 3)]}, "stopped", "healthy", "a test asked"),
        (
            {"callbacks": [Ask("preemption", 3), sw.Preemption()]},
            "preempted",
            "attention",
            "step 3",
        ),
    ],
)
def test_each_ending(run_dir, options, state, health, text):
    with contextlib.suppress(SystemExit, sw.GuardError):
        toy.train(run_dir, 45, **options)
    found = verdict(run_dir)
    assert (found.state, found.health) == (state, health)
    assert text in " ".join([*found.went_wrong, *found.did, *found.next])


def incident(time, kind, action, step=9, **more):
    return {"step": step, "time": time, "kind": kind, "action": action, "message": "It is.", **more}


KILLED = {"time": 0, "step": 0, "status": "running", "world_size": 200}


def test_the_rank_that_crashed_first_is_named_and_not_those_that_lost_it(run_dir):
    crashes = [incident(20 + rank, "crash", "raise", rank=rank) for rank in range(200)]
    crashes[90] = incident(19, "crash", "raise", step=8, rank=90, message="A bad batch.")
    found = verdict(made_up(run_dir, [{"step": 7, "time": 5}], [KILLED], crashes))
    assert found[:3] == ("crashed", "failed", "Crashed after step 7.")
    assert found.went_wrong == ["Crash, at step 8, first on rank 90. A bad batch."]
    assert "A bad batch." in [each.message for each in Glance(run_dir).incidents.shown()]


@pytest.mark.parametrize(
    ("kind", "action", "expected", "advice"),
    [
        ("preemption", "stop", ("preempted", "attention", "Preempted at step 7."), "Checkpoint"),
        (
            "preemption",
            "requeue",
            ("preempted", "attention", "Preempted at step 7."),
            "resume automatically",
        ),
        ("hang", "abort", ("dead", "failed", "Hung in step 9, and was ended."), "Checkpoint"),
    ],
)
def test_a_kill_after_an_incident_is_no_riddle(run_dir, kind, action, expected, advice):
    rows, incidents = [{"step": 7, "time": 5}], [incident(6, kind, action)]
    found = verdict(made_up(run_dir / "ended", rows, [KILLED], incidents))
    assert found[:3] == expected and len(found.went_wrong) == 1
    assert len(found.next) == 1 and advice in found.next[0]
    starts = [KILLED, {"time": 10, "step": 5, "status": "finished"}]
    found = verdict(made_up(run_dir / "resumed", rows, starts, incidents))
    assert found.health == "recovered" and len(found.went_wrong) == 1


@pytest.mark.parametrize(("step", "health"), [(9, "recovered"), (12, "attention")])
def test_the_module_behind_a_skipped_nan_is_no_trouble_of_its_own(run_dir, step, health):
    note = incident(2, "nonfinite", "none", step, message="It was fc1. Check it.")
    rows = [{"step": 20, "time": 3, "train/loss": 1.0}]
    found = verdict(made_up(run_dir, rows, incidents=[incident(1, "nonfinite", "skip"), note]))
    assert found.health == health
    assert sum("at step 9" in each for each in found.went_wrong) == 1
    assert sum("It was fc1." in each for each in found.went_wrong) == 1


def test_a_run_that_began_afresh_points_to_the_one_before(run_dir):
    for _ in range(2):
        toy.train(run_dir, 3)
    assert verdict(run_dir).did == ["Moved the previous run's records to earlier/."]


def test_a_wait_for_data_on_all_ranks_is_told_once(run_dir):
    rows = [{"step": step, "speed/step_s": 2, "speed/data_wait_s": 1} for step in range(1, 60)]
    starved = incident(1, "straggler", "warn", evidence={"slow_rank": None}, message="A. Do B.")
    found = verdict(made_up(run_dir, rows, incidents=[starved]))
    assert (found.went_wrong, found.next) == (["Starved of data, at step 9. A."], ["Do B."])


@pytest.mark.parametrize("key", ["eval/loss", "eval/val_loss", "eval/val/loss_epoch"])
def test_an_evaluation_loss_counts_under_each_trainers_name(run_dir, key):
    made_up(run_dir, [{"step": 1, "train/loss": 1.0, key: float("nan")}])
    assert verdict(run_dir).health == "failed"
    assert [line["name"] for line in data_of(run_dir)["lines"]["loss"]] == ["train/loss", key]


def test_a_loss_that_grew_with_no_guard_to_say_so(run_dir):
    rows = [{"step": step, "train/loss": 1.1**step} for step in range(1, 60)]
    assert verdict(made_up(run_dir, rows)).health == "attention"


def test_an_evaluation_afterwards_does_not_hide_a_guards_stop(run_dir):
    callbacks = [sw.Rollback(max_rollbacks=0), Ask("rollback", 3)]
    TRAINERS["huggingface"].run(Job(steps=20), run_dir, callbacks=callbacks).trainer.evaluate()
    assert len(toy.manifest(run_dir)["starts"]) == 2
    assert verdict(run_dir)[:2] == ("stopped", "failed")


@pytest.mark.slow
def test_a_live_run_is_followed_until_it_is_killed(run_dir, monkeypatch):
    script = f"""
from tests.support import toy
model, watch = toy.watch({str(run_dir)!r})
with watch:
    for batch in watch.batches(toy.batches(9)):
        watch.backward(model(*batch))
        watch.step()
        with watch.saving():
            print(flush=True)
        input()
"""
    monkeypatch.setattr(following, "POLL_S", 0.01)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", script], env=environment(), **pipes) as job:
        try:
            job.stdout.readline()
            followed = following.Following([run_dir], pytest.fail)
            updates = map(json.loads, followed.updates(follow=True, as_json=True))
            first = next(updates)
            command("report", run_dir)
            page = (run_dir / "report.html").read_text()
            assert "When this was written: Running, at step 1" in page and "a snapshot from" in page
            job.stdin.write(b"\n")
            job.stdout.readline()
            second = next(updates)
        finally:
            job.kill()
    (last,) = updates
    found = [(each["state"], each["step"], each["health"]) for each in (first, second, last)]
    assert found == [("running", 1, "healthy"), ("running", 2, "healthy"), ("dead", 2, "failed")]
    assert followed.exit_code(by_verdict=True) == 4
    assert last["metrics"]["train/loss"] == toy.series(run_dir, "train/loss")[2]
    assert "CheckpointSaver" in last["next"][-1]


def test_asking_from_inside_the_run_keeps_its_lock(run_dir):
    _, watch = toy.watch(run_dir)
    with watch:
        assert verdict(run_dir).headline == "Running with no step recorded."
        check = (
            f"from stepwatch.run_folder import lock; print(lock.is_locked(lock.Path('{run_dir}')))"
        )
        assert python("-c", check).stdout == "True\n"


@pytest.mark.parametrize(("age_s", "state"), [(30, "running"), (4000, "dead")])
def test_a_run_on_another_machine_is_told_by_its_silence(run_dir, age_s, state):
    start = {"time": 0, "step": 0, "status": "running", "hostname": "elsewhere", "pid": 1}
    made_up(run_dir, [{"step": 1, "time": time.time() - age_s}], [start])
    assert verdict(run_dir).state == state


def test_a_live_run_that_makes_no_step_has_stalled(run_dir, monkeypatch):
    _, watch = toy.watch(run_dir)
    with watch:
        later = time.time() + 4000
        monkeypatch.setattr(time, "time", lambda: later)
        assert verdict(run_dir)[:2] == ("stalled", "attention")


def test_status_prints_no_escape_sequence(run_dir):
    toy.train(run_dir, run_name=HOSTILE)
    output = command("status", run_dir).output
    assert "Finished at step 6, and healthy." in output and "{{7*7}} [2J" in output


@pytest.mark.parametrize("name", ["status", "report"])
def test_what_is_no_run_gets_one_line(run_dir, tmp_path, name):
    made_up(run_dir, [], format_version=99)
    for folder, text in [(tmp_path, "is not a run folder"), (run_dir, "Upgrade stepwatch")]:
        result = command(name, folder)
        assert result.exit_code == 1 and text in result.output


@pytest.mark.slow
def test_neither_command_imports_torch(run_dir):
    made_up(run_dir, [{"step": 1, "train/loss": 1}])
    for name in ("status", "report"):
        imports = python("-X", "importtime", "-m", "stepwatch", name, run_dir).stderr
        assert " psutil\n" in imports and " torch\n" not in imports


def test_a_kill_is_placed_by_its_last_row_though_a_resume_has_replaced_it(run_dir):
    rows = [{"step": n, "time": n} for n in range(1, 80)] + [{"step": 60, "time": 60, "eval/a": 1}]
    rows += [{"step": n, "time": 100 + n} for n in range(61, 90)]
    starts = [KILLED, {"time": 100, "step": 60, "status": "running"}]
    starts.append({"time": 200, "step": 80, "status": "running"})
    found = verdict(made_up(run_dir, rows, starts))
    kills = [(each.step, each.time) for each in Glance(run_dir).kills()]
    assert kills == [(79, 79), (89, 189), (80, 200)]
    assert found.went_wrong == [
        f"The process is gone. Its last record is of step 80, at {moment(200)}.",
        f"The job was killed 2 times, last after step 89, at {moment(189)}.",
    ]
    assert command("explain", run_dir, "--step", 79).output.startswith("Step 79: Killed")


def test_a_ruin_that_is_older_than_the_latest_rows_is_dated(run_dir):
    rows = [{"step": n, "train/loss": 1.0 if n < 321 else float("nan")} for n in range(1, 2500)]
    (item,) = verdict(made_up(run_dir, rows)).went_wrong
    assert "not finite since step 321," in item and item.leads[0].step == 321


def test_status_takes_several_runs_and_can_exit_by_the_worst(tmp_path):
    toy.train(tmp_path / "good", 3)
    made_up(tmp_path / "left", [{"step": 1}], [{"time": 0, "step": 0, "status": "preempted"}])
    made_up(tmp_path / "dead", [{"step": 1}], [KILLED])

    def codes(*names):
        return [command("status", *names, *flag).exit_code for flag in ([], ["--exit-code"])]

    assert codes("good") == [0, 0] and codes("good", "left") == [0, 3]
    assert codes("dead", "left") == [0, 4] and codes("good", "missing") == [1, 1]
    result = command("status", "good", "missing", "dead", "--json")
    found = [(e["folder"], e["health"]) for e in map(json.loads, result.stdout.splitlines())]
    assert found == [("good", "healthy"), ("dead", "failed")] and "missing" in result.stderr


def test_the_verdict_counts_bad_steps_and_not_their_incidents(run_dir):
    toy.train(run_dir, 100, callbacks=[BadLoss(list(range(10, 100, 6)))])
    found = verdict(run_dir)
    assert found.went_wrong[0].endswith("at step 10 and 14 more steps, last at 94.")
    assert found.did == ["Skipped 15 non-finite steps."]


@pytest.mark.parametrize(
    ("names", "shown"), [(("x", "y"), ["x", "y"]), (("x", "x"), ["small/seed0", "large/seed0"])]
)
def test_runs_of_one_name_are_told_apart_by_their_folders(tmp_path, names, shown):
    folders = [tmp_path / "sweep" / size / "seed0" for size in ("small", "large")]
    for folder, name in zip(folders, names, strict=True):
        made_up(folder, [{"step": 1, "train/loss": 1.0}], name=name)
    assert [run["name"] for run in data_of(*folders)["runs"]] == shown


@pytest.mark.parametrize(("failed_at", "health"), [(5, "recovered"), (9, "attention")])
def test_a_failed_save_is_over_if_the_run_finished_at_a_later_step(run_dir, failed_at, health):
    failure = {"kind": "checkpoint", "action": "continue", "message": "Could not save."}
    failure |= {"step": failed_at, "time": 0.5, "rank": 0, "evidence": {}}
    made_up(run_dir, [{"step": n, "train/loss": 1.0} for n in range(1, 10)], incidents=[failure])
    assert verdict(run_dir).health == health


@pytest.mark.parametrize("key", ["eval/loss", "val_loss"])
def test_an_evaluation_is_found_long_after_it_unless_a_resume_went_back_on_it(run_dir, key):
    def row(step, at, score=None):
        return {"step": step, "time": at, "train/loss": 1.0, **({key: score} if score else {})}

    scores = {100: 0.3, 200: 0.2}
    rows = [row(step, 1, scores.get(step)) for step in range(1, 251)]
    rows += [row(step, 3) for step in range(151, 3000)]
    starts = [{"time": 0, "step": 0, "status": "running"}]
    run = Glance(made_up(run_dir, rows, [*starts, {"time": 2, "step": 150, "status": "running"}]))
    assert run.latest("eval/loss") == 0.3
    with (run_dir / "metrics.jsonl").open("a") as file:
        for step in range(3000, 5000):
            print(json.dumps(row(step, 4, step == 3001 and 0.1)), file=file)
    run.refresh()
    assert run.latest("eval/loss") == sw.read_status(run_dir)["metrics"]["eval/loss"] == 0.1


def test_a_bad_step_that_a_resume_redoes_counts_once(run_dir):
    callbacks = [BadLoss([3]), sw.CheckpointSaver(save_interval=1000)]
    toy.train(run_dir, 2, callbacks=callbacks)
    with pytest.raises(ZeroDivisionError):
        toy.train(run_dir, 9, callbacks=[*callbacks, Crash()])
    toy.train(run_dir, 9, callbacks=callbacks)
    assert outline(run_dir).count((3, "nonfinite", "skip")) == 2
    assert "Skipped 1 non-finite step." in verdict(run_dir).did


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ([("verified", 0), ("verified", 0)], "Verified the loaded state of both resumes. No step "),
        ([("verified", 7), ("verified", 0)], "of both resumes, and 1 of them on 7 steps that "),
        ([("unchecked", 0), ("verified", 7)], "Verified 1 of 2 resumes on 7 steps that "),
        ([("unchecked", 0)], "Could not verify the loaded state. No step "),
    ],
)
def test_the_verdict_says_what_the_resumes_were_verified_on(run_dir, checks, expected):
    resumes = [{"state": state, "verified_steps": steps} for state, steps in checks]
    starts = [{"time": 0, "step": 1, "status": "finished", "resume": each} for each in resumes]
    assert expected in verdict(made_up(run_dir, [], starts)).did[-1]


def test_a_lost_rank_stays_in_the_verdict_after_a_later_launch_has_crashed(run_dir):
    def crash(step, at, rank, error):
        fields = {"kind": "crash", "action": "raise", "message": "It crashed."}
        return {"step": step, "time": at, "rank": rank, **fields, "evidence": {"error": error}}

    lost = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
    incidents = [crash(56, 1, 0, lost), crash(68, 3, 1, "KeyError"), crash(68, 4, 0, lost)]
    starts = [{"time": at, "step": 0, "status": "crashed", "world_size": 2} for at in (0, 2)]
    first, second = verdict(made_up(run_dir, [], starts, incidents)).went_wrong
    assert first.startswith("Crash, at step 68, first on rank 1.")
    assert second.startswith("Rank 0 lost its connection to another rank, at step 56.")


_LOSES_A_RANK = """
import os, signal, sys, torch, torch.distributed as dist
from tests.support import toy
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Or torchrun may end rank 0 before it notices.
dist.init_process_group("gloo")
model, watch = toy.watch(sys.argv[1], torch.nn.parallel.DistributedDataParallel(toy.Regressor()))
with watch:
    for batch in watch.batches(toy.batches(6)):
        if (dist.get_rank(), watch.clock.step) == (1, 3):
            signal.raise_signal(signal.SIGKILL) if sys.argv[2] == "kill" else 1 / 0
        watch.backward(model(*batch))
        watch.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "what", "advice"),
    [
        ("kill", "Rank 0 lost its connection to another rank, at step ", "Check the job's log"),
        ("error", "Crash, at step 4, first on rank 1. ", "Fix the cause."),
    ],
)
def test_the_rank_that_is_left_is_not_blamed(run_dir, tmp_path, fault, what, advice):
    (script := tmp_path / "job.py").write_text(_LOSES_A_RANK)
    torchrun(script, run_dir, fault, check=False)
    assert [each["kind"] for each in sw.read_incidents(run_dir) if not each["rank"]] == ["crash"]
    found = verdict(run_dir)
    (went_wrong,) = found.went_wrong
    assert found.health == "failed"
    assert went_wrong.startswith(what) and found.next[0].startswith(advice)
