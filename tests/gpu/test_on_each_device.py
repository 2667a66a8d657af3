"""The steps of `make gpu-check` that also run on a CPU, so that they cannot rot."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stepwatch as sw
from stepwatch.backends.torch.ranks import TorchRanks
from tests.gpu.helpers import one_rank
from tests.support import toy, waits

STEPS, BAD_STEP = 80, 70
pytestmark = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)


@pytest.fixture(autouse=True)
def as_on_a_gpu():
    with waits.running_ahead():
        yield


def build(device, layout="plain", *, is_bad=True):
    model = toy.Regressor(dropout=0.1).to(device)
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp2":
        fully_shard(model, mesh=init_device_mesh(device, (1,)))
    elif layout == "compiled":
        model = torch.compile(model, backend="inductor" if device == "cuda" else "aot_eager")
    data = [(x.to(device), y.to(device)) for x, y in toy.batches(STEPS + 1)]
    data[BAD_STEP - 1][0][0] = math.nan if is_bad else 0
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, fused=True), data


def digest(model):
    return toy.digest([getattr(each, "_local_tensor", each).cpu() for each in model.parameters()])


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        *(("plain", each) for each in (None, torch.bfloat16, torch.float16)),
        *((each, None) for each in ("ddp", "fsdp2", "compiled")),
    ],
)
def test_the_weights_are_those_of_a_loop_that_skips_the_bad_step_by_hand(
    device, layout, dtype, run_dir
):
    def scaler():
        return torch.amp.GradScaler(device, init_scale=8.0, enabled=dtype is torch.float16)

    def loss_of(model, batch):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            return model(*batch)

    with one_rank(device) if layout in ("ddp", "fsdp2") else contextlib.nullcontext():
        (bare, optimizer, data), by_hand, norms = build(device, layout), scaler(), {}
        for step, batch in enumerate(data[:STEPS], start=1):
            by_hand.scale(loss_of(bare, batch)).backward()
            if step != BAD_STEP:
                by_hand.unscale_(optimizer)
                norms[step] = float(nn.utils.clip_grad_norm_(bare.parameters(), 1.0))
                by_hand.step(optimizer)
                by_hand.update()
            optimizer.zero_grad()

        model, optimizer, data = build(device, layout)
        with toy.watch(run_dir, model, optimizer, scaler=scaler(), clip_norm=1.0)[1] as watch:
            for batch in watch.batches(data, steps=STEPS):
                watch.backward(loss_of(model, batch))
                watch.step()
        assert digest(model) == digest(bare)
    logged = toy.series(run_dir, "grad/norm")
    assert math.isnan(logged.pop(BAD_STEP)) and logged == pytest.approx(norms, rel=1e-5)
    assert [(each["step"], each["kind"]) for each in sw.read_incidents(run_dir)] == [
        (BAD_STEP, "nonfinite")
    ]


@pytest.mark.parametrize("layout", ["plain", "fsdp2"])
def test_a_resume_is_exact(device, layout, tmp_path):
    def train(name, steps):
        model, optimizer, data = build(device, layout)
        options = {"model": model, "optimizer": optimizer, "data": data}
        toy.train(tmp_path / name, steps, callbacks=[sw.CheckpointSaver()], **options)
        return digest(model)

    with one_rank(device):
        train("resumed", 5)
        assert train("resumed", STEPS) == train("unbroken", STEPS)
    assert toy.manifest(tmp_path / "resumed")["starts"][1]["resume"]["state"] == "verified"


def test_each_collective_works_on_this_backend(device):
    with one_rank(device):
        ranks, held = TorchRanks(nn.Module(), torch.device(device)), torch.ones(2, device=device)
        assert ranks.start_sum([3.0], [held, 4.0], [held[0], 5.0])[1]() == [3, 1, 1, 4, 1, 5]
        assert ranks.start_max([2.0])() == [2]
        assert [ranks.gather_bytes(b"x" * n) for n in (1, 99)] == [{0: b"x"}, {0: b"x" * 99}]


def test_the_hugging_face_trainer_is_watched_and_left_unchanged(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    from accelerate.state import AcceleratorState

    def train(is_watched):
        AcceleratorState._reset_state(reset_partial_state=True)
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
        config._attn_implementation = "eager"  # The fused kernels add in no fixed order.
        data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8 * STEPS, 6))]
        arguments = {"max_steps": STEPS, "use_cpu": device == "cpu", "report_to": []}
        arguments |= {"save_strategy": "no", "optim": "adamw_torch_fused", "logging_steps": STEPS}
        trainer = transformers.Trainer(
            transformers.LlamaForCausalLM(config),
            transformers.TrainingArguments(str(tmp_path), **arguments),
            train_dataset=data,
        )
        if is_watched:
            sw.attach(trainer, run_dir=tmp_path / "run", sinks=[])
        return trainer.train().training_loss, digest(trainer.model)

    (loss, weights), (_, watched) = train(False), train(True)
    assert watched == weights
    assert sum(toy.values(tmp_path / "run", "train/loss")) == pytest.approx(STEPS * loss, rel=1e-5)
