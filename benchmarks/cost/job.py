"""One measurement, in a process of its own: `OUT DEVICE STEPS CASE ARGUMENT`."""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.cost import loops, observed
from benchmarks.cost.turns import take_turns
from stepwatch.demo.model import VOCABULARY, ByteTransformer

SIZES = {"147 tensors": (12, 128), "1,467 tensors": (122, 128), "124M parameters": (12, 924)}


def transformer_and_batches(device, layers=12, width=128, count=200):
    text = torch.randint(VOCABULARY, (count, 4, 33), device=device)
    model = ByteTransformer(layers=layers, width=width, context=32).to(device)
    return model, [(each[:, :-1], each[:, 1:]) for each in text]


def adam(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def transformer(host, device, steps):
    model, batches = transformer_and_batches(device)
    return take_turns(
        loops.HOSTS[host](model, adam(model), device), batches, steps=steps, device=device
    )


def defaults(host, device, steps, monitors="defaults", **options):
    """With almost no warm-up, so that the checks of the first steps are timed too."""
    model, batches = transformer_and_batches(device, count=steps + 20)
    build = (loops.HOSTS | {"observe": observed.observe, "run": observed.run})[host]
    bare = build(model, adam(model), device, **options)["bare"]
    contenders = {"bare": bare, "stepwatch": partial(bare, monitors=monitors), "bare again": bare}
    return take_turns(contenders, batches, steps=steps, device=device, warm_up=5)


def unclipped(host, device, steps):
    return defaults(host, device, steps, clip=None)


def reruns(host, device, steps):
    return defaults(host, device, steps, "reruns")


class MLP(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, inputs, labels):
        return nn.functional.cross_entropy(super().forward(inputs), labels)


def mlp(host, device, steps, by_part=False):
    model = MLP().to(device)
    batches = [
        (torch.randn(32, 64).to(device), torch.randint(10, (32,)).to(device)) for _ in range(200)
    ]
    contenders = loops.HOSTS[host](model, adam(model), device)
    if by_part:
        contenders = loops.one_more_each(contenders["bare"])
    return take_turns(contenders, batches, steps=steps, steps_a_turn=25, device=device)


def parts(host, device, steps):
    return mlp(host, device, steps, by_part=True)


def size(name, device, steps):
    """With no forward pass and no update, whose noise would drown the difference."""
    model, batches = transformer_and_batches(device, *SIZES[name])
    gradients = [torch.randn_like(each) for each in model.parameters()]
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient
    model.forward = lambda *_: torch.ones((), device=device, requires_grad=True)
    optimizer = adam(model)
    optimizer.step = optimizer.zero_grad = lambda *_, **__: None

    def read(batches):
        for _ in batches:
            torch._foreach_norm(gradients)

    contenders = {"one read": read}
    for label, clip in (("clipping", loops.CLIP), ("not clipping", None)):
        pair = loops.loop(model, optimizer, device, clip=clip, peers=None)
        contenders |= {f"{kind}, {label}": pair[kind] for kind in ("bare", "stepwatch")}
    result = take_turns(contenders, batches, steps=steps, device=device)
    return result | {"background_s": result["background_s"] / 2}


def ranks(layout, device, steps):
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    model, batches = transformer_and_batches(device)
    if layout == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)

    def begun():
        return sum(
            each._get_sequence_number_for_group() for each in dist.distributed_c10d._world.pg_map
        )

    numbers = torch.zeros(64, dtype=torch.float64, device=device)  # About as many as ours.

    def agree(_):
        dist.all_reduce(numbers)
        numbers.tolist()

    contenders = loops.loop(
        model, adam(model), device, peers="one all-reduce, and no more", do=agree
    )
    result = take_turns(contenders, batches, steps=steps, device=device, count=begun)
    dist.destroy_process_group()
    return result


if __name__ == "__main__":
    out, device_type, steps, case, argument = sys.argv[1:]
    device = torch.device(device_type)
    if device_type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cases = transformer, defaults, unclipped, reruns, mlp, parts, size, ranks
    measure = {each.__name__: each for each in cases}[case]
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        measured = measure(argument, device, int(steps))
    if os.environ.get("RANK", "0") == "0":
        Path(out).write_text(json.dumps(measured))
