"""What follows the ranks' agreement in a plain loop: clipping, optimizers and schedulers."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepwatch.backends.torch import closures, precision
from stepwatch.backends.torch.update import TorchUpdate
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common import prepared
from stepwatch.hosts.loop.support import Setup
from stepwatch.utils.errors import ConfigError
from stepwatch.utils.patches import Patches


class Optimizing:
    """Makes the updates of all optimizers, or those of one that steps in turn."""

    def __init__(self, engine: Engine, setup: Setup, update: TorchUpdate) -> None:
        self._engine, self._setup, self.update = engine, setup, update
        turn, optimizers = update.turn, setup.optimizers
        self.optimizers = optimizers if turn is None else [optimizers[turn]]
        # In turns, a scheduler goes with its optimizer, or else with the first.
        self._schedulers = [
            stepped
            for stepped, plain in zip(setup.stepped_schedulers, setup.schedulers, strict=True)
            if turn in (None, _index(optimizers, getattr(plain, "optimizer", None)))
        ]
        self._needy = next(filter(closures.required_arguments, self.optimizers), None)
        self.is_in_closure = False
        """True while a closure evaluates the loss again, after the update has been decided."""

    def decide(self, *, loss_divisor: int = 1, ends_epoch: bool) -> bool | None:
        """Return whether the update is to be applied, or `None` if the step is to be run again."""
        limit, is_librarys = self._setup.clip_norm, self._setup.accelerator or self._setup.fabric
        self.update.prepare(
            clip_norm=limit or math.inf,
            shares_norm=limit is not None,
            unscale=self.update.unscale_if_looked_at if is_librarys and not limit else None,
            loss_divisor=loss_divisor,
            ends_epoch=ends_epoch,
        )
        if self._engine.applies and limit is not None:
            is_sharded = getattr(self._setup.accelerator, "is_fsdp2", False)
            self.update.clip(limit, partial(self._clip_shards, limit) if is_sharded else None)
        return self._engine.applies

    def step(self) -> None:
        if self._needy and self._engine.applies:
            raise ConfigError(
                f"{type(self._needy).__name__}.step() needs a closure, so call watch.step(closure)"
            )
        self.update.step_optimizers()
        self._finish()

    def step_with(self, closure: Callable[[], Any], decide: Callable[[Any], bool] | None) -> None:
        """With `decide`, the gradients come from the closure's first evaluation."""
        (optimizer,), limit = self.optimizers, self._setup.clip_norm

        def evaluate() -> Any:
            optimizer.zero_grad()
            loss = closure()
            if self.is_in_closure and limit is not None:
                self.update.clip_again(limit)
            losses.append(loss)
            return loss

        def applies() -> bool:
            self.is_in_closure = True
            return decide is None or decide(losses[0])

        losses: list[Tensor] = []
        self.is_in_closure = decide is None
        try:
            with self.update.scaled_rates():
                if decide or self._engine.applies:
                    closures.step_if(optimizer.step, evaluate, applies)
        finally:
            self.is_in_closure = False
        if self._engine.applies is None:
            raise ConfigError(f"{type(optimizer).__name__}.step() did not call its closure")
        self._engine.updated()
        self._finish()

    def accumulates(self) -> None:
        """Accelerate's scheduler counts the calls between updates too."""
        for scheduler in self._schedulers:
            if getattr(scheduler, "step_with_optimizer", False):
                scheduler.step()

    def advance_schedulers(self) -> None:
        if self._engine.applies:
            for scheduler in self._schedulers:
                scheduler.step()
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for scheduler in self._schedulers:
                scheduler.step()

    def _clip_shards(self, limit: float) -> None:
        """Accelerate adds up the norms of shards in another order than torch."""
        accelerator, patches = self._setup.accelerator, Patches()
        patches.wrap(accelerator, "unscale_gradients", lambda _: None)
        try:
            accelerator.clip_grad_norm_(self.update.gradients.parameters.tensors, limit)
        finally:
            patches.undo()

    def _finish(self) -> None:
        setup = self._setup
        if setup.accelerator:
            setup.accelerator.sync_gradients = True
            for given in setup.given_optimizers if setup.scaler else ():
                plain = prepared.plain_optimizer(given)
                if given is not plain and plain in self.optimizers:
                    # Accelerate's scheduler waits for a step that does not overflow.
                    overflows = precision.will_skip_step(setup.scaler, plain)
                    given._is_overflow = bool(self._engine.applies and overflows)
        self.advance_schedulers()
        self._engine.mark("zero_grad")
        for optimizer in self.optimizers:
            optimizer.zero_grad()


def _index(optimizers: Sequence[Optimizer], optimizer: Any) -> int:
    plain = prepared.plain_optimizer(optimizer)
    return optimizers.index(plain) if plain in optimizers else 0
