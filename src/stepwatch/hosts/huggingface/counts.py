"""Counts the batches of collators that do not give each sample one row."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import BatchSampler

from stepwatch.api.update import Counts
from stepwatch.hosts.common.prepared import plain_loader
from stepwatch.hosts.common.samples import exact_length
from stepwatch.utils.imports import is_instance

_STACKS_PAIRS = ("DataCollatorForPreference", "DataCollatorForVisionPreference")


def correction_for(
    trainer: Any, batch_in_epoch: Callable[[], int]
) -> Callable[[Any, Counts], Counts] | None:
    collator = trainer.data_collator
    classes = type(collator).__mro__
    if any(cls.__module__.startswith("trl.") and cls.__name__ in _STACKS_PAIRS for cls in classes):
        return _count_pairs

    flattens = getattr(collator, "padding_free", False) or is_instance(
        collator, "transformers.data.data_collator", "DataCollatorWithFlattening"
    )
    pad_id = getattr(collator, "pad_token_id", None)

    def count_end_to_end(batch: Any, counts: Counts) -> Counts:
        """Without a mask, only the positions tell where a row's sequences begin."""
        if "attention_mask" in batch or "position_ids" not in batch:
            return counts
        ids, positions = batch["input_ids"], batch["position_ids"]
        starts = positions == positions[0, 0]
        is_token = torch.ones_like(starts)
        if pad_id is not None:  # The padding is a last sequence. `pad_id` may end real ones too.
            is_trailing = (ids != pad_id).flip(1).cumsum(1).flip(1) == 0
            is_token = (is_trailing & starts).cumsum(1) == 0
        samples = _drawn(trainer, batch_in_epoch()) if flattens else counts.samples
        if samples is None and not getattr(trainer.args, "packing", False):
            samples = (starts & is_token).sum()
        return Counts(samples, is_token.sum(), counts.positions)

    return count_end_to_end if flattens or pad_id is not None else None


def _count_pairs(batch: Any, counts: Counts) -> Counts:
    """The chosen answers are stacked on the rejected ones."""
    return counts._replace(samples=counts.samples and counts.samples // 2)


def _drawn(trainer: Any, index: int) -> int | None:
    """Return how many samples the loader has drawn for this batch of the epoch."""
    loader = trainer.callback_handler.train_dataloader
    length, source = exact_length(loader), plain_loader(loader)
    sampler = getattr(source.batch_sampler, "batch_sampler", source.batch_sampler)
    if length is None or type(sampler) is not BatchSampler or trainer.accelerator.split_batches:
        return None
    if index < length - 1 or sampler.drop_last:
        return sampler.batch_size
    if trainer.accelerator.num_processes > 1:
        return sampler.batch_size if trainer.accelerator.even_batches else None
    return len(sampler.sampler) - index * sampler.batch_size  # type: ignore[arg-type]
