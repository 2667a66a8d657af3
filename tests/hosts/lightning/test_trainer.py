import csv
import functools
import inspect
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from accelerate import Accelerator
from lightning.fabric import Fabric
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, Logger

import stepwatch as sw
from stepwatch.hosts.lightning import internals
from tests.support import toy
from tests.support.callbacks import Ask, Due, Trace
from tests.support.hosts.job import Job
from tests.support.hosts.lightning import Model, Steps, model_for, trainer_for
from tests.support.hosts.reference import assert_rows, expected_rows


class StandaloneModel(Steps, pytorch_lightning.LightningModule):
    pass


class Logging(Model):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.log("own", loss, on_epoch=True)
        return {"loss": loss}


class Reporter(Logger):
    """Like W&B, it discards what comes with a lower step than it has seen."""

    name = version = "reporter"

    def __init__(self):
        self.logs, self.highest = [], 0

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        if step >= self.highest:
            self.highest = step
            self.logs.append((step, dict(metrics)))

    def series(self, key):
        return [(step, logs[key]) for step, logs in self.logs if key in logs]


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_the_private_parts_that_we_depend_on_exist(package):
    trainer = trainer_for(Job(), ".", package=package)
    epoch_loop = trainer.fit_loop.epoch_loop
    for owner, name, parameters in [
        (trainer, internals.RUN_STAGE, []),
        (trainer.precision_plugin, internals.AFTER_CLOSURE, ["model", "optimizer"]),
        (epoch_loop, internals.BEFORE_FETCH, []),
        (epoch_loop, internals.AFTER_FETCH, []),
        (trainer.fit_loop, internals.BEFORE_FIRST_ITER, []),
        (
            internals.checkpoint_connector(trainer),
            "resume_start",
            ["checkpoint_path", "weights_only"],
        ),
        (internals.checkpoint_connector(trainer), "dump_checkpoint", ["weights_only"]),
    ]:
        assert list(inspect.signature(getattr(owner, name)).parameters) == parameters
    trainer.state.fn, trainer.validating = "validate", True
    assert internals.evaluation_metrics(trainer) == {}


@pytest.mark.parametrize("as_callback", [False, True])
@pytest.mark.parametrize(
    ("package", "cls", "adapter"),
    [
        (pl, Model, "LightningCallback"),
        (pytorch_lightning, StandaloneModel, "PyTorchLightningCallback"),
    ],
)
def test_both_packages_by_attach_and_as_a_callback(run_dir, package, cls, adapter, as_callback):
    job, options = Job(accumulate=2), {"callbacks": [sw.GradMonitor(True)], "run_dir": run_dir}
    callbacks = [pickle.loads(pickle.dumps(getattr(sw, adapter)(**options)))] if as_callback else []
    trainer = trainer_for(job, ".", package=package, callbacks=callbacks)
    if not as_callback:
        sw.attach(trainer, **options)
    trainer.fit(model_for(job, cls))
    assert_rows(run_dir, expected_rows(job))


def test_lightning_cli(run_dir, monkeypatch):
    Path("cli.yaml").write_text(f"""
trainer:
  accelerator: cpu
  max_steps: 4
  logger: false
  callbacks:
    - class_path: stepwatch.LightningCallback
      init_args:
        run_dir: {run_dir}
        config:
          callbacks:
            grad_monitor: {{every: 2}}
""")
    monkeypatch.setattr("sys.argv", ["train.py", "fit", "--config", "cli.yaml"])
    LightningCLI(Model)
    assert list(toy.series(run_dir, "grad/norm")) == [2, 4]
    assert list(toy.series(run_dir, "eval/loss")) == [4]


def test_loggers_get_our_metrics_at_the_right_step_and_lightnings_unchanged(run_dir):
    class Once(sw.Callback):
        def on_step_end(self, run):
            if run.step in (1, 4):
                run.log({"sparse": run.step})

    job = Job(steps=7, accumulate=2, log_every=3, evaluate_every=5)
    bare, reporter, table = Reporter(), Reporter(), CSVLogger(".")
    trainer_for(job, ".", logger=bare).fit(model_for(job, Logging))
    trainer = trainer_for(job, ".", logger=[reporter, table])
    sw.attach(trainer, callbacks=[Once()], run_dir=run_dir)
    trainer.fit(model_for(job, Logging))

    assert [entry for entry in reporter.logs if "epoch" in entry[1]] == bare.logs
    assert {key for _, logs in bare.logs for key in logs} >= {"own_step", "own_epoch", "loss"}
    norms = [(step, toy.series(run_dir, "grad/norm")[step]) for step in (3, 6, 7)]
    assert reporter.series("grad/norm") == norms
    assert reporter.series("sparse") == [(1, 1), (4, 4)]
    assert reporter.series("eval/loss") == []
    rows = csv.DictReader(Path(table.log_dir, "metrics.csv").read_text().splitlines())
    assert [
        (int(row["step"]), float(row["grad/norm"])) for row in rows if row["grad/norm"]
    ] == norms


def test_all_stages_raise_their_events_and_the_sanity_check_is_left_out(run_dir):
    job, trace = Job(steps=2, evaluate_every=2), Trace()
    trainer, model = trainer_for(job, ".", num_sanity_val_steps=2), model_for(job, Logging)
    handle = sw.attach(trainer, callbacks=[trace], run_dir=run_dir)
    trainer.fit(model)
    (validated,), (tested,) = trainer.validate(model), trainer.test(model)
    trainer.predict(model)
    handle.log({"late": 1})

    stages = ["validation", "validation", "test", "predict"]
    started = [(stage, step) for name, stage, step in trace.events if name == "stage_start"]
    assert started == [("train", 0), *((stage, 2) for stage in stages)]
    batches = [stage for name, stage, _ in trace.events if name == "batch_end" and stage != "train"]
    assert batches == [stage for stage in stages for _ in range(4)]
    first, last = sw.read_metrics(run_dir)
    scores = {key: value for key, value in last.items() if key.startswith("eval/")}
    assert scores == {"eval/loss": validated["loss"], "eval/test_loss": tested["loss"]}
    assert (first["step"], last["late"]) == (1, 1)


def test_several_validation_loaders_that_are_slow_to_start(run_dir, fake_time):
    class Twice(Model):
        def val_dataloader(self):
            return [self.job.evaluation_loader()] * 2

        def validation_step(self, batch, index, dataloader_idx):
            self.log("score", dataloader_idx + 0.5)

        def on_validation_model_eval(self):
            fake_time.sleep(100)

    job = Job(evaluate_every=2)
    trainer = trainer_for(job, ".")
    sw.attach(trainer, run_dir=run_dir)
    trainer.fit(model_for(job, Twice))
    for loader in range(2):
        assert toy.values(run_dir, f"eval/score/dataloader_idx_{loader}") == [loader + 0.5] * 3
    assert toy.values(run_dir, "speed/step_s") == [0] * 6


def test_a_requested_save_is_at_the_boundary_and_overwrites_nothing(run_dir):
    job = Job(accumulate=4)
    for _ in range(2):
        trainer = trainer_for(job, ".")
        sw.attach(trainer, callbacks=[Ask("save", 3, "on_batch_start"), Due(1)], run_dir=run_dir)
        trainer.fit(model_for(job))
    paths = sorted((run_dir / "checkpoints").iterdir())
    assert [path.name for path in paths] == ["ep0-ba3-v1.ckpt", "ep0-ba3.ckpt"]
    saved = torch.load(paths[0], weights_only=True)
    assert saved["global_step"] == saved["lr_schedulers"][0]["last_epoch"] == 3
    assert saved["callbacks"]["stepwatch"]["callbacks"]["Due"]["state"] == {"steps": [1, 2, 3]}
    assert isinstance(Model.load_from_checkpoint(paths[0]), Model)


@pytest.mark.parametrize("ending", ["stop", "exception"])
def test_the_trainer_is_left_as_it_was_found_and_fits_again(run_dir, ending):
    class Ender(sw.Callback):
        critical = True

        def on_step_end(self, run):
            if run.step == 2:
                run.request_stop() if ending == "stop" else 1 / 0

    def appearance():
        owners = (trainer, trainer.strategy, trainer.precision_plugin, trainer.fit_loop.epoch_loop)
        wrapped = [
            k for o in owners for k, v in vars(o).items() if isinstance(v, functools.partial)
        ]
        return wrapped, trainer.min_steps, trainer.min_epochs, list(trainer.callbacks)

    job = Job(steps=6)
    trainer, model = trainer_for(job, ".", min_steps=5, min_epochs=1), model_for(job)
    before = appearance()
    handle = sw.attach(trainer, callbacks=[Ender()], run_dir=run_dir)
    with pytest.raises(sw.ConfigError, match="already"):
        sw.attach(trainer)
    if ending == "stop":
        trainer.fit(model)
    else:
        with pytest.raises(ZeroDivisionError):
            trainer.fit(model)
    assert trainer.global_step == 2
    assert appearance()[:3] == before[:3]

    trainer.fit(model)
    assert toy.values(run_dir, "train/samples") == [8, 16, 24, 32, 40, 48]
    handle.detach()
    assert appearance() == before


def test_a_module_that_clips_in_its_own_hooks(run_dir):
    class Clipping(Model):
        def on_before_optimizer_step(self, optimizer):
            self.gain.grad.data.zero_()

        def configure_gradient_clipping(self, optimizer, *args, **kwargs):
            self.clip_gradients(optimizer, 0.1, "norm")

    job = Job(steps=3, clip=None)
    models = [model_for(job, Clipping) for _ in range(2)]
    trainer_for(job, ".").fit(models[0])
    trainer = trainer_for(job, ".")
    sw.attach(trainer, run_dir=run_dir)
    trainer.fit(models[1])
    assert toy.same_weights(*models)
    first = sw.read_metrics(run_dir)[0]
    assert first["grad/norm"] == pytest.approx(expected_rows(job)[0]["grad/norm"])
    assert (first["grad/clipped"], first["grad/norm_after_clip"]) == (1, pytest.approx(0.1))


def test_clipping_by_value_leaves_grad_clipped_out(run_dir, said):
    trainer = trainer_for(Job(steps=2), ".", gradient_clip_algorithm="value")
    sw.attach(trainer, run_dir=run_dir)
    trainer.fit(model_for(Job()))
    assert (len(toy.series(run_dir, "grad/norm")), toy.series(run_dir, "grad/clipped")) == (2, {})
    assert len(said("grad/clipped is not logged")) == 1


def test_a_batch_that_the_module_skips_has_no_loss_and_no_norm(run_dir):
    class Choosy(Model):
        def training_step(self, batch, index):
            return None if index == 1 else super().training_step(batch, index)

    trainer = trainer_for(Job(steps=3), ".")
    sw.attach(trainer, run_dir=run_dir)
    trainer.fit(model_for(Job(), Choosy))
    assert (
        list(toy.series(run_dir, "train/loss")) == list(toy.series(run_dir, "grad/norm")) == [1, 3]
    )


def test_an_optimizer_that_steps_twice_on_a_batch_makes_one_step(run_dir, said):
    class Manual(Model):
        def __init__(self, dropout):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            for _ in range(2):
                self.manual_backward(super().training_step(batch, index))
                self.optimizers().step()
                self.optimizers().zero_grad()

    job = Job(clip=None)
    trainer = trainer_for(job, ".")
    sw.attach(trainer, run_dir=run_dir)
    trainer.fit(model_for(job, Manual))
    assert toy.values(run_dir, "train/samples") == [8, 16, 24]
    assert len(toy.values(run_dir, "grad/norm")) == len(toy.values(run_dir, "train/loss")) == 3
    assert said() == []


def test_a_strategy_that_is_not_tested_is_reported_at_attach(said):
    class Unknown(pl.strategies.Strategy):
        root_device, is_global_zero = torch.device("cpu"), True
        model_to_device = reduce = barrier = broadcast = all_gather = None

    trainer = trainer_for(Job(), ".", strategy=Unknown())
    with pytest.raises(sw.UnsupportedError, match="not tested with Unknown"):
        sw.attach(trainer, callbacks=[sw.LRMonitor()])


def test_watch_asks_for_the_library_that_has_prepared_its_objects(run_dir):
    for library, prepare in {
        "Accelerate": Accelerator(cpu=True).prepare,
        "Fabric": Fabric(accelerator="cpu").setup,
    }.items():
        model = toy.Regressor()
        with pytest.raises(sw.UnsupportedError, match=f"{library} has prepared .* Pass"):
            toy.watch(run_dir, *prepare(model, torch.optim.SGD(model.parameters())))
