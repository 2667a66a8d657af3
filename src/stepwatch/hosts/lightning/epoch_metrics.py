"""What `self.log(on_epoch=True)` has gathered in an epoch, which Lightning does not save.

Schedulers and callbacks act on these values, so a resume without them would not be exact.
"""

from typing import Any

import torch

from stepwatch.hosts.lightning import internals


def capture(trainer: Any) -> dict[str, Any]:
    partial, known = {}, dict(trainer.callback_metrics)
    is_whole = True
    for key, result in internals.training_results(trainer).items():
        if result.has_reset or not result.meta.on_epoch:
            continue
        if not result.is_tensor:
            is_whole = False
            continue
        size = result.cumulated_batch_size if result.meta.is_mean_reduction else None
        partial[key] = result.value, size
        if trainer.is_last_batch:  # No further batch will log this key again.
            name = result.meta.name
            value = result.value if size is None else result.value / size
            known |= dict.fromkeys({name, result.meta.forked_name(on_step=False)}, value)
    known = {name: value for name, value in known.items() if isinstance(value, torch.Tensor)}
    return {
        "partial": {} if trainer.is_last_batch else partial,
        "known": known,
        "is_whole": is_whole,
    }


def merge(trainer: Any, partial: dict[str, Any]) -> None:
    """Add the saved sums to those keys that have been logged again, and take them off `partial`."""
    results = internals.training_results(trainer)
    for key in partial.keys() & results.keys():
        result, (value, size) = results[key], partial.pop(key)
        value = value.to(result.value.device)
        if result.meta.is_max_reduction or result.meta.is_min_reduction:
            result.value = result.meta.reduce_fx(result.value, value)
        else:
            result.value = result.value + value
        if size is not None:
            result.cumulated_batch_size = result.cumulated_batch_size + size.to(value.device)
