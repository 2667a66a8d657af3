"""All that this host needs of Lightning's private parts."""

from pathlib import Path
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


WATCH_CHILDREN = "_launch_process_observer"
"""Of the subprocess launcher's module: ends the job when a rank that it started dies."""

BEFORE_FIRST_ITER = "_load_combined_loader_states"
"""Of the fit loop: the last call before it makes the first iterator over new loaders."""


def checkpoint_connector(trainer: Any) -> Any:
    """Its `resume_start` is given the checkpoint's path, once the ranks are connected."""
    return trainer._checkpoint_connector


def save_without_barrier(trainer: Any, path: Path, *, weights_only: bool) -> None:
    """In `save_checkpoint`'s barrier, the other ranks would wait for one whose write failed."""
    trainer.strategy.save_checkpoint(
        checkpoint_connector(trainer).dump_checkpoint(weights_only), path
    )


def trains_in_workers(trainer: Any) -> bool:
    """As with `ddp_spawn`, where the user's own process only waits for the weights."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def train_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def forget_restart(trainer: Any, *, starts_epoch: bool) -> None:
    """Have the loops go on as if they had never been interrupted."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()
    if starts_epoch:
        epoch_loop.reset()


def restart_iteration(trainer: Any, fetcher: Any) -> None:
    if not trainer.current_epoch:  # Persistent workers must draw their seed again.
        trainer.fit_loop._combined_loader.reset()
    iter(fetcher)


def set_fetched(fetcher: Any, batches: int) -> None:
    if fetcher.length is not None:
        fetcher.fetched, fetcher.done = batches, batches >= fetcher.length


def training_results(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop._results


def validation_loaders(trainer: Any) -> list[Any]:
    """Those that a run at this point has already walked."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    has_run = trainer.num_sanity_val_steps or loop.batch_progress.current.ready
    return list(getattr(loop._combined_loader, "flattened", ())) if has_run else []


def keep_checkpoint_folders(trainer: Any) -> None:
    """A `ModelCheckpoint` forgets its best when a new logger version gives it a new folder."""
    states = checkpoint_connector(trainer)._loaded_checkpoint.get("callbacks", {})
    for callback in trainer.checkpoint_callbacks:
        saved = states.get(callback.state_key, {}).get("dirpath")
        if saved and Path(callback.dirpath).parent.name.startswith("version_"):
            callback.dirpath = saved


def averaged_models(trainer: Any) -> dict[str, Any]:
    """Those of `WeightAveraging` and its kin, which replace the model's weights at the end."""
    found = (getattr(each, "_average_model", None) for each in trainer.callbacks)
    return {f"average{index}": each for index, each in enumerate(found) if each is not None}
