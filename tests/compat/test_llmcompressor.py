import math

import torch

import stepwatch as sw
from stepwatch.compat.llmcompressor import DisableHalfPrecisionCallback, TrainingLoopCallbacks
from tests.compression.helpers import zeros
from tests.gpu.helpers import At
from tests.support.hosts.huggingface import trainer_for
from tests.support.hosts.job import Job

RECIPE = """
pruning_stage:
  pruning_modifiers:
    MagnitudePruningModifier:
      targets: ["up.weight"]
      init_sparsity: 0.0
      final_sparsity: 0.5
      start: 0
      end: 1
"""


def test_it_binds_to_the_runs_compression_whose_schedule_moves(run_dir, said):
    trainer = trainer_for(Job(accumulate=2), "out")
    loop, compression = TrainingLoopCallbacks(trainer, "more", other=1), sw.Compression(RECIPE)
    sw.attach(trainer, run_dir=run_dir, callbacks=[loop, compression])
    trainer.train()
    assert (loop.trainer, loop.compression, said()) == (trainer, compression, [])
    assert zeros(trainer.model.up.weight) == 64


def test_it_says_when_there_is_none(run_dir, said):
    trainer = trainer_for(Job(steps=1), "out")
    sw.attach(trainer, run_dir=run_dir, callbacks=[loop := TrainingLoopCallbacks(trainer)])
    trainer.train()
    assert loop.compression is None and len(said("finds no Compression")) == 1


def test_half_precision_goes_off_when_quantization_starts(run_dir):
    trainer, dtypes, active = trainer_for(Job(precision="bf16"), "out"), [], []
    switch = DisableHalfPrecisionCallback(trainer)
    assert (switch.on_begin_called, switch.quant_start_epoch) == (False, math.inf)
    assert not switch.qat_active()

    trainer.model.drop.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    looks = [At(step, lambda _: active.append(switch.qat_active())) for step in (3, 4)]
    compression = sw.Compression(sw.QuantizationModifier(start=3))
    sw.attach(trainer, run_dir=run_dir, callbacks=[switch, compression, *looks])
    trainer.train()
    assert dtypes == [torch.bfloat16] * 3 + [torch.float32] * 3
    assert (switch.on_begin_called, switch.quant_start_epoch, active) == (True, 0.75, [False, True])
