"""Chooses the run and the checkpoint for one `Trainer.fit()`, and helps Lightning to load it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from stepwatch.backends.torch import weights
from stepwatch.backends.torch.ranks import TorchRanks
from stepwatch.backends.torch.state import data_settings, repair, rng
from stepwatch.backends.torch.state.hyperparameters import Hyperparameters
from stepwatch.checkpoint import settings
from stepwatch.checkpoint.manager import is_wanted
from stepwatch.checkpoint.resume import Resume
from stepwatch.hosts.common.attachment import Attachment
from stepwatch.hosts.common.checkpoint import check_before_loading, prepare_optimizers, reapply
from stepwatch.hosts.lightning import internals, own_parts, support


class Resuming:
    """A run's settings are those of its first `fit`, which is the one that resumes."""

    def __init__(self, trainer: Any, attachment: Attachment) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._attachment = attachment
        self._connector = internals.checkpoint_connector(trainer)
        self._is_first = not trainer.global_step
        self._asked: Hyperparameters | None = None
        self._is_finder_restoring = False
        patches = attachment.patches
        patches.wrap(trainer.strategy, "setup_optimizers", self._around_setup_optimizers)
        patches.wrap(self._connector, "resume_start", self._around_resume)
        patches.wrap(self._connector, "restore", self._around_finders_restore)

    def loaders_are_ready(self) -> None:
        if self._is_first:
            self._attachment.ask(_of_loaders(internals.train_loaders(self._trainer)))

    @property
    def _ranks(self) -> TorchRanks:
        return TorchRanks(self._module, self._trainer.strategy.root_device)

    def _around_setup_optimizers(self, set_up: Callable[..., None], *args: Any) -> None:
        set_up(*args)
        if self._asked is None:  # A learning rate finder sets up optimizers of its own.
            schedulers = [each.scheduler for each in self._trainer.lr_scheduler_configs]
            self._asked = Hyperparameters(self._trainer.optimizers, schedulers)
            if self._is_first:
                self._attachment.ask(self._asked.settings)

    def _around_finders_restore(
        self, restore: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """A finder restores a checkpoint of its own, in the middle of the loading of ours."""
        self._is_finder_restoring = True
        try:
            with internals.keeping_loaded_checkpoint(self._trainer):
                restore(*args, **kwargs)
        finally:
            self._is_finder_restoring = False

    def _around_resume(
        self, resume_start: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        attachment = self._attachment
        if self._is_finder_restoring:
            resume_start(path, *args, **kwargs)
            return
        path = None if attachment.plan.is_rehearsal else path
        if self._is_first:
            attachment.plan.settings.clear()
            attachment.ask(self._settings())
        found = self._find(path) if is_wanted(attachment.plan) else None
        resume_start(found.entry if found else path, *args, **kwargs)
        if found:
            self._prepare_to_load(found)

    def _find(self, path: Any) -> Resume | None:
        attachment, ranks = self._attachment, self._ranks
        # A second `fit` continues from the trainer's current weights.
        searches = self._is_first and not internals.is_tuning(self._trainer)
        if searches and path is None:
            attachment.choose_folder(ranks, weights.mark(self._module), self._look_ahead)
        manager = attachment.open_checkpoints(ranks)
        assert manager is not None
        if found := manager.find_resume(path, searches=searches):
            check_before_loading(found, support.NAME, self._module)
        return found

    def _prepare_to_load(self, found: Resume) -> None:
        trainer, attachment = self._trainer, self._attachment
        loaded = internals.loaded_checkpoint(trainer)
        internals.keep_checkpoint_folders(trainer)
        own_parts.put_back(loaded, found.folder, self._ranks.rank)
        repair.match_pruning(self._module, loaded.get("state_dict", weights.shapes(self._module)))
        for finder in internals.learning_rate_finders(trainer):  # The saved run has its result.
            attachment.patches.wrap(finder, "on_fit_start", lambda *_: None)

        def restore(original: Callable[[], None]) -> None:
            if self._is_finder_restoring:
                original()
                return
            plan, patches = attachment.plan, attachment.patches
            prepare_optimizers(found, plan, self._module, trainer.optimizers, patches)
            original()
            if self._asked:
                reapply(self._asked, found, plan, self._ranks)

        attachment.patches.wrap(self._connector, "restore_training_state", restore)

    def _settings(self) -> dict[str, Any]:
        trainer = self._trainer
        names = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches")
        datamodule = getattr(trainer.datamodule, "hparams", {})
        return {
            "total_steps": trainer.max_steps if trainer.max_steps > 0 else None,
            "total_epochs": trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None,
            **data_settings.of_model(self._module),
            "accumulate": trainer.accumulate_grad_batches,
            "world_size": trainer.world_size,
            **settings.arguments("args", {name: getattr(trainer, name) for name in names}),
            **settings.arguments("hparams", self._module.hparams),
            **settings.arguments("data_hparams", datamodule),
        }

    def _look_ahead(self) -> dict[str, Any]:
        """Build the optimizers and loaders once more. Lightning does so only after the load."""
        trainer, device = self._trainer, self._trainer.strategy.root_device
        state = rng.capture(device)
        found: dict[str, Any] = {}
        with internals.keeping_loaders_unbuilt(trainer):
            with contextlib.suppress(Exception):  # It will fail again when Lightning calls it.
                found |= _of_loaders(internals.build_train_loaders(trainer))
            with contextlib.suppress(Exception):
                found |= Hyperparameters(*internals.build_optimizers(trainer)).settings
        rng.restore(state, device)
        return found


def _of_loaders(loaders: Sequence[Any]) -> dict[str, Any]:
    return {
        name + f"/loader{number}" * bool(number): value
        for number, loader in enumerate(loaders[:8])
        for name, value in data_settings.of_loader(loader).items()
    }
