"""Translates a loop's own `backward`, clipping and `step` calls into the engine's events.

Gradients are measured before the loop clips them, but the ranks agree only in `step`. Until then
the loop may add another backward pass, or drop the gradients.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.backends.torch import closures, precision, wrappers
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.parameters import parameters_of
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.observing.clipping import ObservedClipping
from stepwatch.hosts.common.observing.held import Held, divisor_of, reaches
from stepwatch.hosts.common.observing.interception import Interception

F = TypeVar("F", bound=Callable[..., Any])


def _never_compiled(method: F) -> F:
    return cast(F, torch.compiler.disable(method))


class Batches(Protocol):
    """The side of the loop that knows its micro-batches, and ends its steps."""

    @property
    def is_training(self) -> bool:
        """If false, the loop's calls pass through."""

    @property
    def has_called_model(self) -> bool:
        """Whether a forward pass of the model is known to await its backward pass."""

    @property
    def ends_epoch(self) -> bool: ...

    def before_backward(self, *, starts_over: bool) -> None:
        """With `starts_over`, the loop has dropped the gradients of this step's batches so far."""

    def after_backward(self) -> None: ...

    def before_clipping(self) -> None: ...

    def before_update(self, optimizer: int | None) -> bool:
        """Return whether the step may have other updates. `None` stands for all optimizers."""

    def after_update(self, optimizer: int | None) -> None: ...


class ObservedUpdates:
    """Optimizers count as stepping together until a backward pass comes between their steps."""

    def __init__(self, engine: Engine, backend: TorchBackend, batches: Batches) -> None:
        self._engine, self._backend, self._batches = engine, backend, batches
        update = backend.control_updates(engine)
        assert update is not None
        self._all = Held(update)
        # Optimizers of the same parameters are alternatives, as Adam and then LBFGS are.
        firsts: dict[frozenset[Tensor], int] = {}
        self._index_of = {
            part: firsts.setdefault(frozenset(parameters_of([optimizer])), index)
            for index, optimizer in enumerate(backend.optimizers)
            for part in (optimizer, *closures.inner_optimizers(optimizer))
        }
        self.indices = set(firsts.values())
        self._own = {i: Held(backend.control_turn(engine, i)) for i in self.indices}
        self._own = self._own if len(self._own) > 1 else {}
        self._clipping = ObservedClipping(
            engine, [self._all, *self._own.values()], self._holder_of, batches.before_clipping
        )
        self.are_in_turn = False
        self._stepped: list[int] = []
        """Those that have stepped in an update that still waits for others."""
        self._current, self._is_turn = self._all, False
        self._thread, self._is_busy, self._is_scaled = threading.get_ident(), False, False
        model = backend.parameters.model
        self._is_sharded = any(
            wrappers.is_fsdp1(m) or wrappers.is_fsdp2(m) for m in model.modules()
        )
        # Without a wrapper, the loop reduces the gradients itself, some time after backward.
        self._is_final_after_backward = (
            backend.ranks.world_size == 1
            or self._is_sharded
            or any(map(wrappers.is_ddp, model.modules()))
        )
        self._is_between_halves = False
        self._known: tuple[object, set[Tensor]] = None, set()

    def intercept(self, interception: Interception) -> None:
        interception.backward(self.around_backward)
        interception.clipping(self._clipping.around_norm, self._clipping.around_clip)
        interception.scalers(self._around_scale, self._around_scaler_step)
        for optimizer in self._index_of:
            interception.method(optimizer, "step", partial(self._around_step, optimizer))
            if closures.has_halves(optimizer):
                interception.method(optimizer, "first_step", partial(self._around_half, optimizer))
                interception.method(optimizer, "second_step", partial(self._around_step, optimizer))

    def use_scaler(self, scaler: Any) -> None:
        """Say that the next backward pass is that of a loss which `scaler` has scaled."""
        self._is_scaled = True
        if self._backend.precision.scaler is not scaler:
            self._backend.precision.use_scaler(scaler)

    def stop_waiting(self) -> None:
        """End an update in which only some optimizers have stepped. They take turns, then."""
        if self._stepped:
            first, self.are_in_turn = self._stepped[0], True
            self._engine.begin_turn(first)
            self._is_turn = True
            self._finish(first)

    # Backward

    def around_backward(
        self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any
    ) -> None:
        is_scaled, self._is_scaled = self._is_scaled, False
        roots = tensors if isinstance(tensors, list | tuple) else [tensors]
        if self._is_foreign_call or not self._is_ours(roots, kwargs.get("inputs")):
            return backward(tensors, *args, **kwargs)
        engine = self._engine
        self.stop_waiting()
        self._batches.before_backward(starts_over=self._forget_cleared())
        seed = args[0] if args else kwargs.get("grad_tensors")
        loss = divisor = None
        if seed is None and all(isinstance(e, Tensor) and e.numel() == 1 for e in roots):
            if len(roots) == 1:
                if self._all.most_passes > 1:
                    divisor = divisor_of(roots[0], is_scaled=is_scaled)
                tensors = self._adjusted(roots[0], is_scaled=is_scaled)
                roots = [tensors]
                self._backend.before_backward(engine, tensors)
            loss = roots[0].detach().clone()  # The loop may go on to divide it in place.
            for each in roots[1:]:
                loss = loss + each.detach()
            loss = self._backend.precision.unscaled(loss) if is_scaled else loss
        before = {index: each.versions() for index, each in self._own.items()}
        engine.stopwatch.enter("backward")
        self._while_busy(backward, tensors, *args, **kwargs)
        engine.stopwatch.enter("between")
        reached = [each for i, each in self._own.items() if each.versions() != before[i]]
        for held in (self._all, *(reached or self._own.values())):
            held.add(loss, divisor)
        self._batches.after_backward()
        for held in reached if self.are_in_turn else [self._all]:
            if self._may_be_clipped_unseen(held):
                held.update.measure_ahead()
        return None

    def around_pipeline(self, passes: Callable[[], tuple[Any, Tensor | None]]) -> Any:
        """`passes` runs a schedule's step, and returns its result and its loss."""
        self._batches.before_backward(starts_over=self._forget_cleared())
        result, loss = self._while_busy(passes)
        for held in (self._all, *self._own.values()):
            held.add(loss, None)
        self._batches.after_backward()
        self._all.update.measure_ahead()
        return result

    @property
    def _is_foreign_call(self) -> bool:
        """Calls within an intercepted call, from other threads or in an evaluation pass through."""
        is_within = self._is_busy or self._is_between_halves
        return is_within or not self._batches.is_training or threading.get_ident() != self._thread

    def _while_busy(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_busy = True
        try:
            return call(*args, **kwargs)
        finally:
            self._is_busy = False

    def _is_ours(self, roots: Sequence[Any], inputs: Any) -> bool:
        if inputs is None and (self._batches.has_called_model or self._is_sharded):
            return True
        parameters = self._backend.parameters
        parameters.refresh()
        if self._known[0] is not parameters.tensors:
            self._known = parameters.tensors, set(parameters.tensors)
        if inputs is None:
            return reaches(roots, self._known[1])
        # Looking into a generator would use it up.
        listed = [inputs] if isinstance(inputs, Tensor) else inputs
        return not isinstance(listed, list | tuple) or not self._known[1].isdisjoint(listed)

    def _forget_cleared(self) -> bool:
        for held in self._own.values():
            if held.was_cleared():
                held.reset()
        if self.are_in_turn or not self._all.was_cleared():
            return False
        self._all.reset()
        return True

    def _adjusted(self, loss: Tensor, *, is_scaled: bool) -> Tensor:
        if not self._engine.hooks.listens("on_loss"):
            return loss
        plain = self._backend.precision.unscaled(loss) if is_scaled else loss
        replacement: Tensor = self._engine.adjust_loss(plain)
        if replacement is plain:
            return loss
        if self._engine.run.update.micro_batches > 1:
            self._engine.run.warn(
                "on_loss gets the loss after this loop has divided it for accumulation, so a term "
                "that it adds is not divided. Use sw.Watch for that."
            )
        if is_scaled:
            replacement = self._while_busy(self._backend.precision.scaler.scale, replacement)
        return replacement

    def _may_be_clipped_unseen(self, held: Held) -> bool:
        """Whether to measure after this backward pass, in case it is the update's last."""
        if held.passes < held.most_passes or self._engine.hooks.listens("on_gradients"):
            return False
        unscales_one_by_one = bool(self._own) and self._backend.precision.scales_loss
        return self._is_final_after_backward and (
            not held.is_clipped_by_torch or unscales_one_by_one
        )

    def _around_scale(
        self, scale: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_foreign_call and precision.is_active(scaler):
            self.use_scaler(scaler)
        return scale(scaler, *args, **kwargs)

    # Whose gradients they are

    def _holder_of(self, grad: Tensor) -> Held | None:
        if self._is_foreign_call or self._stepped:
            return None
        if not self._takes_turns():
            return self._all if self._all.owns(grad) else None
        return next((each for each in self._own.values() if each.passes and each.owns(grad)), None)

    def _takes_turns(self) -> bool:
        """At the first update, an optimizer that no backward pass has reached gives it away."""
        is_first = not self._all.updates
        return self.are_in_turn or (is_first and not all(e.passes for e in self._own.values()))

    # The optimizer's step

    def _around_scaler_step(
        self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """After an overflow, a scaler does not call the optimizer."""
        call = partial(step, scaler, optimizer)
        if optimizer not in self._index_of:
            return call(*args, **kwargs)
        return self._around_step(optimizer, call, *args, **kwargs)

    def _around_step(
        self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """A compiled `step` stays compiled, since only the calls before and after it are not."""
        closure: Any = args[0] if args else kwargs.get("closure")
        plan = self._plan_step(optimizer, closure)
        if plan is None:
            return step(*args, **kwargs)
        if plan == "closure":
            others = {key: value for key, value in kwargs.items() if key != "closure"}
            return self._step_with_closure(
                optimizer, lambda f: step(f, *args[1:], **others), closure
            )
        result = None
        if plan == "apply":
            with self._current.update.scaled_rates():
                result = self._while_busy(step, *args, **kwargs)
        self._after_step(optimizer)
        return result

    def _around_half(
        self, optimizer: Optimizer, first_step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """SAM's first half moves the weights, so the update is decided before it."""
        plan = self._plan_step(optimizer, None)
        self._is_between_halves |= plan is not None
        return None if plan == "skip" else first_step(*args, **kwargs)

    @_never_compiled
    def _plan_step(self, optimizer: Optimizer, closure: Any) -> str | None:
        if self._is_between_halves and not self._is_busy:
            self._is_between_halves = False
            return "apply" if self._engine.applies else "skip"
        if self._is_foreign_call:
            return None
        held = self._own.get(self._index_of[optimizer], self._all)
        has_gradients = held.passes and not held.was_cleared()
        if callable(closure) and (closures.calls_closure_first(optimizer) or not has_gradients):
            return "closure"
        if not self._begin(optimizer):
            return None
        return "apply" if self._engine.applies else "skip"

    def _step_with_closure(
        self, optimizer: Optimizer, step: Callable[[Any], Any], closure: Callable[[], Any]
    ) -> Any:
        """The step's loss and norm are those of the first evaluation."""
        has_begun = False

        def applies() -> bool:
            nonlocal has_begun
            has_begun = self._begin_in_closure(optimizer)
            return not has_begun or bool(self._engine.applies)

        try:
            with self._all.update.scaled_rates():
                result = closures.step_if(step, closure, applies)
        finally:
            self._is_busy = False
        if has_begun:
            self._after_step(optimizer)
        return result

    @_never_compiled
    def _begin_in_closure(self, optimizer: Optimizer) -> bool:
        self._is_busy = self._begin(optimizer)
        return self._is_busy

    def _begin(self, optimizer: Optimizer) -> bool:
        """Have the ranks agree on this update. Return false if there is nothing to apply."""
        index = self._index_of[optimizer]
        if index in self._stepped:
            self.stop_waiting()
        if self._stepped:
            return True
        self.are_in_turn = self._takes_turns() and bool(self._all.passes or self.are_in_turn)
        held = self._own[index] if self.are_in_turn else self._all
        if not (held.passes or precision.has_gradients(optimizer)):
            return False
        engine, update = self._engine, held.update
        self._current, self._is_turn = held, self._batches.before_update(update.turn)
        if self._is_turn:
            update.begin_turn()
        if (loss := held.loss()) is not None:
            engine.add_loss(loss)
        held.updates += 1
        if not (held.has_been_clipped or self._backend.precision.scales_loss):
            held.is_edited |= update.gradients.forget_if_repaired()
        update.prepare(
            clip_norm=self._clipping.limit(held),
            shares_norm=held.has_norm and update.gradients.is_ahead,
            unscale=update.unscale_if_looked_at,
            ends_epoch=self._batches.ends_epoch,
            may_be_late=False,  # After a skip, the loop must find its gradients cleared.
        )
        return True

    @_never_compiled
    def _after_step(self, optimizer: Optimizer) -> None:
        if not self._engine.applies:
            self._current.update.leave_out(optimizer)
        self._stepped.append(self._index_of[optimizer])
        if self.are_in_turn or self.indices.issubset(self._stepped):
            self._finish(self._current.update.turn)

    def _finish(self, turn: int | None) -> None:
        stepped, self._stepped = self._stepped, []
        for held in (self._all, *(self._own[each] for each in stepped if self._own)):
            held.most_passes = max(held.most_passes, held.passes)
            held.is_clipped_by_torch = held.has_norm
            held.reset()
        self._engine.updated()
        if self._is_turn:
            self._engine.end_turn()
        self._batches.after_update(turn)
