"""One rank's own work among 8, 128 and 1,024 simulated ranks. The network's time is left out."""

import pickle
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import stepwatch as sw
from stepwatch.backends.torch import device
from stepwatch.backends.torch.ranks import TorchRanks
from stepwatch.backends.torch.state.staging import Staging

SIZES, ROUNDS, STEPS, MOST = (8, 128, 1024), 3, 1280, 2.0
TENSORS = 873
"""Those of Llama 8B with Adam's moments."""


class Network:
    """Answers as if every rank had sent what this one has, and keeps account of its own time."""

    def __init__(self):
        self.seconds, self.longest = 0.0, 0

    @contextmanager
    def untimed(self):
        started = time.thread_time()
        yield
        self.seconds += time.thread_time() - started

    def clock(self):
        return time.thread_time() - self.seconds

    @contextmanager
    def of(self, size, rank):
        all_reduce = TorchRanks._all_reduce

        def summing(ranks, numbers, held, own):
            sums = all_reduce(ranks, numbers, held, own)
            with self.untimed():
                shared, self.longest = len(sums) - size * len(own), max(self.longest, len(sums))
                sums[:shared] *= size
                sums[shared:] = sums[shared:][rank * len(own) :][: len(own)].repeat(size)
            return sums

        def gathering(everyones, own):
            with self.untimed():
                everyones.view(size, -1)[:] = own

        memory = dict.fromkeys([*device._CUDA_MEMORY, "alloc_retries"], 1e9)
        with ExitStack() as stack:
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
            stack.callback(dist.destroy_process_group)
            stack.enter_context(mock.patch.object(TorchRanks, "_all_reduce", summing))
            stack.enter_context(mock.patch.object(dist, "all_gather_single", gathering))
            stack.enter_context(mock.patch.object(device.TorchDevice, "memory", lambda _: memory))
            yield


def step_seconds(size):
    """Rank 0's, with the default callbacks and a GPU's memory figures, on one linear layer."""
    network, model, times = Network(), torch.nn.Linear(8, 8), []
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with (
        network.of(size, 0),
        tempfile.TemporaryDirectory() as folder,
        sw.Watch(model, optimizer, run_dir=folder, sinks=[]) as watch,
    ):
        for batch in watch.batches(list(torch.randn(STEPS, 32, 8))):
            watch.backward(model(batch).square().mean())
            watch.step()
            times.append(network.clock())
        network.longest = 0
        for batch in watch.batches(list(torch.randn(10, 32, 8))):
            watch.backward(model(batch).square().mean())
            watch.step()
        longest = network.longest
    return torch.tensor(times, dtype=torch.float64).diff().tolist(), longest


def planning_seconds(size):
    """Rank 1's, for the first save. It sends its plan to rank 0, and gets its share back."""
    network, sent = Network(), []

    def scatter(received, _):
        received[0] = pickle.loads(sent[0])

    with (
        network.of(size, 1),
        mock.patch.object(dist, "gather_object", lambda plan, _: sent.append(pickle.dumps(plan))),
        mock.patch.object(dist, "scatter_object_list", scatter),
    ):
        mesh = dist.init_device_mesh("cpu", (size,))
        shard = torch.empty(4096 // size, 4096)
        tensors = {str(n): DTensor.from_local(shard, mesh, [Shard(0)]) for n in range(TENSORS)}
        ranks = TorchRanks(torch.nn.Module(), torch.device("cpu"))
        ranks.on_rank_zero = lambda _: None
        staging, started = Staging(ranks), network.clock()
        staging._make_plans(tensors)
        assert len(staging._plan.items) == TENSORS
        return network.clock() - started


def main():
    torch.set_num_threads(1)
    steps, plans, longest = {size: [] for size in SIZES}, {size: [] for size in SIZES}, {}
    for size in SIZES * ROUNDS:
        seconds, longest[size] = step_seconds(size)
        steps[size] += seconds
        plans[size].append(planning_seconds(size))
    print(
        "| Ranks | Mean step | Median step | Ratio of means | Longest vector | Planning | Ratio |"
    )
    print("|---" * 7 + "|")
    for size in SIZES:
        mean, plan = statistics.fmean(steps[size]), statistics.median(plans[size])
        ratios = mean / statistics.fmean(steps[8]), plan / statistics.median(plans[8])
        print(
            f"| {size:,} | {1e3 * mean:.2f} ms | {1e3 * statistics.median(steps[size]):.2f} ms | "
            f"{ratios[0]:.2f} | {longest[size]:,} | {1e3 * plan:.0f} ms | {ratios[1]:.2f} |"
        )
    sys.exit(f"Missed the target of {MOST} times" if max(ratios) > MOST else 0)


if __name__ == "__main__":
    main()
