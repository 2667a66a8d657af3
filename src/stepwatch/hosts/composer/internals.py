"""The private parts of Composer that this adapter depends on.

The constants name methods of the `Trainer`, unless they say otherwise.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from composer.trainer.trainer import _get_distributed_sampler
from composer.utils import checkpoint, dist, reproducibility
from torch.utils.data import DataLoader

from stepwatch.utils.patches import Patches

TRAIN_LOOP = "_train_loop"
"""The body of `fit`, after its arguments are applied. Callbacks are not told of its exceptions."""

BATCHES = "_iter_dataloader"
"""Makes one pass over the state's loader, with a collective after each fetch."""

TRAIN_BATCH = "_train_batch"
"""Runs everything from the first forward pass to the optimizer's step, including retries."""

MICROBATCHES, MICROBATCH = "_train_microbatches", "_train_microbatch"
"""The first is one attempt at a batch's gradients. The second is one forward and backward pass."""

RUN_EVALUATORS = "_run_evaluators"
"""Runs the evaluators that are due at an event."""

COMPUTE_METRICS = "_compute_and_log_metrics"
"""Computes one evaluator's scores, and stores them in the state without the evaluator's label."""

SAVE = "_save_checkpoint"
"""The method of Composer's `CheckpointSaver` that writes a checkpoint."""


def device_of(state: Any) -> torch.device:
    return torch.device(state.device._device)


def own_saver(trainer: Any) -> Any:
    return trainer._checkpoint_saver


def drop_loggers_and_saver(trainer: Any) -> None:
    dropped = [*trainer.logger.destinations, own_saver(trainer)]
    trainer.state.callbacks[:] = [each for each in trainer.state.callbacks if each not in dropped]
    trainer.logger.destinations, trainer._checkpoint_saver = (), None


def train_data(trainer: Any) -> Any:
    return trainer._train_data_spec


def users_token_count(data: Any) -> Callable[[Any], int] | None:
    """Return the user's token counter, if any. Composer's default one counts the padding too."""
    is_default = data._get_num_tokens_in_batch == data._default_get_num_tokens_in_batch
    return None if is_default else data.get_num_tokens_in_batch


def set_epoch(loader: Any, epoch: int) -> None:
    if isinstance(loader, DataLoader) and (sampler := _get_distributed_sampler(loader)):
        sampler.set_epoch(epoch)


def iterate_once_with(state: Any, start: Callable[[Any], Iterator[Any]]) -> None:
    """Make the next pass over the loader use `start(loader)`. No callback sees the swap."""
    loader = state._dataloader

    class StandIn:
        def __iter__(self) -> Iterator[Any]:
            state._dataloader = loader
            return start(loader)

    state._dataloader = StandIn()


def write_checkpoint(state: Any, path: Path, *, weights_only: bool) -> None:
    """Save without Composer's barrier, where the ranks would wait for one whose write failed."""
    if state.fsdp_sharded_state_dict_enabled:
        first_shard = path / checkpoint._TORCH_DISTRIBUTED_CHECKPOINTS_FILENAME
        checkpoint._save_checkpoint(state, str(first_shard), weights_only=weights_only)
        return
    if weights_only:
        parts = {
            "model": state.get_model_state_dict(),
            "integrations": state._get_integrations_state_dict(),
            "metadata": state._get_state_metadata(),
        }
        content: dict[str, Any] = {"state": parts}
    else:
        content = {"state": _state_dict(state), "rng": reproducibility.get_rng_state()}
    if dist.get_global_rank() == 0:
        torch.save(content, path)


def _is_partitioned(optimizer: Any) -> bool:
    """Composer's own code for optimizer state would step a `ZeroRedundancyOptimizer`, and fail."""
    return hasattr(optimizer, "consolidate_state_dict")


def _state_dict(state: Any) -> dict[str, Any]:
    patches, optimizer = Patches(), state.optimizers[0]
    if _is_partitioned(optimizer):
        optimizer.consolidate_state_dict()
        whole = None if dist.get_global_rank() else optimizer.state_dict()
        patches.wrap(state, "get_optim_state_dict", lambda _: {type(optimizer).__qualname__: whole})
    try:
        return dict(state.state_dict())
    finally:
        patches.undo()


def load_checkpoint(trainer: Any, path: Path, patches: Patches) -> None:
    """Load as `load_path=` does, except for the RNG state and the position in the data."""
    state, name = trainer.state, trainer.state.run_name

    def load_optimizer(load: Callable[..., None], saved: dict[str, Any]) -> None:
        if _is_partitioned(optimizer := state.optimizers[0]):
            optimizer.load_state_dict(saved["optimizers"][type(optimizer).__qualname__])
        else:  # A parameter that another rank updates has no state. The fingerprint checks it.
            load(saved, strict=False)

    patches.wrap(state, "load_optim_state", load_optimizer)
    checkpoint.load_checkpoint(
        # Composer treats the path as a format string.
        str(path).replace("{", "{{").replace("}", "}}"),
        state,
        trainer.logger,
        progress_bar=False,
        algorithm_passes=trainer.engine.algorithm_passes,
    )
    state.run_name = name


def forget_rng_state(trainer: Any) -> None:
    trainer._rng_state = None
