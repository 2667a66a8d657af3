"""Loads a checkpoint into a `Watch`'s objects, and can undo that if it was another run's."""

import copy
from typing import Any

from stepwatch.api.clock import Clock
from stepwatch.backends.torch import weights
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.snapshots import TorchSnapshots
from stepwatch.backends.torch.state import data_settings, repair, rng
from stepwatch.backends.torch.state.hyperparameters import Hyperparameters, unlisted_schedulers
from stepwatch.backends.torch.state.live_state import LiveState
from stepwatch.checkpoint import ownership, settings
from stepwatch.checkpoint.manager import is_wanted
from stepwatch.checkpoint.resume import Resume
from stepwatch.engine import saved_state
from stepwatch.engine.plan import Plan
from stepwatch.hosts.common.checkpoint import prepare_optimizers, reapply
from stepwatch.hosts.common.training import as_list
from stepwatch.hosts.loop import deepspeed
from stepwatch.hosts.loop.checkpoint import LoopState
from stepwatch.hosts.loop.support import NAME, Setup
from stepwatch.utils.errors import CheckpointError
from stepwatch.utils.patches import Patches


class Resuming:
    """Records what the script asks for, and so must be built before anything is loaded."""

    def __init__(self, plan: Plan, setup: Setup, backend: TorchBackend, clock: Clock) -> None:
        self._setup, self._backend, self._clock = setup, backend, clock
        inside = as_list(setup.deepspeed and setup.deepspeed.lr_scheduler)
        listed = [*setup.schedulers, *inside, *setup.state.values()]
        self.unlisted = unlisted_schedulers(setup.optimizers, listed) if is_wanted(plan) else {}
        self._fresh = {name: copy.deepcopy(e.state_dict()) for name, e in self.unlisted.items()}
        in_state = [each for each in setup.state.values() if hasattr(each, "optimizer")]
        self._asked = Hyperparameters(
            setup.optimizers, [*setup.schedulers, *inside, *in_state], list(self.unlisted.values())
        )
        self._loaded_schedulers: dict[str, Any] = {}
        self._initial: _InitialState | None = None
        self.weights_mark = weights.mark(setup.model) if plan.resume else None
        settings.ask(
            plan,
            {
                "total_steps": clock.total_steps,
                **self._asked.settings,
                **data_settings.of_model(setup.model, is_used=self._asked.is_used),
                "accumulate": setup.accumulate,
                "clip_norm": setup.clip_norm,
                "world_size": backend.ranks.world_size,
            },
        )

    def load(self, resume: Resume, plan: Plan, patches: Patches) -> LoopState:
        """Load the model, the optimizers and the other objects, and return this rank's state."""
        from stepwatch.hosts.loop import saved_objects

        setup, ranks = self._setup, self._backend.ranks
        self._check(resume)
        if (
            plan.has_default_folder
            and ownership.is_in_question(plan, ranks)
            and not setup.deepspeed
        ):
            self._initial = _InitialState(plan, setup, self._backend)
        state = LoopState.read(resume, ranks)
        if setup.deepspeed:
            resume.check_optimizer(plan.settings)
            deepspeed.restore(setup, resume, state)
        else:
            repair.match_pruning(setup.model, resume.manifest.shapes)
            like_rank = ranks.rank if setup.pipeline else 0
            prepare_optimizers(resume, plan, setup.model, setup.optimizers, patches, like_rank)
            saved_objects.restore(setup, resume, ranks)
        for name, buffer in setup.model.named_buffers():
            if name in state.buffers and state.buffers[name].shape == weights.local(buffer).shape:
                weights.local(buffer).copy_(state.buffers[name])
        saved = {k: v for k, v in (state.schedulers or {}).items() if k in self.unlisted}
        for name, each in saved.items():
            self.unlisted[name].load_state_dict(each)
        reapply(self._asked, resume, plan, ranks)
        # The script may yet restore these itself, or step them forward from the start.
        for name in saved:
            self._loaded_schedulers[name] = copy.deepcopy(self.unlisted[name].state_dict())
            self.unlisted[name].load_state_dict(copy.deepcopy(self._fresh[name]))
        return state

    def _check(self, resume: Resume) -> None:
        setup, saved = self._setup, resume.manifest
        stages, world_size = setup.pipeline, self._backend.ranks.world_size
        resume.check_model(NAME, stages.about["shapes"] if stages else weights.shapes(setup.model))
        if (saved.entry == deepspeed.ENTRY) != bool(setup.deepspeed):
            raise CheckpointError(
                f"{resume.location} was saved with{'out' * bool(setup.deepspeed)} DeepSpeed, "
                "and can be resumed only in the same way"
            )
        if stages and saved.world_size != world_size:
            raise CheckpointError(
                f"{resume.location} holds a pipeline on {saved.world_size} ranks, and this run has "
                f"{world_size}. Resume on {saved.world_size}, or load what "
                "`stepwatch export` writes."
            )

    def training_begins(self) -> None:
        loaded, self._loaded_schedulers, self._initial = self._loaded_schedulers, {}, None
        for name, state in loaded.items():
            if repr(self.unlisted[name].state_dict()) == repr(self._fresh[name]):
                self.unlisted[name].load_state_dict(state)

    @property
    def can_undo(self) -> bool:
        return self._initial is not None and self._initial.is_whole

    def undo(self) -> None:
        assert self._initial is not None
        self._initial.put_back()
        saved_state.load_clock(self._clock, {"clock": Clock().state_dict()})


class _InitialState:
    """The objects as the script built them. `Watch` must resume before it has seen the data."""

    def __init__(self, plan: Plan, setup: Setup, backend: TorchBackend) -> None:
        self._plan, self._setup, self._device = plan, setup, backend.device
        others = [each for each in (*setup.schedulers, setup.scaler) if hasattr(each, "state_dict")]
        extras = {**setup.state, **{f"stepwatch/{n}": each for n, each in enumerate(others)}}
        self._snapshots = TorchSnapshots(backend.parameters, setup.optimizers, extras)
        self._snapshot = self._snapshots.take()
        self._groups = [[_copied(g) for g in each.param_groups] for each in setup.optimizers]
        self._names = list(weights.shapes(setup.model))
        self._frozen = LiveState(setup.model, setup.optimizers).frozen
        self._callbacks = saved_state.save_callbacks(plan.callbacks)
        self._rng = rng.capture(self._device)

    @property
    def is_whole(self) -> bool:
        """False if the model has lazy parameters, which a load initializes for good."""
        return self._snapshot is not None

    def put_back(self) -> None:
        setup = self._setup
        assert self._snapshot is not None
        repair.match_pruning(setup.model, self._names)
        for optimizer, groups in zip(setup.optimizers, self._groups, strict=True):
            optimizer.param_groups[:] = groups
        self._snapshots.restore(self._snapshot)
        repair.set_trainable(LiveState(setup.model, setup.optimizers), self._frozen)
        saved_state.load_callbacks(self._plan.callbacks, self._callbacks)
        rng.restore(self._rng, self._device)


def _copied(group: dict[str, Any]) -> dict[str, Any]:
    return {k: list(v) if k == "params" else copy.deepcopy(v) for k, v in group.items()}
