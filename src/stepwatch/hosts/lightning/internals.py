"""The private parts of Lightning that this adapter depends on."""

from pathlib import Path
from typing import Any

RUN_STAGE = "_run_stage"
"""The trainer's method that runs a stage. We wrap it, as spawned workers never get `on_exception`.
"""

AFTER_CLOSURE = "_after_closure"
"""The precision plugin's method that calls `on_before_optimizer_step`, then clips.

The hooks may clip too.
"""

BEFORE_FETCH, AFTER_FETCH = "_on_before_fetch", "_on_after_fetch"
"""The epoch loop's methods that run before and after the wait for a batch."""

WATCH_CHILDREN = "_launch_process_observer"
"""A function in the subprocess launcher's module. It ends the job when a child rank dies."""

BEFORE_FIRST_ITER = "_load_combined_loader_states"
"""The last method that the fit loop calls before it first iterates over new loaders."""


def evaluation_metrics(trainer: Any) -> dict[str, Any]:
    """Return what this evaluation logged. `callback_metrics` also has training and older values."""
    metrics: dict[str, Any] = {}
    results = trainer._results
    current = results.dataloader_idx
    for loader in dict.fromkeys(each.meta.dataloader_idx for each in results.values()):
        results.dataloader_idx = loader
        metrics |= results.metrics(on_step=False)["callback"]
    results.dataloader_idx = current
    return metrics


def checkpoint_connector(trainer: Any) -> Any:
    """Return the object whose `resume_start` gets the checkpoint path, once ranks connect."""
    return trainer._checkpoint_connector


def save_without_barrier(trainer: Any, path: Path, *, weights_only: bool) -> None:
    """Save without Lightning's barrier, where ranks would wait for one whose write failed."""
    trainer.strategy.save_checkpoint(
        checkpoint_connector(trainer).dump_checkpoint(weights_only), path
    )


def trains_in_workers(trainer: Any) -> bool:
    """Whether spawned workers train, as in `ddp_spawn`, while this process waits for weights."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def train_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def forget_restart(trainer: Any, *, starts_epoch: bool) -> None:
    """Make the loops continue as if they had never been interrupted."""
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
    """Return the validation loaders that an uninterrupted run would have iterated by now."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    has_run = trainer.num_sanity_val_steps or loop.batch_progress.current.ready
    return list(getattr(loop._combined_loader, "flattened", ())) if has_run else []


def keep_checkpoint_folders(trainer: Any) -> None:
    """Keep each `ModelCheckpoint` in its old folder. In a new `version_N` it forgets its best."""
    states = checkpoint_connector(trainer)._loaded_checkpoint.get("callbacks", {})
    for callback in trainer.checkpoint_callbacks:
        saved = states.get(callback.state_key, {}).get("dirpath")
        if saved and Path(callback.dirpath).parent.name.startswith("version_"):
            callback.dirpath = saved


def averaged_models(trainer: Any) -> dict[str, Any]:
    """Return the models of callbacks like `WeightAveraging`, which become the final weights."""
    found = (getattr(each, "_average_model", None) for each in trainer.callbacks)
    return {f"average{index}": each for index, each in enumerate(found) if each is not None}
