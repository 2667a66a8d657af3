"""Saves the `Trainer`'s checkpoints through stepwatch's commit, and resumes from them."""

import base64
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.utils import WEIGHTS_NAME

from stepwatch.api.records import Checkpoint
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.state import rng
from stepwatch.backends.torch.state.data_position import DataPosition, Place
from stepwatch.checkpoint.manager import is_wanted
from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.save_job import Payload
from stepwatch.compression.quantization.recognition import is_torchao_tensor
from stepwatch.engine.saved_state import check_version
from stepwatch.hosts.common import zero_checkpoints
from stepwatch.hosts.common.attachment import Attachment
from stepwatch.hosts.common.checkpoint import RankState, TorchSaving
from stepwatch.hosts.common.prepared import plain_loader
from stepwatch.hosts.huggingface import internals, links
from stepwatch.hosts.huggingface.buffered import BufferedTensors
from stepwatch.utils.messages import warn
from stepwatch.utils.patches import Patches

KEY = "stepwatch"
"""The key of stepwatch's state in the trainer's `stateful_callbacks`."""


@dataclass(kw_only=True)
class HuggingFaceState(RankState):
    draws: bool
    """Whether the dataset draws from the global random generator."""
    patience_used: list[int]
    """The patience counter of each `EarlyStoppingCallback`."""
    in_evaluation: bool
    evaluation_draws: bool = True
    """Whether the interrupted evaluation may have drawn from the global random generator."""
    updates_per_epoch: int | None = None
    step_offset: int = 0
    """How far the step is from the one that the epochs so far would have with today's batches."""
    buffered: Sequence[str] = ()
    """The trainer's attributes that held batches for later steps."""


@dataclass
class Progress:
    """Where a launch is in the data, which the trainer no longer knows once batches change."""

    position: DataPosition = field(default_factory=lambda: DataPosition([], warn))
    resumed: HuggingFaceState | None = None
    epoch: int | None = None
    place: Place | None = None
    """`epoch` and `place` are `None` if the trainer's own are right."""
    updates_per_epoch: int | None = None
    step_offset: int = 0


class Saving(TorchSaving):
    """Turns the trainer's saves into requests, so stepwatch saves and rotates each step once."""

    def __init__(
        self, trainer: Any, attachment: Attachment, backend: TorchBackend, progress: Progress
    ) -> None:
        super().__init__(attachment.running, trainer.args.device, backend.stateful_optimizers)
        manager = attachment.manager
        assert manager is not None
        self._trainer = trainer
        self._attachment = attachment
        self._manager = manager
        self._progress, self._position = progress, progress.position
        patches = attachment.patches
        self._save = getattr(trainer, internals.SAVE)
        self._on_save = trainer.callback_handler.on_save
        self._has_saved = self._is_epoch_over = self._draws_from_global_rng = False
        self._latest_save = 0, False
        """Its step, and whether it is a full one."""
        self._saved_best = trainer.state.best_global_step, trainer.state.best_metric
        self._local_copy: Path | None = None
        self._rng_in_evaluation: dict[str, Any] | None = None
        self._fetches = 0
        self._buffered, self._buffered_step = BufferedTensors(trainer), self._engine.clock.step
        self._watches_buffers = is_wanted(attachment.plan)
        self._keeper.stores_optimizer = not trainer.args.save_only_model
        self._keeper.reads_files = not trainer.is_deepspeed_enabled
        self._keeper.note_frozen()
        manager.start(self._engine, self)
        resumed = progress.resumed
        if resumed and resumed.rng:
            rng.restore_devices(resumed.rng, self._device)
        self._replay = self._prepare_resume(resumed, patches) if resumed else None

        patches.wrap(trainer, internals.SAVE, lambda *_, **__: manager.save())
        patches.wrap(trainer.callback_handler, "on_save", lambda _, args, state, control: control)
        patches.wrap(trainer, internals.AFTER_STEP, self._around_log_save_evaluate)
        patches.wrap(trainer, internals.LOAD_BEST, self._around_load_best)
        patches.wrap(trainer, "get_batch_samples", self._around_fetch)
        if trainer.args.save_total_limit:
            manager.limit_unless_set(trainer.args.save_total_limit)
        self._find_best()

    def repeat_interrupted_evaluation(self) -> None:
        """Repeat an interrupted evaluation, or the best checkpoint might be missed and deleted."""
        trainer = self._trainer
        metrics = getattr(trainer, internals.EVALUATE)(None, None)
        getattr(trainer, internals.IS_NEW_BEST)(metrics=metrics, trial=None)
        self._find_best()
        self._manager.save_point()

    def evaluation_batch_begins(self) -> None:
        self._rng_in_evaluation = self._rng_in_evaluation or rng.capture()

    def has_reached_goal(self) -> bool:
        return any(
            each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in self._early_stoppers()
        )

    def _early_stoppers(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, EarlyStoppingCallback)]

    def _find_best(self) -> None:
        state = self._trainer.state
        if step := state.best_global_step:
            state.best_model_checkpoint = self._manager.best_for_trainer(step, local=False)

    def epoch_begins(self) -> None:
        self._is_epoch_over, self._fetches = False, 0

    def epoch_ends(self) -> None:
        self._is_epoch_over = True

    def rank_state(self) -> HuggingFaceState:
        before, engine = self._rng_in_evaluation, self._engine
        has_one_set = not isinstance(self._trainer.eval_dataset, dict)
        return HuggingFaceState(
            run=self._attachment.running_state(self._trainer.state.global_step),
            data=self._position.state_dict(engine.clock.batch_in_epoch, engine.run.ranks),
            # In one process, the trainer saves the generator of only one device.
            rng=rng.capture(self._device) if engine.run.host.device.count > 1 else None,
            draws=self._draws_from_global_rng,
            patience_used=[each.early_stopping_patience_counter for each in self._early_stoppers()],
            in_evaluation=engine.is_evaluating,
            evaluation_draws=not (before and has_one_set) or rng.has_moved(before),
            updates_per_epoch=self._progress.updates_per_epoch,
            step_offset=self._progress.step_offset,
            buffered=self._buffered.in_use,
        )

    def payload(self, *, weights_only: bool) -> Payload:
        self._latest_save = self._trainer.state.global_step, not weights_only
        write = self._save_weights if weights_only else self._save_into

        def save(folder: Path, location: str) -> None:
            trainer = self._trainer
            is_zero = trainer.is_deepspeed_enabled
            with zero_checkpoints.saving(trainer.model_wrapped) if is_zero else nullcontext():
                write(folder, location)
            if "://" in location:  # The upload ends long after `on_save` is due.
                self._engine.run.ranks.barrier()
                self._copy_for_on_save(folder)

        return self._written_by_trainer("", save, is_resumable=not weights_only)

    def after_save(self, checkpoint: Checkpoint | None) -> None:
        state, args, (step, is_full) = self._trainer.state, self._trainer.args, self._latest_save
        if is_full and step == state.best_global_step:
            if checkpoint:
                self._saved_best = step, state.best_metric
            else:  # Or the best checkpoint that exists would be deleted, and none be loaded.
                state.best_global_step, state.best_metric = self._saved_best
                state.best_model_checkpoint = None
                self._find_best()
        if checkpoint and "://" not in checkpoint.location:
            is_linked = self._has_saved and not is_full
            self._has_saved = True
            self._engine.run.ranks.on_rank_zero(
                lambda: (
                    None if is_linked else links.link(args.output_dir, step, checkpoint.location)
                )
            )

    def _copy_for_on_save(self, folder: Path) -> None:
        trainer, self._has_saved = self._trainer, True
        path = links.path_of(trainer.args.output_dir, trainer.state.global_step)
        callbacks = trainer.callback_handler.callbacks
        listens = any(
            getattr(type(c), "on_save", None) is not TrainerCallback.on_save for c in callbacks
        )
        if listens and self._engine.run.rank == 0 and not os.path.lexists(path):
            self._local_copy = shutil.copytree(folder, path)

    def find_state(self, resume: Resume) -> Callable[[], None] | None:
        if self._trainer.is_deepspeed_enabled:
            return zero_checkpoints.for_rollback(self._trainer.model_wrapped, resume)
        return super().find_state(resume)

    def pinned_steps(self) -> Sequence[int]:
        best = self._trainer.state.best_global_step
        return [best] if best else []

    def _save_weights(self, folder: Path, location: str) -> None:
        internals.save_weights(self._trainer, str(folder))

    def _save_into(self, folder: Path, location: str) -> None:
        trainer, state = self._trainer, self._trainer.state
        best = (
            location if state.best_global_step == state.global_step else state.best_model_checkpoint
        )

        def with_final_path(save_to_json: Callable[..., None], *args: Any) -> None:
            state.best_model_checkpoint = best
            save_to_json(*args)

        # The trainer insists on a folder called checkpoint-<step>, so that is a link to ours.
        parent = folder.with_name(f"{folder.name}-rank{self._engine.run.rank}")
        patches = Patches()
        patches.wrap(trainer, internals.OUTPUT_DIR, lambda *_, **__: str(parent))
        patches.wrap(state, "save_to_json", with_final_path)
        try:
            parent.mkdir(exist_ok=True)
            (parent / f"checkpoint-{state.global_step}").symlink_to(
                folder, target_is_directory=True
            )
            with placed_in(state, self._attachment.state(state.global_step)):
                self._save(trainer.model_wrapped, None)
        finally:
            patches.undo()
            state.best_model_checkpoint = best
            shutil.rmtree(parent, ignore_errors=True)

    def _around_log_save_evaluate(
        self, original: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        trainer, engine = self._trainer, self._engine
        if self._watches_buffers and engine.clock.step != self._buffered_step:
            self._buffered_step = engine.clock.step
            self._buffered.step_ends()
        original(*args, **kwargs)
        trainer.control.should_save, self._rng_in_evaluation = False, None
        # Wait for the evaluation after an epoch's last step, because it changes the RNG state.
        if engine.in_step or not (engine.clock.batch_in_epoch or self._is_epoch_over):
            return
        self._manager.save_point(final=trainer.control.should_training_stop)
        if self._has_saved:
            self._has_saved = False
            trainer.control = self._on_save(trainer.args, trainer.state, trainer.control)
        copy, self._local_copy = self._local_copy, None
        if copy:
            shutil.rmtree(copy, ignore_errors=True)

    def _around_load_best(self, load: Callable[[], None]) -> None:
        state = self._trainer.state
        final_path = state.best_model_checkpoint
        state.best_model_checkpoint = (
            self._manager.best_for_trainer(state.best_global_step, local=True) or final_path
        )
        load()
        state.best_model_checkpoint = final_path

    def _prepare_resume(self, resumed: HuggingFaceState, patches: Patches) -> dict[str, Any] | None:
        """Return the position to replay to, if the trainer's own skipping would not be exact."""
        trainer, clock, doubt = self._trainer, self._engine.clock, self._manager.doubt
        args, consumed = trainer.args, clock.batch_in_epoch
        is_stream = clock.batches_per_epoch is None
        for callback, count in zip(self._early_stoppers(), resumed.patience_used, strict=False):
            callback.early_stopping_patience_counter = count
        for applies, cause in [
            (
                resumed.in_evaluation and resumed.evaluation_draws,
                "an evaluation that draws random numbers was interrupted",
            ),
            (is_stream and clock.epoch, "the trainer treats this pass over a stream as its first"),
            (
                args.ignore_data_skip and resumed.run["clock"]["batch_in_epoch"],
                "ignore_data_skip starts the epoch again",
            ),
            (
                resumed.buffered,
                f"{type(trainer).__name__} kept batches for later steps in "
                f"{', '.join(resumed.buffered)}, which no checkpoint holds",
            ),
            (args.save_only_model, "with save_only_model, the optimizer was not saved"),
            (resumed.draws and consumed, "the dataset draws from the global random generator"),
        ]:
            if applies:
                doubt(cause)
        if clock.epoch:
            self._position.start_persistent_workers()
        if args.dataloader_persistent_workers and _has_evaluated(trainer):
            loader = plain_loader(trainer.get_eval_dataloader())
            DataPosition([loader], doubt).start_persistent_workers()

        # Skipping would not advance the workers' random generators, so with workers we replay.
        is_rebatched = self._progress.place and self._progress.place.left is not None
        replays = bool(is_rebatched or (args.dataloader_num_workers and consumed))

        def skipping(skip: Callable[..., Any], loader: Any, _: int) -> Any:
            # Use our count. For a stream, the trainer's count includes earlier epochs.
            if replays:
                return loader
            rest = skip(loader, consumed)
            if isinstance(getattr(source := plain_loader(rest), "dataset", None), IterableDataset):
                patches.wrap(source, "collate_fn", ticking)  # A stream is skipped by reading it.
            return rest

        def ticking(collate: Callable[..., Any], samples: Any) -> Any:
            if not self._engine.in_step and self._engine.clock.step == self._engine.first_step:
                self._engine.stopwatch.tick()
            return collate(samples)

        patches.wrap(*internals.skipping_of(trainer), skipping)
        return resumed.data if replays else None

    def _around_fetch(
        self, fetch: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        clock, replay, self._replay = self._engine.clock, self._replay, None
        self._fetches += 1
        if replay:
            with self._engine.stopwatch.paused():
                self._position.within_epoch(
                    replay,
                    lambda: batches,
                    batches=clock.batch_in_epoch,
                    epoch=0,
                    tick=self._engine.stopwatch.tick,
                )
        elif self._fetches == 1:
            self._position.mark("iter")
        before = rng.capture() if self._fetches == 2 else None
        fetched = fetch(batches, *args, **kwargs)
        self._draws_from_global_rng |= before is not None and rng.has_moved(before)
        return fetched


def _has_evaluated(trainer: Any) -> bool:
    has_one_set = trainer.eval_dataset is not None and not isinstance(trainer.eval_dataset, dict)
    return has_one_set and any("eval_runtime" in entry for entry in trainer.state.log_history)


def encode(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state as plain JSON if that is lossless, else as `torch.save` bytes in base64."""
    try:
        if json.loads(json.dumps(state, allow_nan=False)) == state:
            return state
    except (TypeError, ValueError):
        pass
    torch.save(state, file := io.BytesIO())
    packed = base64.b64encode(file.getvalue()).decode()
    return {"format_version": state["format_version"], "torch_base64": packed}


def decode(stored: dict[str, Any]) -> dict[str, Any]:
    check_version(stored)
    if "torch_base64" not in stored:
        return stored
    file = io.BytesIO(base64.b64decode(stored["torch_base64"]))
    state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    return state


@contextmanager
def placed_in(trainer_state: Any, state: dict[str, Any] | None) -> Iterator[None]:
    """Put stepwatch's state into `trainer_state.json` for the duration of a save.

    `ExportableState` would not do: it is restored only on request, and then into new objects.
    """
    trainer_state.stateful_callbacks[KEY] = state and encode(state)
    try:
        yield
    finally:
        del trainer_state.stateful_callbacks[KEY]


def save_quantized(
    trainer: Any,
    save: Callable[..., None],
    output_dir: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Wrap `Trainer._save` so that it can write a plain module with quantized weights."""
    model = wrappers.unwrap(trainer.model)
    is_quantized = any(map(is_torchao_tensor, model.parameters()))
    if not is_quantized or hasattr(model, "save_pretrained"):
        save(output_dir, *args, **kwargs)
    elif trainer.args.should_save:
        folder = Path(output_dir or trainer.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), folder / WEIGHTS_NAME)
        if trainer.processing_class is not None:
            trainer.processing_class.save_pretrained(folder)
