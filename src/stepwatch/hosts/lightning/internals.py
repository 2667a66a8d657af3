"""All that this host needs of Lightning's private parts."""

from typing import Any

RUN_STAGE = "_run_stage"
"""Of the trainer. In spawned workers, `on_exception` is never called."""

AFTER_CLOSURE = "_after_closure"
"""Of the precision plugin: every `on_before_optimizer_step`, then clipping. Hooks may clip too."""

BEFORE_FETCH, AFTER_FETCH = "_on_before_fetch", "_on_after_fetch"
"""Of the epoch loop, around the wait for a batch."""


def evaluation_metrics(trainer: Any) -> dict[str, Any]:
    """What this evaluation logged. `callback_metrics` mixes in training's and earlier values."""
    metrics: dict[str, Any] = {}
    results = trainer._results
    current = results.dataloader_idx
    for loader in dict.fromkeys(each.meta.dataloader_idx for each in results.values()):
        results.dataloader_idx = loader
        metrics |= results.metrics(on_step=False)["callback"]
    results.dataloader_idx = current
    return metrics
