"""All that this host needs of Composer's private parts."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from composer.trainer.trainer import _get_distributed_sampler
from composer.utils import checkpoint, dist, reproducibility
from torch.utils.data import DataLoader

TRAIN_LOOP = "_train_loop"
"""Of the trainer: `fit`, once its arguments are in the state. Callbacks hear of no exception."""

BATCHES = "_iter_dataloader"
"""Of the trainer: one pass over the state's loader, with a collective after each fetch."""

TRAIN_BATCH = "_train_batch"
"""Of the trainer: from the first forward pass to the optimizer's step, with any retries."""

MICROBATCHES, MICROBATCH = "_train_microbatches", "_train_microbatch"
"""Of the trainer: one attempt at a batch's gradients, and each forward and backward pass in it."""

RUN_EVALUATORS = "_run_evaluators"
"""Of the trainer: those that are due at an event."""

COMPUTE_METRICS = "_compute_and_log_metrics"
"""Of the trainer: one evaluator's scores, which the state then has without its label."""

SAVE = "_save_checkpoint"
"""Of Composer's `CheckpointSaver`."""


def device_of(state: Any) -> torch.device:
    return torch.device(state.device._device)


def own_saver(trainer: Any) -> Any:
    return trainer._checkpoint_saver


def train_data(trainer: Any) -> Any:
    return trainer._train_data_spec


def users_token_count(data: Any) -> Callable[[Any], int] | None:
    """Composer's default count includes the padding."""
    is_default = data._get_num_tokens_in_batch == data._default_get_num_tokens_in_batch
    return None if is_default else data.get_num_tokens_in_batch


def set_epoch(loader: Any, epoch: int) -> None:
    if isinstance(loader, DataLoader) and (sampler := _get_distributed_sampler(loader)):
        sampler.set_epoch(epoch)


def iterate_once_with(state: Any, start: Callable[[Any], Iterator[Any]]) -> None:
    """Have the next pass over the state's loader use `start(loader)`. No callback sees the swap."""
    loader = state._dataloader

    class StandIn:
        def __iter__(self) -> Iterator[Any]:
            state._dataloader = loader
            return start(loader)

    state._dataloader = StandIn()


def write_checkpoint(state: Any, path: Path, *, weights_only: bool) -> None:
    """In the barrier of Composer's own save, the other ranks would wait for one that failed."""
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
        content = {"state": state.state_dict(), "rng": reproducibility.get_rng_state()}
    if dist.get_global_rank() == 0:
        torch.save(content, path)


def load_checkpoint(trainer: Any, path: Path) -> None:
    """As `load_path=` does, but the generators and the data position are left to us."""
    state, name = trainer.state, trainer.state.run_name
    checkpoint.load_checkpoint(
        # The path is taken as a template.
        str(path).replace("{", "{{").replace("}", "}}"),
        state,
        trainer.logger,
        progress_bar=False,
        algorithm_passes=trainer.engine.algorithm_passes,
    )
    state.run_name = name


def forget_generators(trainer: Any) -> None:
    trainer._rng_state = None
