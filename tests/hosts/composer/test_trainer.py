"""Tests specific to Composer. The tests for every trainer also run in its environment."""

import contextlib
import gc
import signal
import weakref
from pathlib import Path

import composer
import pytest
import torch
from composer.algorithms import EMA, SAM, GradientClipping
from composer.callbacks import RuntimeEstimator, SpeedMonitor
from composer.core import DataSpec, Evaluator
from composer.loggers import InMemoryLogger
from torchmetrics import CatMetric

import stepwatch as sw
from stepwatch.hosts.composer import internals
from tests.checkpoint.stop_and_go import Interrupt
from tests.hosts.ranks.launch import Launch
from tests.support import toy
from tests.support.callbacks import Ask, Due, Trace
from tests.support.hosts.composer import Model, run, trainer_for
from tests.support.hosts.job import Job, dataset
from tests.support.hosts.reference import assert_rows, expected_rows

pytestmark = pytest.mark.composer


def fit(job, run_dir, *callbacks, model=None, **arguments):
    trainer = trainer_for(job, model, **arguments)
    sw.attach(trainer, run_dir=run_dir, callbacks=callbacks)
    trainer.fit()
    return trainer


def test_the_private_names_exist():
    trainer = trainer_for(Job(), save_folder="own")
    names = [value for name, value in vars(internals).items() if name.isupper()]
    assert [name for name in names if not hasattr(trainer, name)] == [internals.SAVE]
    assert hasattr(internals.own_saver(trainer), internals.SAVE)


def test_the_adapter_in_the_trainers_list_does_all_that_attach_does(run_dir):
    def start(steps):
        callbacks = [sw.GradMonitor(True), sw.CheckpointSaver()]
        adapter = sw.ComposerCallback(run_dir=run_dir, callbacks=callbacks)
        trainer_for(Job(steps=steps, accumulate=2), callbacks=[adapter]).fit()

    start(3)
    start(6)
    assert_rows(run_dir, expected_rows(Job()))
    assert [each["step"] for each in toy.manifest(run_dir)["starts"]] == [0, 3]


def test_detach_leaves_no_trace_and_attaching_twice_is_refused(run_dir):
    trainer = trainer_for(Job(steps=2))
    before = set(vars(trainer)), set(vars(trainer.engine)), list(trainer.state.callbacks)
    handle = sw.attach(trainer, run_dir=run_dir)
    with pytest.raises(sw.ConfigError, match="already among"):
        sw.attach(trainer)
    trainer.fit()
    handle.detach()
    assert (set(vars(trainer)), set(vars(trainer.engine)), trainer.state.callbacks) == before
    trainer.fit(duration="1ba")
    assert list(toy.series(run_dir, "train/loss")) == [1, 2]


def test_a_trainer_that_is_dropped_is_freed(run_dir):
    trainer = weakref.ref(fit(Job(steps=1), run_dir))
    gc.collect()
    assert trainer() is None


def test_a_second_fit_continues_the_run_even_after_a_stop(run_dir):
    trainer = fit(Job(), run_dir, Ask("stop", 2), sw.GradMonitor(True))
    trainer.fit()
    assert list(toy.series(run_dir, "train/loss")) == [1, 2, 3, 4, 5, 6]
    assert toy.values(run_dir, "train/samples")[-1] == 48


def test_loggers_get_our_metrics_under_our_step_and_never_backwards(run_dir):
    class Steps(InMemoryLogger):
        def log_metrics(self, metrics, step=None):
            steps.append(step)
            norms.update({step: metrics["grad/norm"]} if "grad/norm" in metrics else {})

    steps, norms = [], {}
    fit(Job(evaluate_every=2), run_dir, loggers=[Steps()], progress_bar=True)
    assert norms == toy.series(run_dir, "grad/norm")
    assert steps == sorted(steps)


def test_each_evaluator_has_its_label_and_only_numbers_are_logged(run_dir):
    class Scored(Model):
        def get_metrics(self, is_train=False):
            return super().get_metrics() | {"every_loss": CatMetric()}

    job = Job(steps=4)
    evaluators = [
        Evaluator(label=each, dataloader=job.evaluation_loader()) for each in ("eval", "b")
    ]
    trainer = fit(job, run_dir, model=Scored(), eval_dataloader=evaluators)
    whole = trainer.state.model(torch.utils.data.default_collate(dataset()))["loss"].item()
    scores = {k: v for k, v in sw.read_metrics(run_dir)[-1].items() if k.startswith("eval/")}
    assert scores == pytest.approx({"eval/loss": whole, "eval/b/loss": whole})


def test_a_lone_evaluation_and_a_prediction_are_stages(run_dir):
    job, trace = Job(evaluate_every=2), Trace()
    trainer = trainer_for(job)
    sw.attach(trainer, run_dir=run_dir, callbacks=[trace])
    trainer.eval()
    assert len(trainer.predict(job.evaluation_loader())) == 4
    stages = [stage for name, stage, _ in trace.events if name == "batch_end"]
    assert stages == ["validation"] * 4 + ["predict"] * 4
    assert list(toy.series(run_dir, "eval/loss")) == [0]


@pytest.mark.parametrize("duration", ["8ba", "2ep", "64sp", "384tok"])
def test_every_kind_of_duration_gives_progress_and_an_eta(run_dir, duration):
    fit(Job(accumulate=2), run_dir, due := Due("0.25dur"), max_duration=duration)
    assert due.steps == [2, 4, 6, 8]
    assert toy.values(run_dir, "time/eta_s")[-1] == 0


def test_a_data_specs_own_counts_win(run_dir):
    job = Job(steps=2)
    data = DataSpec(job.train_loader(), get_num_tokens_in_batch=lambda batch: 5)
    fit(job, run_dir, train_dataloader=data)
    assert toy.values(run_dir, "train/tokens") == [5, 10]


def test_uneven_microbatches_are_weighted_as_composer_weights_them(run_dir):
    fit(Job(), run_dir, sw.GradMonitor(True), device_train_microbatch_size=3)
    assert_rows(run_dir, expected_rows(Job()))


@pytest.mark.parametrize("failing_call", [1, 5])
def test_a_batch_that_is_tried_again_after_an_oom_counts_once(run_dir, failing_call, monkeypatch):
    def run_out_of_memory(*_):
        calls.append(1)
        if len(calls) == failing_call:
            raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    calls, model = [], Model()
    model.down.register_forward_hook(run_out_of_memory)
    trainer = trainer_for(Job(accumulate=2), model)
    trainer.state.auto_microbatching = True  # Composer offers it only on a GPU.
    sw.attach(trainer, run_dir=run_dir, callbacks=[sw.GradMonitor(True)])
    trainer.fit()
    assert trainer.state.device_train_microbatch_size == 2
    assert_rows(run_dir, expected_rows(Job()))


@pytest.mark.parametrize("kind", ["dict", "dict with total", "tuple"])
def test_a_loss_in_parts_can_be_replaced(run_dir, kind):
    class InParts(Model):
        def loss(self, outputs, batch):
            half = outputs["loss"] / 2
            parts = {"a": half, "b": half} | ({"total": 2 * half} if "total" in kind else {})
            return (half, half) if kind == "tuple" else parts

    class Double(sw.Callback):
        def on_loss(self, run, loss):
            return 2 * loss

    fit(Job(steps=1, accumulate=2), run_dir, Double(), model=InParts())
    (row,), (expected,) = sw.read_metrics(run_dir), expected_rows(Job(steps=1))
    for key in ("train/loss", "grad/norm"):
        assert row[key] == pytest.approx(2 * expected[key], rel=1e-5)


def test_the_norm_comes_before_a_clipping_by_value(run_dir, said):
    fit(Job(steps=1), run_dir, algorithms=[GradientClipping("value", 1e-4)])
    (row,) = sw.read_metrics(run_dir)
    assert row["grad/norm"] == pytest.approx(expected_rows(Job(steps=1))[0]["grad/norm"])
    assert "grad/clipped" not in row and said("grad/clipped is not logged")


def test_sam_is_limited_and_says_why(run_dir, said):
    with pytest.raises(sw.UnsupportedError, match=r"GradMonitor needs statistics.*SAMOptimizer"):
        fit(Job(), run_dir, sw.GradMonitor(), algorithms=[SAM()])
    with pytest.raises(sw.UnsupportedError, match="does not save the optimizer inside"):
        fit(Job(), run_dir, sw.Preemption(), algorithms=[SAM()])
    fit(Job(steps=2), run_dir, algorithms=[SAM()])
    assert toy.values(run_dir, "train/samples") == [8, 16]
    assert toy.values(run_dir, "train/loss")[0] > 0
    assert said("default callbacks are disabled")


@pytest.mark.parametrize("ema_start", ["0ba", "30ba"])
def test_a_rollback_takes_the_moving_average_along(tmp_path, ema_start):
    def average(steps, *callbacks):
        ema = EMA(half_life=None, smoothing=0.5, update_interval="1ba", ema_start=ema_start)
        fit(Job(steps=steps), tmp_path / str(steps), *callbacks, algorithms=[ema])
        return ema.ema_started, ema.ema_model.named_parameters_dict

    rolled_back = average(42, sw.Rollback(every=20), Ask("rollback", 42))
    (incident,) = sw.read_incidents(tmp_path / "42")
    assert incident["evidence"]["restored_step"] == 20
    torch.testing.assert_close(rolled_back, average(20), rtol=0, atol=0)


def test_a_stop_makes_composers_own_saver_keep_the_last_step(run_dir):
    fit(Job(), run_dir, Ask("stop", 3), save_folder="own", save_interval="100ba")
    assert Path("own/latest-rank0.pt").resolve().name == "ep0-ba3-rank0.pt"


@pytest.mark.parametrize("has_saver", [False, True])
def test_a_requested_save_is_one_that_composer_loads(run_dir, has_saver):
    own = {"save_folder": "own", "save_interval": "100ba"} if has_saver else {}
    fit(Job(steps=3), run_dir, Ask("save", 2), **own)
    path = "own/ep0-ba2-rank0.pt" if has_saver else run_dir / "checkpoints" / "ep0-ba2.pt"
    fit(Job(steps=3), run_dir, load_path=str(path))
    assert [each["step"] for each in toy.manifest(run_dir)["starts"]] == [0, 2]


def test_autoresume_gives_way_to_the_later_save_of_a_preemption(run_dir):
    job = Job(dropout=0.2, shuffle=True)
    own = {"save_folder": "own", "save_interval": "2ba", "autoresume": True}
    with pytest.raises(SystemExit):
        fit(job, run_dir, Interrupt("3"), sw.Preemption(), **own)
    resumed = fit(job, run_dir, sw.Preemption(), **own).state.model
    assert [each["step"] for each in toy.manifest(run_dir)["starts"]] == [0, 3]
    assert toy.same_weights(resumed, fit(job, run_dir.with_name("unbroken")).state.model)

    fit(Job(steps=8), run_dir, sw.Preemption(), **own)  # Now Composer's own is the later one.
    assert [each["step"] for each in toy.manifest(run_dir)["starts"]] == [0, 3, 6]
    assert toy.values(run_dir, "train/samples")[-1] == 64


@pytest.mark.parametrize("at", ["2", "4", "6", "11", ""])
def test_a_script_with_several_fits_resumes_in_the_right_one(run_dir, at):
    def script(run_dir, at=""):
        trainer = trainer_for(Job(steps=4, dropout=0.2, shuffle=True))
        callbacks = [Interrupt(at), sw.Preemption(), sw.CheckpointSaver()]
        sw.attach(trainer, run_dir=run_dir, callbacks=callbacks)
        trainer.fit()
        for duration in ("1ep", "5ba"):
            trainer.fit(duration=duration)
        return toy.digest(trainer.state.model), trainer.state.timestamp.batch.value

    with contextlib.suppress(SystemExit):
        script(run_dir, at)
    assert script(run_dir) == script(run_dir.with_name("unbroken"))
    assert list(toy.series(run_dir, "train/loss")) == list(range(1, 14))


def test_a_stopper_counts_evaluations_between_fits_and_a_preemption_holds(run_dir):
    def script(*callbacks):
        trainer = trainer_for(job := Job())
        sw.attach(trainer, run_dir=run_dir, callbacks=callbacks, resume=False)
        for _ in range(4):
            trainer.fit(duration="2ba")
            trainer.eval(job.evaluation_loader())
        return trainer.state.timestamp.batch.value

    assert script(sw.EarlyStopper("eval/loss", patience=1, min_delta=9)) == 4
    assert script(Interrupt("3"), sw.Preemption(exit_code=None)) == 3


def test_pretrained_weights_do_not_keep_a_run_from_resuming(run_dir):
    trainer_for(Job()).save_checkpoint("pretrained.pt", weights_only=True)
    for steps in (2, 4):
        options = {"load_path": "pretrained.pt", "load_weights_only": True}
        fit(Job(steps=steps), run_dir, sw.CheckpointSaver(), **options)
    assert [each["step"] for each in toy.manifest(run_dir)["starts"]] == [0, 2]


def test_a_dataset_that_finds_its_own_place_is_not_replayed(run_dir):
    class Stream(torch.utils.data.IterableDataset):
        start = 0

        def __iter__(self):
            start, self.start = self.start, 0
            return (read.append(index) or dataset()[index] for index in range(start, 32))

        def state_dict(self, samples, from_beginning):
            return {"start": samples}

        def load_state_dict(self, state):
            self.start = state["start"]

    read = []
    for steps in (2, 6):
        data = torch.utils.data.DataLoader(Stream(), 8)
        callbacks = sw.GradMonitor(True), sw.CheckpointSaver()
        fit(Job(steps=steps), run_dir, *callbacks, train_dataloader=data)
    assert read == [*range(32), *range(16)]
    assert_rows(run_dir, expected_rows(Job()))


def test_a_part_of_each_epoch_resumes_exactly(run_dir):
    job, part = Job(dropout=0.2, loader="stateful"), {"train_subset_num_batches": 3}
    fit(job, run_dir, Ask("stop", 2), sw.CheckpointSaver(), **part)
    resumed = fit(job, run_dir, sw.CheckpointSaver(), **part).state.model
    assert toy.same_weights(resumed, fit(job, run_dir.with_name("whole"), **part).state.model)


def test_a_preemption_does_not_wait_for_the_evaluation_at_the_end(run_dir):
    job, handler = Job(), signal.getsignal(signal.SIGTERM)
    evaluation = {"eval_dataloader": job.evaluation_loader(), "eval_interval": "100ba"}
    fit(job, run_dir, Interrupt("2"), sw.Preemption(exit_code=None), **evaluation)
    fit(job, run_dir, sw.Preemption(), **evaluation)
    assert list(toy.series(run_dir, "eval/loss")) == [6]
    assert signal.getsignal(signal.SIGTERM) is handler is composer.core.engine.sigterm_handler


class Keepsake:
    pass


def test_a_resume_runs_no_code_that_the_user_has_not_allowed(run_dir):
    class Keeping(composer.Callback):
        def state_dict(self):
            return {"it": Keepsake()}

    def start(steps):
        own = [
            Keeping(),
            SpeedMonitor(),
            RuntimeEstimator(),
            composer.callbacks.CheckpointSaver("own", overwrite=True),
        ]
        trainer = trainer_for(Job(steps), callbacks=own, algorithms=[EMA(half_life="2ba")])
        sw.attach(trainer, run_dir=run_dir, callbacks=[sw.CheckpointSaver()])
        trainer.fit()

    start(4)
    with pytest.raises(sw.CheckpointError, match=rf"would call {__name__}\.Keepsake\. If"):
        start(6)
    with torch.serialization.safe_globals([Keepsake]):
        start(6)
    assert [each["step"] for each in toy.manifest(run_dir)["starts"]] == [0, 4]


def test_a_run_resumes_from_a_url(tmp_path):
    def start(name, steps):
        saver = sw.CheckpointSaver(f"memory://{tmp_path.name}")
        return run(Job(steps, dropout=0.2, shuffle=True), tmp_path / name, callbacks=[saver]).model

    start("first", 3)
    unbroken = run(Job(5, dropout=0.2, shuffle=True), tmp_path / "unbroken").model
    assert toy.same_weights(start("second", 5), unbroken)
    assert list(toy.series(tmp_path / "second", "train/loss")) == [4, 5]


def test_two_ranks_with_composers_own_sharding_and_uneven_token_counts(tmp_path):
    launch = Launch(tmp_path, "tests.hosts.composer.two_ranks")
    assert_rows(tmp_path / "sharded", expected_rows(Job()))
    for rank, expected in enumerate(launch.results("by_tokens")):
        row = sw.read_metrics(tmp_path / "by_tokens", rank=rank)[0]
        assert [row["local_loss"], row["device_local_norm"]] == pytest.approx(expected, rel=1e-5)
