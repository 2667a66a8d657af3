"""Puts the MindSpore parts together into a host."""

from typing import Any

from stepwatch.core.host import Checkpoints, Host
from stepwatch.hosts.mindspore import internals, support
from stepwatch.hosts.mindspore.arrays import MindSporeArrays
from stepwatch.hosts.mindspore.device import MindSporeDevice
from stepwatch.hosts.mindspore.gradients import MindSporeStatistics, Probe
from stepwatch.hosts.mindspore.inspector import MindSporeInspector
from stepwatch.hosts.mindspore.learning_rates import MindSporeLearningRates
from stepwatch.hosts.mindspore.ranks import MindSporeRanks


def make_host(
    model: Any,
    ranks: MindSporeRanks,
    *,
    probe: Probe | None = None,
    checkpoints: Checkpoints | None = None,
) -> Host:
    cell, network = internals.training_network(model), internals.users_network(model)
    lacks, optimizer = support.lacks(cell), getattr(cell, "optimizer", None)
    if network is cell:
        network = getattr(cell, "network", cell)
    statistics = MindSporeStatistics(cell, probe) if probe else None
    return Host(
        name=support.NAME,
        trainer=model,
        model=network,
        optimizers=[] if optimizer is None else [optimizer],
        arrays=MindSporeArrays(),
        ranks=ranks,
        device=MindSporeDevice(),
        statistics=statistics,
        inspector=MindSporeInspector(network, optimizer, statistics) if statistics else None,
        learning_rates=None if optimizer is None else MindSporeLearningRates(optimizer),
        checkpoints=checkpoints,
        lacks=lacks,
        evaluates_between_starts=True,
        packages=("mindspore",),
    )
