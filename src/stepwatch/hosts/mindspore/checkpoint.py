"""Saves a MindSpore checkpoint inside a stepwatch checkpoint, and resumes from it."""

import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from stepwatch.api.ranks import Ranks
from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.settings import changes
from stepwatch.checkpoint.source import Source
from stepwatch.hosts.common.attachment import Attachment
from stepwatch.hosts.mindspore import support
from stepwatch.utils.errors import CheckpointError

_ENTRY = "mindspore.ckpt"


def _rank_file(rank: int) -> str:
    return f"stepwatch-rank{rank}.json"


def _parameters(cell: Any) -> dict[str, Any]:
    """Key parameters by the names that `load_param_into_net` expects. A duplicate gets its path."""
    named: dict[str, Any] = {}
    for path, parameter in cell.parameters_and_names():
        named[path if parameter.name in named else parameter.name] = parameter
    return named


def _shapes(cell: Any) -> dict[str, list[int]]:
    return {name: list(each.shape) for name, each in _parameters(cell).items()}


def write_parameters(cell: Any, path: Path) -> None:
    entries = [{"name": name, "data": each} for name, each in _parameters(cell).items()]
    ms.save_checkpoint(entries, str(path))


class _Payload:
    """Every rank has the same weights, so rank 0 writes them while training waits."""

    is_copy = False

    def __init__(self, cell: Any, network: Any, rank: int, own: Mapping[str, Any]) -> None:
        self.about: Mapping[str, Any] = {
            "host": support.NAME,
            "entry": _ENTRY,
            "shapes": _shapes(cell),
        }
        self._cell, self._rank = cell, rank
        checks = [ops.isfinite(each).all() for each in network.trainable_params()]
        self._is_healthy = all(map(bool, checks))
        try:
            self._own = json.dumps(own)
        except TypeError as error:
            raise CheckpointError(f"in MindSpore, callback state must be JSON ({error})") from None

    def write(self, folder: Path, location: str) -> dict[str, Any]:
        if self._rank == 0:
            write_parameters(self._cell, folder / _ENTRY)
        (folder / _rank_file(self._rank)).write_text(self._own)
        return {"healthy": self._is_healthy, "files": [_rank_file(self._rank)]}

    def finish(self, folder: Path, notes: Sequence[Mapping[str, Any]]) -> None:
        if not (folder / _ENTRY).exists():
            raise FileNotFoundError(f"MindSpore returned without writing {_ENTRY}")


class Saving(Source):
    def __init__(self, cell: Any, network: Any, attachment: Attachment, rank: int) -> None:
        self._cell = cell
        self._network = network
        self._attachment = attachment
        self._rank = rank

    def capture(self, *, weights_only: bool) -> _Payload:
        kind, keys, *rest = np.random.get_state()
        own = {
            "run": self._attachment.state(self._attachment.running.clock.step),
            "python": random.getstate(),
            "numpy": [kind, np.asarray(keys).tolist(), *rest],
            "mindspore": ms.get_rng_state().asnumpy().tolist(),
        }
        return _Payload(
            self._network if weights_only else self._cell, self._network, self._rank, own
        )

    def weights_mark(self) -> object:
        return weights_mark(self._network)


def weights_mark(network: Any) -> object:
    sample = network.trainable_params()
    return [str(each.flatten()[:4]) for each in sample[:: max(1, len(sample) // 16)]]


def settings_of(cell: Any, dataset: Any, ranks: Ranks) -> dict[str, Any]:
    optimizer = getattr(cell, "optimizer", None)
    return {
        "optimizer": type(optimizer).__name__,
        **{name: float(each) for name, each in _rates(cell).items()},
        "batch_size": dataset.get_batch_size(),
        "batches_per_epoch": dataset.get_dataset_size() * ranks.world_size,
        "seed": ms.get_seed(),
        "world_size": ranks.world_size,
    }


def _rates(cell: Any) -> dict[str, Any]:
    """Return the fixed learning rates, which MindSpore keeps as parameters, by setting."""
    named = _parameters(cell).items()
    rates = [each for name, each in named if name.startswith("learning_rate") and not each.ndim]
    return {"lr" if len(rates) == 1 else f"lr/group{n}": each for n, each in enumerate(rates)}


def load(resume: Resume, cell: Any, ranks: Ranks, asked: Mapping[str, Any]) -> dict[str, Any]:
    """Restore the parameters and the RNG state, and return the run's state."""
    resume.check_optimizer(asked)
    resume.check_model(support.NAME, _shapes(cell))
    saved = ms.load_checkpoint(str(resume.entry))
    changed = changes(resume.manifest.settings, asked)
    new_rates = [each for name, each in _rates(cell).items() if name in changed]
    for name, parameter in _parameters(cell).items():
        # Assign in place. After `set_data` with a view, operators no longer update the parameter.
        if not any(parameter is each for each in new_rates):
            ops.assign(parameter, saved[name].reshape(parameter.shape))
    is_new = ranks.rank >= resume.manifest.world_size
    own = json.loads((resume.folder / _rank_file(0 if is_new else ranks.rank)).read_bytes())
    if not is_new:
        version, words, gauss = own["python"]
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(tuple(own["numpy"]))
        ms.set_rng_state(ms.Tensor(own["mindspore"], ms.uint8))
    return dict(own["run"])
