"""Weights that a run uses in place of those that it trains: an average, or schedule-free ones.

They go into a file of their own beside the training state, which a resume still needs as it was.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.api.callback import Callback, ResultsNeeded
from stepwatch.api.run import Run
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.state import plain_data
from stepwatch.backends.torch.state.digests import digest, has_values, is_plain, sampled
from stepwatch.backends.torch.state.live_state import BUFFER, PARAMETER, LiveState
from stepwatch.backends.torch.state.repair import copy_into, match_pruning
from stepwatch.utils.errors import CheckpointError


def copy_weights(model: nn.Module, warn: Callable[[str], None]) -> Callable[[Path], None] | None:
    """Copy the trainable weights and the buffers, and return a function that writes the copy."""
    tensors = {k: v for k, v in _by_key(model).items() if v.requires_grad or not _is_weight(v)}
    if any(wrappers.is_dtensor(each) or not is_plain(each) for each in tensors.values()):
        warn(
            "an evaluation or the end of training replaced the weights, but stepwatch cannot keep "
            "a second set of sharded or quantized weights. Checkpoints hold the training weights."
        )
        return None
    copies = {key: each.detach().to("cpu", copy=True) for key, each in tensors.items()}

    def write(path: Path) -> None:
        digests = {key: digest(each) for key, each in copies.items()}
        torch.save({"tensors": copies, "digests": digests}, path)

    return write


def read_weights(path: Path) -> dict[str, Tensor]:
    """The manifest does not cover the file, so it has its own checksums."""
    stored = plain_data.read(path)
    if {key: digest(each) for key, each in stored["tensors"].items()} != stored["digests"]:
        raise CheckpointError(f"{path} is damaged: it has a wrong checksum")
    return dict(stored["tensors"])


def load_weights(model: nn.Module, path: Path) -> None:
    stored = read_weights(path)
    match_pruning(model, stored)
    for key, tensor in _by_key(model).items():
        is_same = key not in stored or digest(tensor) == digest(stored[key])
        if not is_same and tensor.shape == stored[key].shape:
            copy_into(tensor, stored[key])


def _by_key(model: nn.Module) -> dict[str, Tensor]:
    tensors = LiveState(model, []).tensors
    return {name.removeprefix(PARAMETER).removeprefix(BUFFER): v for name, v in tensors.items()}


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


class ScoredWeights(Callback):
    """Copies the weights during an evaluation, if they are not those that the step left."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._probe: Tensor | None = None
        self._trained: Tensor | None = None
        self._scored: tuple[Tensor, Callable[[Path], None] | None] | None = None

    def on_step_end(self, run: Run) -> None:
        if run.rank == 0:
            self._trained, self._scored = self._sample(), None

    def on_batch_start(self, run: Run, batch: Any) -> None:
        self.look(run)

    def results_needed(self, run: Run) -> ResultsNeeded:
        return "never"

    def look(self, run: Run) -> None:
        if run.stage == "validation" and self._trained is not None:
            now = self._sample()
            if now is not None and not _is_same(now, self._trained):
                self._trained, self._scored = None, (now, copy_weights(self._model, run.warn))

    def writer(self) -> Callable[[Path], None] | None:
        """`None` if the scored weights are the live ones, which a checkpoint has anyway."""
        if self._scored is None or _is_same(self._scored[0], self._sample()):
            return None
        return self._scored[1]

    def _sample(self) -> Tensor | None:
        if self._probe is None or not self._probe.requires_grad:
            weights.reshard(self._model)
            held = self._model.parameters()
            usable = [e for e in held if e.requires_grad and has_values(e) and is_plain(e)]
            self._probe = usable[-1] if usable else None
        return None if self._probe is None else sampled(weights.local(self._probe), 64).clone()


def _is_same(first: Tensor, second: Tensor | None) -> bool:
    return second is not None and digest(first) == digest(second)
