"""The monitors' scenarios on two ranks. They run in the launch that every host has anyway."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist

import stepwatch as sw
from tests.monitors.truth import Truth, everything, ours
from tests.support.callbacks import Heard
from tests.support.hosts.job import Job
from tests.support.toy import digest, norm64


def state(host, parallel, accumulate, run_dir):
    job, truth, heard = Job(steps=4, accumulate=accumulate, parallel=parallel), Truth(), Heard()
    monitors = [sw.TrainingStateMonitor(everything(), 2), sw.ActivationMonitor(2)]
    model = host.run(job, run_dir, callbacks=[*monitors, truth, heard]).model
    plain = host.run(job, f"{run_dir}-plain").model
    return {
        "local": truth.local,
        "shared": truth.shared,
        "heard": heard.rows,
        "is_same": digest(model) == digest(plain),
    }


def packets(host, run_dir):
    """The size of each step's collective, when many keys are logged in the first step only."""

    class Sizes(sw.Callback):
        def on_epoch_start(self, run):
            if run.clock.epoch:
                return
            add_up = run.host.ranks.start_sum
            run.host.ranks.start_sum = lambda *parts: sizes.append(len(parts[0])) or add_up(*parts)

        def on_step_end(self, run):
            if run.step == 1:
                run.log({f"rare/{index}": index + run.rank for index in range(1000)}, reduce="max")

    sizes = []
    host.run(Job(steps=25, parallel="ddp"), run_dir, callbacks=[Sizes()])
    return sizes


def label_shares(run_dir):
    """Hugging Face weights each rank by its labels, of which rank 1 has more."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from tests.support.hosts.huggingface import trainer_for

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes))
    ids = torch.randint(11, (8, 6))
    labels = ids.masked_fill((torch.arange(8) < 4)[:, None] & (torch.arange(6) > 2), -100)
    own = slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4)
    twin = copy.deepcopy(model).double()
    (loss := twin(ids[own], labels=labels[own]).loss).backward()

    job = Job(steps=1, parallel="ddp")
    job.train_data = lambda: [
        {"input_ids": i, "labels": j} for i, j in zip(ids, labels, strict=True)
    ]
    trainer = trainer_for(job, f"{run_dir}-out", model)
    sw.attach(trainer, run_dir=run_dir, callbacks=[sw.TrainingStateMonitor(everything())], sinks=[])
    trainer.train()
    return [loss.item(), norm64(each.grad for each in twin.parameters())]


def check(run_dir, results):
    first, second = results
    assert first["is_same"] and second["is_same"]
    assert first["heard"] == second["heard"]
    assert first["local"]["2"]["local_loss"] != pytest.approx(second["local"]["2"]["local_loss"])
    rows = [{row["step"]: row for row in sw.read_metrics(run_dir, rank=rank)} for rank in (0, 1)]
    assert list(rows[1]) == [2, 4]
    for step in (2, 4):
        expected = first["local"][str(step)] | first["shared"][str(step)]
        assert ours(rows[0][step]) == pytest.approx(expected, rel=1e-4)
        assert ours(rows[1][step]) == pytest.approx(second["local"][str(step)], rel=1e-4)
        assert 0 < rows[0][step]["activation_rms/up"] < rows[0][step]["activation_max/up"]


def scenarios(host):
    more = {"packets": partial(packets, host)}
    if host.__name__.endswith("huggingface"):
        more["label_shares"] = label_shares
    return more | {
        f"state-{parallel}-{accumulate}": partial(state, host, parallel, accumulate)
        for parallel in ("ddp", "fsdp2")
        for accumulate in (1, 2)
    }
