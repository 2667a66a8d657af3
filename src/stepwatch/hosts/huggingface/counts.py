"""Counts the batches of collators that do not give each sample one row."""

from collections.abc import Callable
from typing import Any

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

    def count_flattened(batch: Any, counts: Counts) -> Counts:
        """The samples lie end to end in one row, and a packed one holds several sequences."""
        is_padded = bool(getattr(collator, "pad_to_multiple_of", None))
        samples = _drawn(trainer, batch_in_epoch())
        if samples is None and not (is_padded or getattr(trainer.args, "packing", False)):
            positions = batch["position_ids"]
            samples = (positions == positions[0, 0]).sum()
        return Counts(samples, None if is_padded else counts.tokens, counts.positions)

    flattens = getattr(collator, "padding_free", False) or is_instance(
        collator, "transformers.data.data_collator", "DataCollatorWithFlattening"
    )
    return count_flattened if flattens else None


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
