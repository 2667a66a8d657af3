import json
import warnings
from pathlib import Path

import composer
import pytest
import torch
from torchmetrics import MeanMetric

import stepwatch as sw
from stepwatch.compat import composer as compat
from stepwatch.config.loading import load_config
from tests.compat.helpers import assert_rebuilds, defaults_of
from tests.monitors.test_mlperf import complies, logged
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.hosts import HOSTS
from tests.support.hosts.composer import Model, run, trainer_for
from tests.support.hosts.job import Job
from tests.support.hosts.reference import expected_rows

pytestmark = pytest.mark.composer

SIGNATURES = {
    compat.GradMonitorHparams: {"log_layer_grad_norms": False},
    compat.LRMonitorHparams: {},
    compat.MemoryMonitorHparams: {},
    compat.SpeedMonitorHparams: {"window_size": 100},
    compat.CheckpointSaverHparams: {
        "save_folder": "{run_name}/checkpoints",
        "filename": "ep{epoch}-ba{batch}-rank{rank}",
        "artifact_name": "{run_name}/checkpoints/ep{epoch}-ba{batch}-rank{rank}",
        "latest_filename": "latest-rank{rank}",
        "overwrite": False,
        "weights_only": False,
        "save_interval": "1ep",
        "num_checkpoints_to_keep": -1,
    },
    compat.MLPerfCallbackHparams: {"root_folder": ..., "index": ..., "benchmark": "resnet"}
    | {"target": 0.759, "division": "open", "metric_name": "Accuracy", "metric_label": "eval"}
    | {"submitter": "unnamed", "system_name": None, "status": "onprem", "cache_clear_cmd": None}
    | {"host_processors_per_node": None},
}


def built(*hparams):
    return [each.initialize_object() for each in hparams]


def saved():
    return sorted(path.name for path in Path("job/checkpoints").glob("[!.]*"))


@pytest.mark.parametrize("cls", SIGNATURES)
def test_arguments_and_defaults_are_the_old_ones(cls):
    assert defaults_of(cls) == list(SIGNATURES[cls].items())
    hparams = cls(*["org", 0][: list(SIGNATURES[cls].values()).count(...)])
    assert isinstance(hparams, compat.CallbackHparams)
    assert_rebuilds(hparams.initialize_object())


def test_the_base_is_abstract_and_a_users_subclass_works():
    class Mine(compat.CallbackHparams):
        every: int = 2

        def initialize_object(self):
            return sw.GradMonitor(every=self.every)

    with pytest.raises(TypeError, match="abstract"):
        compat.CallbackHparams()
    assert Mine(3).initialize_object().every.spec() == 3


def test_hparams_that_were_not_built_are_told_so(run_dir):
    with pytest.raises(sw.ConfigError, match=r"LRMonitorHparams.initialize_object\(\)"):
        run(Job(), run_dir, callbacks=[compat.LRMonitorHparams()])


def test_norms_come_before_clipping_and_the_rate_is_the_one_used(run_dir):
    job = Job(accumulate=2, clip=0.01)
    run(job, run_dir, callbacks=built(compat.GradMonitorHparams(True), compat.LRMonitorHparams()))
    for row, expected in zip(sw.read_metrics(run_dir), expected_rows(job), strict=True):
        old = {"grad_l2_norm/step": expected["grad/norm"], "lr-AdamW/group0": expected["lr/group0"]}
        old |= {
            f"layer_grad_l2_norm/{k[10:]}": v for k, v in expected.items() if k[:10] == "grad_norm/"
        }
        assert {k: v for k, v in row.items() if "l2_norm" in k or k[:3] == "lr-"} == pytest.approx(
            old, rel=1e-4
        )


def test_two_optimizers_of_a_class_do_not_collide(run_dir):
    model = toy.Regressor()
    first, *rest = model.parameters()
    groups = [{"params": rest[:1]}, {"params": rest[1:], "lr": 0.3}]
    optimizers = [torch.optim.SGD([first], 0.1), torch.optim.SGD(groups, 0.2)]
    _, watch = toy.watch(run_dir, model, optimizers, callbacks=built(compat.LRMonitorHparams()))
    with watch:
        watch.backward(model(*toy.batches(1)[0]))
        watch.step()
    rates = {k: v for k, v in sw.read_metrics(run_dir)[0].items() if k.startswith("lr-")}
    assert rates == {"lr-SGD/group0": 0.1, "lr-SGD-2/group0": 0.2, "lr-SGD-2/group1": 0.3}


def test_throughput_spans_short_epochs_and_a_resume_and_leaves_out_evaluation(run_dir, fake_time):
    class Slow(sw.Callback):
        def on_batch_start(self, run, batch):
            fake_time.sleep((1 if run.step <= 4 else 2) if run.stage == "train" else 100)

    for steps in (2, 8):
        callbacks = [*built(compat.SpeedMonitorHparams(3)), Slow(), sw.CheckpointSaver()]
        run(Job(steps, evaluate_every=3), run_dir, callbacks=callbacks)
    assert toy.values(run_dir, "throughput/step") == pytest.approx([8, 8, 8, 8, 16 / 3, 4.8, 4, 4])
    assert toy.series(run_dir, "throughput/epoch") == {4: 8, 8: 4}
    assert toy.values(run_dir, "wall_clock_train") == [1, 2, 3, 4, 6, 8, 10, 12]


def test_allocated_memory_is_current_use(run_dir, allocator):
    run(Job(steps=1), run_dir, callbacks=built(compat.MemoryMonitorHparams()))
    sizes = {"allocated_mem": 3, "reserved_mem": 8, "active_mem": 4, "inactive_mem": 1}
    counts = {"alloc_requests": 70, "free_requests": 60, "alloc_retries": 2}
    expected = {name: size * 2**20 for name, size in sizes.items()} | counts
    (row,) = sw.read_metrics(run_dir)
    assert {name: row[f"memory/{name}"] for name in expected} == expected


def test_the_saver_has_the_old_names_counts_epochs_and_prunes_across_a_resume(run_dir):
    job, hparams = Job(20, dropout=0.2), {"save_interval": 2, "num_checkpoints_to_keep": 2}
    for more in ([Ask("stop", 10)], []):
        callbacks = [*built(compat.CheckpointSaverHparams(**hparams)), *more]
        model = run(job, run_dir, run_name="job", callbacks=callbacks).model
    assert saved() == ["ep4-ba16-rank0", "ep5-ba20-rank0", "latest-rank0"]
    assert toy.same_weights(model, run(job, "unbroken", attach=False).model)
    loaded = trainer_for(job, load_path="job/checkpoints/latest-rank0/composer.pt")
    assert toy.same_weights(loaded.state.model, model)


def at_three_and_each_second_epoch(state, event):
    at_three_and_each_second_epoch.asked.append((state, event))
    if event == composer.Event.EPOCH_CHECKPOINT:
        return state.timestamp.epoch.value % 2 == 0
    return event.name == "BATCH_CHECKPOINT" and state.timestamp.sample == "24sp"


@pytest.mark.parametrize("name", ["loop", "composer"])
def test_a_function_gets_the_state_and_the_event(run_dir, name):
    asked = at_three_and_each_second_epoch.asked = []
    hparams = compat.CheckpointSaverHparams(
        save_interval=f"{__name__}:at_three_and_each_second_epoch"
    )
    with warnings.catch_warnings(action="ignore"):
        HOSTS[name].run(Job(steps=9), run_dir, run_name="job", callbacks=built(hparams))
    assert saved() == ["ep0-ba3-rank0", "ep2-ba8-rank0", "ep2-ba9-rank0", "latest-rank0"]
    assert [event.name[0] for _, event in asked] == [*"BBBBEBBBBEB"]
    assert isinstance(asked[0][0], composer.State) == (name == "composer")


class Scored(Model):
    """Its scores are given, one for each evaluation or training batch."""

    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def get_metrics(self, is_train=False):
        return {"Accuracy": MeanMetric()}

    def update_metric(self, batch, outputs, metric):
        state = self.logger._state
        is_training = state.dataloader_label == "train"
        metric.update(
            self.scores[
                state.timestamp.batch.value if is_training else state.timestamp.epoch.value - 1
            ]
        )


def test_mlperf_complies_whether_or_not_the_target_is_reached(tmp_path):
    for index, scores in enumerate([[0.5, 0.75, 0.8], [0.1, 0.2, 0.3]]):
        hparams = compat.MLPerfCallbackHparams(
            "org", index, target=0.75, host_processors_per_node=2
        )
        job = Job(12, evaluate_every=4)
        run(job, tmp_path / str(index), model=Scored(scores * 4), callbacks=built(hparams))
        assert complies(index)
        assert logged("eval_accuracy", index=index) == pytest.approx(scores[: 2 + index])
        assert logged("run_stop", "status", index) == [["success"], ["aborted"]][index]
    (system,) = Path("org/systems").glob("1x*_composer.json")
    assert json.loads(system.read_text())["host_processors_per_node"] == "2"


@pytest.mark.parametrize(
    ("stopper", "last"),
    [
        ("early_stopper: {monitor: Accuracy, dataloader_label: eval}", 16),
        ("early_stopper: {monitor: Accuracy, dataloader_label: eval, patience: 3ba}", 12),
        ("early_stopper: {monitor: Accuracy, dataloader_label: eval, comp: lt, patience: 0}", 8),
        ("threshold_stopper: {monitor: Accuracy, dataloader_label: eval, threshold: 0.8}", 8),
        # Training metrics arrive with the next flush or evaluation.
        ("threshold_stopper: {monitor: Accuracy, dataloader_label: train, threshold: 0.8}", 20),
        (
            "threshold_stopper: {monitor: Accuracy, dataloader_label: train, threshold: 0.8, "
            "stop_on_batch: true}",
            4,
        ),
    ],
)
def test_the_stoppers_of_a_yaml_file(run_dir, stopper, last):
    Path("train.yaml").write_text(f"callbacks:\n  {stopper}\n")
    model = Scored([0.5, 0.9, *[0.1] * 17, 0.9, *[0.1] * 10])
    run(Job(24, evaluate_every=4), run_dir, model=model, config="train.yaml")
    assert toy.manifest(run_dir)["starts"][0]["end_step"] == last
    assert_rebuilds(load_config("train.yaml").callbacks[0])


def test_a_whole_yaml_file_runs(run_dir):
    run(Job(), run_dir, run_name="job", config=Path(__file__).with_name("composer.yaml"))
    row = sw.read_metrics(run_dir)[3]
    assert row["grad_l2_norm/step"] == pytest.approx(expected_rows(Job())[3]["grad/norm"], rel=1e-5)
    assert {"throughput/epoch", "lr-AdamW/group0", "layer_grad_l2_norm/gain"} < row.keys()
    assert saved() == ["ep1-ba4-rank0", "ep1-ba6-rank0", "latest-rank0"]
