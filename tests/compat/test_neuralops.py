import os
import re
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stepwatch as sw
from stepwatch.backends.torch import backend, device
from stepwatch.compat import neuralops
from tests.compat.helpers import assert_rebuilds, defaults_of
from tests.compression.test_monitors import SVDLinearLayer
from tests.gpu.helpers import At
from tests.support import toy
from tests.support.hosts.huggingface import Model, trainer_for
from tests.support.hosts.job import Job
from tests.support.hosts.reference import expected_rows

SIGNATURES = {
    "GradientNormCallback": [("log_every_n_steps", 100)],
    "MemoryCallback": [],
    "PreemptionCallback": [("preempt_flag_dir", "/tmp/preempt_flags"), ("job_id", None)],
    "SVDAttentionCallback": [("log_attention_stats", True)],
    "TimeCallback": [],
}


def train(run_dir, *callbacks, job=None, model=None, **arguments):
    trainer = trainer_for(job or Job(log_every=2), "out", model, **arguments)
    sw.attach(trainer, run_dir=run_dir, callbacks=callbacks)
    trainer.train()
    return trainer


def history(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


@pytest.mark.parametrize("name", neuralops.__all__)
def test_arguments_and_defaults_are_the_old_ones(name):
    assert defaults_of(getattr(neuralops, name)) == SIGNATURES[name]
    assert_rebuilds(getattr(neuralops, name)())


def test_the_printed_norm_is_the_one_before_clipping(run_dir, capsys):
    job = Job(accumulate=2, clip=0.01)
    train(run_dir, neuralops.GradientNormCallback(log_every_n_steps=3), job=job)
    norms = [row["grad/norm"] for row in expected_rows(job)]
    printed = re.findall(r"^Step (\d+): grad norm = (\d+\.\d{4})$", capsys.readouterr().out, re.M)
    assert {int(step): float(norm) for step, norm in printed} == pytest.approx(
        {3: norms[2], 6: norms[5]}, abs=1e-4
    )
    assert toy.values(run_dir, "grad/norm") == pytest.approx(norms, rel=1e-5)


def test_memory_is_in_mib_and_reaches_the_history_and_tensorboard(run_dir, allocator):
    trainer = train(run_dir, neuralops.MemoryCallback(), report_to=["tensorboard"])
    assert history(trainer, "gpu_memory_allocated") == {2: 3, 4: 3, 6: 3}
    assert history(trainer, "gpu_memory_reserved") == {2: 8, 4: 8, 6: 8}
    (events,) = Path("out").rglob("*tfevents*")
    board = EventAccumulator(str(events)).Reload()
    assert [each.value for each in board.Scalars("train/gpu_memory_reserved")] == [8] * 3


def test_memory_on_mps_and_on_a_cpu(run_dir, monkeypatch):
    train(run_dir, neuralops.MemoryCallback())
    assert [key for key in sw.read_metrics(run_dir)[0] if "memory" in key] == ["memory/rss_bytes"]
    monkeypatch.setattr(backend, "TorchDevice", lambda _: device.TorchDevice([torch.device("mps")]))
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 5 * 2**19)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 2**30)
    trainer = train(run_dir, neuralops.MemoryCallback())
    assert (history(trainer, "mps_memory")[2], history(trainer, "gpu_memory_allocated")) == (
        2.5,
        {},
    )


def test_elapsed_time_goes_on_after_a_resume(run_dir, fake_time):
    class Slow(sw.Callback):
        def on_batch_start(self, run, batch):
            fake_time.sleep(10)

    for steps in (2, 4):
        callbacks = neuralops.TimeCallback(), Slow(), sw.CheckpointSaver()
        trainer = train(run_dir, *callbacks, job=Job(steps, log_every=2))
    assert history(trainer, "elapsed_time") == {2: 20, 4: 40}


@pytest.mark.parametrize("job_id", [0, "4711"])
def test_a_flag_saves_and_stops_and_does_not_stop_the_next_start(run_dir, job_id):
    Path("flags").mkdir()
    flag, job = Path("flags", str(job_id)), Job(dropout=0.2)
    raise_flag = At(3, lambda _: (flag.touch(), time.sleep(0.2)))
    first = train(run_dir, raise_flag, neuralops.PreemptionCallback("flags", job_id), job=job)
    assert (first.state.global_step, toy.checkpoints(run_dir)) == (3, ["ep0-ba3"])
    second = train(run_dir, neuralops.PreemptionCallback("flags", job_id), job=job)
    assert flag.exists()
    assert toy.same_weights(second.model, train(run_dir.with_name("unbroken"), job=job).model)


def test_without_a_job_id_it_says_so(run_dir, said, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert train(run_dir, neuralops.PreemptionCallback()).state.global_step == 6
    assert said("has no job_id")


def test_in_the_shared_folder_another_users_flag_does_not_count():
    def owned_by(user):
        return os.stat_result((0, 0, 0, 0, user, 0, 0, 0, 0, 0))

    shared, private = (
        neuralops.PreemptionCallback(job_id=1),
        neuralops.PreemptionCallback("mine", 1),
    )
    assert [shared._is_flag(owned_by(user)) for user in (os.getuid(), 54321)] == [True, False]
    assert private._is_flag(owned_by(54321))


@pytest.mark.parametrize("is_on", [True, False])
def test_each_parameter_counts_once_in_the_share_of_factorised_layers(run_dir, is_on):
    model = Model()
    model.nested = torch.nn.Sequential(torch.nn.Sequential(SVDLinearLayer()), SVDLinearLayer(True))
    model.nested.requires_grad_(False)
    trainer = train(run_dir, neuralops.SVDAttentionCallback(is_on), model=model)
    inside, outside = 2 * (30 + 120 + 80), 88 + 128 + 16 + 128 + 8 + 1
    steps = [2, 4, 6] * is_on
    assert history(trainer, "svd_layers") == dict.fromkeys(steps, 2)
    share = dict.fromkeys(steps, inside / (inside + outside))
    assert history(trainer, "compression_ratio") == pytest.approx(share)
