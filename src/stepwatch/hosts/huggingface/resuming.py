"""Chooses the run and the checkpoint for one `Trainer.train()`, and the place to continue at."""

import math
from collections.abc import Callable
from typing import Any

from transformers.trainer_utils import has_length

from stepwatch.backends.torch import weights
from stepwatch.backends.torch.ranks import TorchRanks
from stepwatch.backends.torch.state import data_settings
from stepwatch.backends.torch.state.data_position import DataPosition, Place
from stepwatch.backends.torch.state.hyperparameters import Hyperparameters
from stepwatch.checkpoint import ownership, settings
from stepwatch.checkpoint.resume import Resume
from stepwatch.hosts.common import zero_checkpoints
from stepwatch.hosts.common.attachment import Attachment
from stepwatch.hosts.common.checkpoint import (
    check_before_loading,
    find_place,
    prepare_optimizers,
    reapply,
)
from stepwatch.hosts.common.prepared import plain_loader
from stepwatch.hosts.huggingface import internals, support
from stepwatch.hosts.huggingface.checkpoint import HuggingFaceState, Progress

_OWN_PLACE = (
    "the batches have changed, and this Trainer derives its place in the data from the step"
)


class Resuming:
    """The trainer derives its place from the step, which is wrong once the batches have changed.

    Attributes:
        checkpoint: The value to pass to the trainer as `resume_from_checkpoint`.
        progress: What `Saving` needs. It is complete when training begins.
    """

    def __init__(self, trainer: Any, attachment: Attachment, given: Any, *, is_trial: bool) -> None:
        self._trainer, self._attachment = trainer, attachment
        self._ranks = TorchRanks(internals.model_of(trainer), trainer.args.device)
        self._asked = Hyperparameters([], [])
        self._found: Resume | None = None
        self.progress = Progress()
        attachment.plan.settings.clear()
        self.checkpoint = self._choose(None if attachment.plan.is_rehearsal else given, is_trial)
        patches = attachment.patches
        patches.wrap(trainer, "create_scheduler", self._around_create_scheduler)
        if attachment.manager:
            patches.wrap(trainer, "set_initial_training_values", self._around_lengths)
        if self._found:
            self.progress.resumed = HuggingFaceState.read(self._found, self._ranks)
            if hasattr(trainer, internals.INIT_STATE):
                patches.wrap(trainer, internals.INIT_STATE, self._around_init_state)
            patches.wrap(trainer, internals.LOAD_OPTIMIZER, self._around_load_optimizer)

    def _choose(self, given: Any, is_trial: bool) -> Any:
        trainer, attachment, ranks = self._trainer, self._attachment, self._ranks
        path = None if isinstance(given, bool) else given
        searches = given is not False and not is_trial
        if is_trial:  # Its arguments are not set yet, and it never continues another trial.
            attachment.plan = ownership.unused_folder(attachment.plan, ranks)
        else:
            if trainer.optimizer is not None and trainer.model_init is None:
                self._asked = Hyperparameters([internals.optimizer_of(trainer)], [])
                self._asked.settings.pop("scheduler")
            self._ask()
            if searches and path is None:
                is_kept = trainer.model is not None and trainer.model_init is None
                attachment.choose_folder(ranks, weights.mark(trainer.model) if is_kept else None)
        manager = attachment.open_checkpoints(ranks)
        if manager is None:
            return given
        self._found = manager.find_resume(path, searches=searches)
        if self._found is None:
            # `True` would make the trainer follow our links in `output_dir` to the other run.
            is_elsewhere = attachment.plan.folder != attachment.plan.home
            return None if given is True and is_elsewhere else given
        if trainer.model is not None:
            check_before_loading(self._found, support.NAME, trainer.model)
        if trainer.is_deepspeed_enabled:
            zero_checkpoints.check_ranks(self._found, ranks.world_size)
        return str(self._found.folder)

    def _ask(self) -> None:
        trainer, args, plan = self._trainer, self._trainer.args, self._attachment.plan
        of_model = {}
        if trainer.model is not None:
            of_model = data_settings.of_model(trainer.model, is_used=self._asked.is_used)
        asked = {
            "total_steps": args.max_steps if args.max_steps > 0 else None,
            "total_epochs": None if args.max_steps > 0 else args.num_train_epochs,
            **self._asked.settings,
            # The first look counts: after it, the trainer loads and wraps the model.
            **{name: plan.settings.get(name, value) for name, value in of_model.items()},
            **data_settings.of_data(trainer.train_dataset),
            "seed": args.seed,
            "batch_size": args.per_device_train_batch_size,
            "accumulate": args.gradient_accumulation_steps,
            "world_size": self._ranks.world_size,
            **settings.arguments("args", args.to_dict()),
        }
        settings.ask(plan, asked)

    def _around_create_scheduler(
        self, create: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        scheduler = create(*args, **kwargs)
        if "updates" not in support.lacks(self._trainer):
            optimizer = internals.optimizer_of(self._trainer)
            self._asked = Hyperparameters([optimizer], [self._trainer.lr_scheduler])
        self._ask()
        return scheduler

    def _around_load_optimizer(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer, plan, found = self._trainer, self._attachment.plan, self._found
        assert found is not None
        optimizers = [internals.optimizer_of(trainer)]
        if not trainer.is_deepspeed_enabled:  # Its engine has loaded the optimizer already.
            prepare_optimizers(found, plan, trainer.model, optimizers, self._attachment.patches)
        load(*args, **kwargs)
        reapply(self._asked, found, plan, self._ranks)

    def _around_lengths(
        self, lengths: Callable[..., Any], args: Any, loader: Any, *more: Any
    ) -> Any:
        epochs, updates, *others, steps = lengths(args, loader, *more)
        progress, manager = self.progress, self._attachment.manager
        assert manager is not None
        progress.position = DataPosition([plain_loader(loader)], manager.doubt)
        progress.position.has_state = False  # The trainer skips batches even in a stateful loader.
        progress.position.note_samples(self._attachment.patches)
        progress.updates_per_epoch = updates
        if progress.resumed:
            self._find_place(progress.resumed, loader, updates)
        if progress.step_offset and args.max_steps > 0:
            epochs = math.ceil((steps - progress.step_offset) / updates)
        elif progress.step_offset:
            steps += progress.step_offset
        return epochs, updates, *others, steps

    def _find_place(self, resumed: HuggingFaceState, loader: Any, updates: int) -> None:
        args, progress, clock = self._trainer.args, self.progress, resumed.run["clock"]
        epoch, done, accumulate = (
            clock["epoch"],
            clock["batch_in_epoch"],
            args.gradient_accumulation_steps,
        )
        if resumed.updates_per_epoch is None:  # Format version 1 has no position of ours.
            return
        now = progress.position.state_dict(0, self._ranks)["batching"]
        is_same = updates == resumed.updates_per_epoch and resumed.data["batching"] == now
        if not hasattr(self._trainer, internals.INIT_STATE) and (
            resumed.step_offset or not is_same
        ):
            progress.position.doubt(_OWN_PLACE)
            return
        place = Place(0)
        if done and not args.ignore_data_skip:
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(epoch)
            place = find_place(
                progress.position, resumed, done, self._found, self._ranks, accumulate
            )
        progress.place = place
        if not has_length(loader):
            return
        progress.epoch, progress.step_offset = epoch, resumed.step_offset
        if updates != resumed.updates_per_epoch or place.left is not None:
            left = updates - place.done // accumulate
            left = left if place.left is None else math.ceil(place.left / accumulate)
            progress.step_offset = resumed.run["trainer_step"] + left - (epoch + 1) * updates

    def _around_init_state(self, init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        own, progress = init(*args, **kwargs), self.progress
        return (
            own
            if progress.epoch is None or not progress.place
            else (progress.epoch, progress.place.done)
        )
