"""The private parts of Lightning that this adapter depends on."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

RUN_STAGE = "_run_stage"
"""The trainer's method that runs a stage. We wrap it, as spawned workers never get `on_exception`.
"""

AFTER_CLOSURE = "_after_closure"
"""The precision plugin's method that calls `on_before_optimizer_step`, then clips.

The hooks may clip too.
"""

MAKE_CLOSURE = "_make_closure"
"""The method that returns a function for one micro-batch's forward and backward pass."""

BEFORE_FETCH, AFTER_FETCH = "_on_before_fetch", "_on_after_fetch"
"""The epoch loop's methods that run before and after the wait for a batch."""

WATCH_CHILDREN = "_launch_process_observer"
"""A function in the subprocess launcher's module. It ends the job when a child rank dies."""

BEFORE_FIRST_ITER = "_load_combined_loader_states"
"""The last method that the fit loop calls before it first iterates over new loaders."""


AFTER_BATCH_HOOKS, AFTER_EPOCH_HOOKS = "update_train_step_metrics", "update_train_epoch_metrics"
"""The logger connector's methods that run once no hook can log any more for a batch or an epoch."""


def logger_connector(trainer: Any) -> Any:
    return trainer._logger_connector


def step_metrics(trainer: Any) -> dict[str, Any]:
    """Return each step metric's latest value. A new value is a new object."""
    return {
        each.meta.name: each._forward_cache
        for each in training_results(trainer).values()
        if each.meta.on_step and each._forward_cache is not None
    }


def epoch_metrics(trainer: Any) -> dict[str, Any]:
    """Return the training metrics that are reduced over the epoch. Call it on all ranks."""
    results = training_results(trainer)
    names = {each.meta.forked_name(False) for each in results.values() if each.meta.on_epoch}
    metrics = results.metrics(on_step=False)["callback"] if names else {}
    return {name: value for name, value in metrics.items() if name in names}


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


def loaded_checkpoint(trainer: Any) -> dict[str, Any]:
    loaded: dict[str, Any] = checkpoint_connector(trainer)._loaded_checkpoint
    return loaded


@contextmanager
def keeping_loaded_checkpoint(trainer: Any) -> Iterator[None]:
    connector = checkpoint_connector(trainer)
    kept = connector._loaded_checkpoint, connector._ckpt_path
    yield
    connector._loaded_checkpoint, connector._ckpt_path = kept


def is_tuning(trainer: Any) -> bool:
    """Whether this `fit` is only the `Tuner`'s way to run a finder."""
    return any(getattr(each, "_early_exit", False) for each in trainer.callbacks)


def learning_rate_finders(trainer: Any) -> list[Any]:
    finder = _module(trainer, "callbacks").LearningRateFinder
    return [each for each in trainer.callbacks if isinstance(each, finder)]


def build_optimizers(trainer: Any) -> tuple[list[Any], list[Any]]:
    """Return new optimizers and schedulers, without giving them to the trainer."""
    build = _module(trainer, "core.optimizer")._init_optimizers_and_lr_schedulers
    optimizers, configs = build(trainer.lightning_module)
    return optimizers, [each.scheduler for each in configs]


def build_train_loaders(trainer: Any) -> list[Any]:
    combined = _module(trainer, "utilities.combined_loader").CombinedLoader
    loaders = trainer.fit_loop._data_source.dataloader()
    return list((loaders if isinstance(loaders, combined) else combined(loaders)).flattened)


@contextmanager
def keeping_loaders_unbuilt(trainer: Any) -> Iterator[None]:
    """`estimated_stepping_batches` builds the loaders and starts them, which draws their seeds."""
    built = trainer.fit_loop._combined_loader
    yield
    trainer.fit_loop._combined_loader = built


def has_train_loaders(trainer: Any) -> bool:
    return trainer.fit_loop._combined_loader is not None


def keep_to_folder(trainer: Any, folder: Path) -> None:
    """Make the trainer write only into `folder`, and tell no logger."""
    trainer._default_root_dir = str(folder)
    trainer.loggers = [_module(trainer, "loggers.logger").DummyLogger() for _ in trainer.loggers]
    for callback in trainer.checkpoint_callbacks:
        callback.dirpath = str(folder)


def _module(trainer: Any, name: str) -> Any:
    """Return a module of whichever of Lightning's two packages the trainer is from."""
    package = type(trainer.fit_loop).__module__.partition(".loops")[0]
    return importlib.import_module(f"{package}.{name}")


def trains_in_workers(trainer: Any) -> bool:
    """Whether spawned workers train, as in `ddp_spawn`, while this process waits for weights."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def train_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def only_train_loader(trainer: Any) -> Any:
    loaders = train_loaders(trainer)
    return loaders[0] if len(loaders) == 1 else None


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


def set_batch_in_epoch(trainer: Any, batches: int) -> None:
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    progress.ready = progress.started = progress.processed = progress.completed = batches


def training_results(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop._results


def validation_loaders(trainer: Any) -> list[Any]:
    """Return the validation loaders that an uninterrupted run would have iterated by now."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    has_run = trainer.num_sanity_val_steps or loop.batch_progress.current.ready
    return list(getattr(loop._combined_loader, "flattened", ())) if has_run else []


def keep_checkpoint_folders(trainer: Any) -> None:
    """Keep each `ModelCheckpoint` in its old folder. In a new `version_N` it forgets its best."""
    states = loaded_checkpoint(trainer).get("callbacks", {})
    for callback in trainer.checkpoint_callbacks:
        saved = states.get(callback.state_key, {}).get("dirpath")
        if saved and Path(callback.dirpath).parent.name.startswith("version_"):
            callback.dirpath = saved


def deliver_averages(trainer: Any) -> None:
    """Lightning skips `on_train_end`, which hands the average over, if no step is left."""
    for callback in trainer.callbacks:
        if getattr(callback, "_average_model", None) is not None:
            callback.on_train_end(trainer, trainer.lightning_module)


def scheduler_names(trainer: Any) -> list[str]:
    return [type(each.scheduler).__name__ for each in trainer.lr_scheduler_configs]


def reinstall_swa_scheduler(trainer: Any) -> None:
    """SWA does so only when an epoch starts, and the new scheduler's first step moves the rates."""
    groups = [group for each in trainer.optimizers for group in each.param_groups]
    rates = [group["lr"] for group in groups]
    for callback in trainer.callbacks:
        is_waiting = getattr(callback, "_scheduler_state", None) and not callback._initialized
        if is_waiting and callback.swa_start <= trainer.current_epoch <= callback.swa_end:
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate


def averaged_models(trainer: Any) -> dict[str, Any]:
    """Return the models of callbacks like `WeightAveraging`, which become the final weights."""
    found = (getattr(each, "_average_model", None) for each in trainer.callbacks)
    return {f"average{index}": each for index, each in enumerate(found) if each is not None}
