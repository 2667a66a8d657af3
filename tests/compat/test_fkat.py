import operator
import pickle
import shutil
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from lightning.pytorch.loggers import MLFlowLogger

import stepwatch as sw
from stepwatch.compat import fkat
from stepwatch.compat.fkat import (
    Always,
    CombinedSchedule,
    Elapsed,
    Every,
    Fixed,
    GlobalRank,
    HasTag,
    InvertedSchedule,
    LocalRank,
    Never,
)
from stepwatch.gpu import driver
from tests.compat.helpers import assert_rebuilds, defaults_of
from tests.gpu.conftest import snapshot
from tests.gpu.helpers import At, artifacts
from tests.gpu.test_nsys import steps_in
from tests.gpu.test_nvtx import timeline as timeline
from tests.support.callbacks import Due
from tests.support.hosts import lightning
from tests.support.hosts.job import Job
from tests.support.processes import python, wait_until


def fit(run_dir, *callbacks, job=None, **arguments):
    job = job or Job(accumulate=2, evaluate_every=3)
    trainer = lightning.trainer_for(job, "root", **arguments)
    sw.attach(trainer, run_dir=run_dir, callbacks=callbacks)
    trainer.fit(lightning.model_for(job))
    return trainer


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (fkat.EmptyCache, {"schedule": None}),
        (
            fkat.MemoryObserver,
            {"flamegraph": True, "reset_memory_history": False, "snapshot_pickle": False}
            | {"tensor_cycles": False, "schedule": None, "oom": True},
        ),
        (
            fkat.Nsys,
            {"ranks": None, "output_path_prefix": None, "schedule": None, "compress": True}
            | {"record_shapes": False},
        ),
        (fkat.Xid, {"actions": ..., "schedule": ...}),
        (Every, {"n_batches": 0, "n_steps": 0, "stage": None}),
    ],
)
def test_arguments_and_defaults_are_the_old_ones(cls, arguments):
    assert defaults_of(cls)[: len(arguments)] == list(arguments.items())


def test_callbacks_and_schedules_rebuild_from_a_runs_configuration():
    schedule = (Fixed(1, 2) | ~Every(n_batches=2, stage="test")) & Elapsed(timedelta(hours=1))
    schedule = HasTag("on", schedule | GlobalRank(0, 1) | LocalRank(0) | Never() | Always() | "1ep")
    for cls in (fkat.EmptyCache, fkat.MemoryObserver, fkat.Nsys):
        assert_rebuilds(cls(schedule=schedule))
    assert_rebuilds(fkat.Nvtx())
    assert_rebuilds(fkat.Xid({"13,43": "warn"}, Always()))


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        (Never(), []),
        (Always(), [0, 1, 2, 3, 4, 5]),
        (Fixed(2, 3), [2, 3, 4]),
        (Every(n_steps=2), [2, 4]),
        (Every(n_batches=30), [0, 3]),
        (Every(n_batches=30, n_steps=5), [0, 3, 5]),
        (Every(n_steps=1, stage="test"), []),
        (Fixed(0, 3) & Every(n_steps=2), [2]),
        (Fixed(0, 1) | Every(n_steps=4), [0, 4]),
        (~Fixed(1, 4), [0, 5]),
        (InvertedSchedule(Never()) & GlobalRank(3) & ~LocalRank(3) & Fixed(0, 1), [0]),
        (CombinedSchedule(operator.xor, [Fixed(0, 3), Fixed(2, 2)]), [0, 1, 3]),
    ],
)
def test_check(schedule, steps):
    trainer = SimpleNamespace(global_rank=3, local_rank=1)
    asked = {n: {"batch_idx": 10 * n, "step": n, "trainer": trainer} for n in range(6)}
    assert [n for n, where in asked.items() if schedule.check(stage="train", **where)] == steps


def test_check_with_nothing_to_go_by():
    assert not any(each.check() for each in (Fixed(0, 3), Every(n_steps=1), GlobalRank(0)))
    hourly = Elapsed(timedelta(hours=1))
    assert [hourly.check(), hourly.check()] == [True, False]
    with pytest.raises(ValueError, match="n_batches or n_steps"):
        Every()
    with pytest.raises(ValueError, match="did you mean 'validation'"):
        Every(n_steps=1, stage="validate")


class OddBatches:
    """Written for fkat, and no subclass of anything."""

    def check(self, *, stage=None, batch_idx=None, step=None, trainer=None):
        return step == trainer.global_step == 1 and stage == "train" and batch_idx % 2 == 1


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (None, []),
        (Every(n_steps=3), [("train", 3, 5), ("train", 6, 3)]),
        (Every(n_batches=6, stage="train"), [("train", 0, 0), ("train", 3, 6), ("train", 4, 0)]),
        (
            Every(n_batches=7, stage="validation"),
            [("validation", n, i) for n in (3, 6) for i in (0, 7)],
        ),
        (Every(n_steps=2, stage="validation"), [("validation", 6, 0)]),
        (Fixed(4, 1), [("train", 4, 7), ("train", 4, None), ("train", 4, 0)]),
        (OddBatches(), [("train", 1, 1)]),
        ("1ep", [("train", 4, 7)]),
    ],
)
def test_empty_cache_in_a_fit(run_dir, cuda, monkeypatch, schedule, expected):
    class Noting(fkat.EmptyCache):
        def maybe_empty_cache(self, trainer, stage, batch_idx=None):
            before = cuda.emptied
            super().maybe_empty_cache(trainer, stage, batch_idx)
            emptied.extend([(stage, trainer.global_step, batch_idx)] * (cuda.emptied - before))

    emptied = []
    fit(run_dir, Noting(schedule))
    assert emptied == expected


def test_empty_cache_by_hand_and_in_a_test_stage(run_dir, cuda, monkeypatch):
    emptied = []
    monkeypatch.setattr(driver, "empty_cache", lambda: emptied.append(1))
    callback, trainer = fkat.EmptyCache(Every(n_batches=3)), lightning.trainer_for(Job(), "root")
    for index in range(4):
        callback.maybe_empty_cache(trainer, "train", index)
    assert len(emptied) == 2
    sw.attach(trainer, run_dir=run_dir, callbacks=[callback])
    trainer.test(lightning.model_for(Job()))
    assert len(emptied) == 4


def test_elapsed_is_not_used_up_by_asking_and_survives_a_resume(run_dir, fake_time):
    class Slow(sw.Callback):
        def on_batch_start(self, run, batch):
            fake_time.sleep(10)

    for steps in (2, 7):
        shared = Elapsed(timedelta(seconds=25)) & Always()
        dues = [Due(shared), Due(shared)]
        fit(run_dir, Slow(), *dues, sw.CheckpointSaver(), job=Job(steps))
    assert [due.steps for due in dues] == [[1, 4, 7]] * 2


def test_a_tag_switches_a_schedule_on(run_dir, cuda, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger, emptied = MLFlowLogger(tracking_uri=Path("mlruns").absolute().as_uri()), []
    monkeypatch.setattr(driver, "empty_cache", lambda: emptied.append(1))
    tag = At(3, lambda _: logger.experiment.set_tag(logger.run_id, "tidy", "any"))
    schedule = HasTag("tidy", Every(n_steps=2))
    fit(run_dir, tag, fkat.EmptyCache(schedule), logger=logger, log_every_n_steps=0)
    assert len(emptied) == 2
    assert not schedule.check(step=2)


def test_memory_observer_dumps_on_schedule_by_hand_and_at_an_oom(run_dir, cuda):
    schedule = Every(n_batches=100, stage="validation")
    observer = fkat.MemoryObserver(snapshot_pickle=True, schedule=schedule, context="alloc")
    assert cuda.history == []
    by_hand, run_out = (
        At(2, lambda _: observer.dump_memory_snapshot(0)),
        At(5, lambda _: cuda.run_out()),
    )
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(run_dir, observer, by_hand, run_out)
    moments = ["oom-step5", "step1-1", "step3-1"]
    assert artifacts(run_dir) == [
        f"memory/rank0-{m}.{kind}" for m in moments for kind in ("pickle", "svg")
    ]
    assert (
        pickle.loads((run_dir / "artifacts/memory/rank0-step3-1.pickle").read_bytes()) == snapshot()
    )
    assert (*cuda.history[0][:2], cuda.history[0][3]) == ("all", "alloc", 1_000_000)
    assert cuda.history[-1][0] is None
    with pytest.raises(sw.StepwatchError, match="needs a run"):
        observer.maybe_dump_memory_snapshot(None, "validation", 0)


class Action:
    def __init__(self):
        self.calls = []

    def perform(self, **kwargs):
        self.calls.append({**kwargs, "at": kwargs["trainer"].global_step})


def test_xid_performs_the_later_keys_action_and_reports_the_unlisted(run_dir, said):
    def happen(*codes):
        with log.open("a") as file:
            file.writelines(f"[1.0] NVRM: Xid (PCI:0000:9b:00): {code}, oh\n" for code in codes)

    def errors(*codes):
        return lambda _: (
            happen(*codes),
            wait_until(lambda: len(xid.monitor.waiting) == len(codes)),
        )

    log, broad, narrow = Path("kernel.log"), Action(), Action()
    happen(13)  # Before the job.
    xid = fkat.Xid(
        {"43": broad, "0-70": broad, "13,43,63-64": narrow},
        Every(n_steps=3) & GlobalRank(0),
        kernel_log=log,
    )
    trainer = fit(run_dir, At(2, errors(31, 43, 79)), At(6, errors(64)), xid)
    assert broad.calls == [{"trainer": trainer, "xid": 31, "at": 3}]
    # The last comes after the last check, and is not lost.
    assert [(each["xid"], each["at"]) for each in narrow.calls] == [(43, 3), (64, 6)]
    assert [each["evidence"]["xid"] for each in sw.read_incidents(run_dir)] == [31, 43, 79, 64]
    assert len(log.read_text().splitlines()) == 5 and said("the later wins")
    with pytest.raises(sw.ConfigError, match="'4x' is neither a code nor a range"):
        fkat.Xid({"4x": broad}, Always())


def test_nvtx_gives_ranges_in_lightnings_validate_stage_too(run_dir, timeline):
    trainer = fit(run_dir, fkat.Nvtx(), job=Job(steps=3, evaluate_every=100))
    trainer.validate(trainer.lightning_module)
    assert timeline.count("epoch 1 > step 3 > backward") == 1
    assert (timeline.count("validation > forward"), timeline.stack) == (4, [])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nsys"), reason="`make nsys` installs it")
@pytest.mark.external
def test_nsys_with_fixed_captures_those_steps(run_dir):
    Path("job.py").write_text(f"""
from stepwatch.compat.fkat import Fixed, Nsys, Nvtx
from tests.support.hosts import job, lightning
nsys = Nsys([0], "reports", Fixed(2, 3), compress=False, trace="nvtx")
lightning.run(job.Job(accumulate=2), {str(run_dir)!r}, callbacks=[nsys, Nvtx()])
""")
    python("job.py")
    (report,) = Path("reports").iterdir()
    assert steps_in(report) == [3, 4, 5]
