"""Observes a hand-written loop from its first backward pass, when its set-up is complete."""

import gc
import itertools
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from stepwatch.backends.torch import closures, wrappers
from stepwatch.backends.torch.parameters import parameters_of
from stepwatch.hosts.automatic.models import Candidates
from stepwatch.hosts.common.observing.interception import Interception
from stepwatch.hosts.observed.calls import ModelCalls
from stepwatch.utils.errors import FolderInUseError, StepwatchError, describe
from stepwatch.utils.messages import warn

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from stepwatch.hosts.observed.adapter import ObservedRun

_MOST_RUNS = 16
_MOST_WORKERS = 256
_RANKS_ARRIVE_S = 30.0
_STEPS_OF_LIBRARIES = {
    "deepspeed.runtime.engine": ("backward", ["DeepSpeedEngine"]),
    "torch.distributed.pipelining.schedules": (
        "step",
        ["PipelineScheduleSingle", "PipelineScheduleMulti"],
    ),
}


class Process(Protocol):
    @property
    def is_trainers_worker(self) -> bool: ...

    def may_start(self) -> bool: ...

    def starting(self) -> "AbstractContextManager[dict[str, Any]]": ...


class Loops:
    """An optimizer that is built later begins another run, as a further fold or phase does."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._new: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._candidates: Candidates | None = None
        self._building, self._waiting = Interception(), Interception()
        self._intercepted: set[str] = set()
        self._scaler: Any = None
        self._run: ObservedRun | None = None
        self._runs = 0
        self._building.function(Optimizer, "__init__", self._around_building)

    def close(self) -> None:
        self._stop_waiting()
        self._building.undo()
        if self._run:
            self._run.close()

    def intercept_libraries(self) -> None:
        """A DeepSpeed engine and a pipeline's schedule make the backward passes themselves."""
        for module, (method, classes) in _STEPS_OF_LIBRARIES.items():
            found = [getattr(sys.modules.get(module), name, None) for name in classes]
            if self._candidates and all(found) and module not in self._intercepted:
                self._intercepted.add(module)
                for cls in found:
                    self._waiting.function(cls, method, partial(self._around_method, method))

    def _around_building(
        self, build: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        build(optimizer, *args, **kwargs)
        if self._process.is_trainers_worker:
            return
        if self._candidates is None:
            self._candidates = Candidates()
            self._waiting.backward(self._around_backward)
            self._waiting.scalers(self._around_scale, lambda step, *a, **k: step(*a, **k))
            self._waiting.scripting()
            self.intercept_libraries()
        self._optimizers = [*(each for each in self._optimizers if each()), weakref.ref(optimizer)]
        self._new.add(optimizer)
        self._candidates.add(parameters_of([optimizer]))
        if isinstance(optimizer, torch.optim.LBFGS):  # Its first backward pass is within `step`.
            self._waiting.method(optimizer, "step", partial(self._around_closure, optimizer))

    def _around_scale(self, scale: Callable[..., Any], scaler: Any, *args: Any) -> Any:
        self._scaler = scaler if scaler.is_enabled() else None
        return scale(scaler, *args)

    def _around_backward(
        self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any
    ) -> None:
        from stepwatch.hosts.common.observing.held import reaches

        scaler, self._scaler = self._scaler, None
        roots = tensors if isinstance(tensors, list | tuple) else [tensors]
        new = set(parameters_of(self._new))
        is_flattened = any(hasattr(each, "_fsdp_flattened") for each in new)
        if not (new and (is_flattened or reaches(roots, new)) and self._start()):
            return backward(tensors, *args, **kwargs)
        if scaler:
            self._run.updates.use_scaler(scaler)  # type: ignore[union-attr]
        return torch.autograd.backward(tensors, *args, **kwargs)

    def _around_method(
        self, name: str, method: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any
    ) -> Any:
        trains = getattr(owner, "_has_backward", True)
        if trains and self._start(owner if isinstance(owner, nn.Module) else None):
            return getattr(owner, name)(*args, **kwargs)
        return method(owner, *args, **kwargs)

    def _around_closure(
        self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        return (optimizer.step if self._start() else step)(*args, **kwargs)

    def _start(self, engine: nn.Module | None = None) -> bool:
        """Return whether a run has started."""
        if not (self._candidates and self._process.may_start()):
            return False
        try:
            return self._observe(self._candidates, engine)
        except StepwatchError:
            raise
        except Exception as error:
            warn(f"`stepwatch run` cannot watch this loop ({describe(error)})", error)
            return False
        finally:
            self._stop_waiting()

    def _observe(self, candidates: Candidates, engine: nn.Module | None) -> bool:
        # DeepSpeed has put its flat partitions into the optimizer, in place of the weights.
        weights = list(engine.parameters()) if engine else parameters_of(self._new)
        found = candidates.model_of(weights)
        if found is None or not self._is_for_all_ranks(found[0]):
            return False
        if self._run:
            self._run.close()
            self._run = None
            gc.collect()  # Optimizers that the script has dropped are to be left out.
        self._runs += 1
        if self._runs > _MOST_RUNS:
            warn(f"the script has built optimizers {_MOST_RUNS} times, so the rest is not watched")
            if found[1]:
                found[1].close()
            self.close()
            return False
        optimizers, (model, calls) = self._outer_optimizers(), found
        if not engine and set(trained := parameters_of(optimizers)) != set(weights):
            if calls:
                calls.close()
            model, calls = candidates.model_of(trained) or found
        self._stop_waiting()
        self._run = self._start_in_free_folder(engine or model, optimizers, calls)
        return self._run is not None

    def _start_in_free_folder(
        self, model: nn.Module, optimizers: list[Optimizer], calls: ModelCalls | None
    ) -> "ObservedRun | None":
        """Workers that are no ranks, as in Hogwild or a sweep, each make a run of their own."""
        for attempt in itertools.count(1):
            with self._process.starting() as arguments:
                from stepwatch.hosts.observed import adapter, observe

                if any(
                    cast(Any, m)._join_config.enable for m in model.modules() if wrappers.is_ddp(m)
                ):
                    warn(adapter.JOIN_IS_UNWATCHED)
                    break
                try:
                    return observe.observe_found(model, optimizers, calls, **arguments)
                except FolderInUseError:
                    if attempt == _MOST_WORKERS:
                        raise
        if calls:
            calls.close()
        return None

    def _is_for_all_ranks(self, model: nn.Module) -> bool:
        """Starting a run takes collectives, so a model that one rank trains alone is left out."""
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return True
        kinds = wrappers.is_ddp, wrappers.is_fsdp1, wrappers.is_fsdp2, wrappers.is_deepspeed
        if any(is_kind(each) for each in model.modules() for is_kind in kinds):
            return True
        if self._run:
            return not set(model.parameters()).isdisjoint(self._run.trained.model.parameters())
        from stepwatch.backends.torch.meetings import all_arrive

        if not (have_arrived := all_arrive("run", _RANKS_ARRIVE_S)):
            warn("`stepwatch run` does not watch this loop, since not all ranks train in it")
        return have_arrived

    def _outer_optimizers(self) -> list[Optimizer]:
        alive = [optimizer for each in self._optimizers if (optimizer := each()) is not None]
        inner = {part for each in alive for part in closures.inner_optimizers(each)}
        new = set(parameters_of(self._new))
        return [
            each
            for each in alive
            if each not in inner and (each in self._new or new.isdisjoint(parameters_of([each])))
        ]

    def _stop_waiting(self) -> None:
        candidates, self._candidates = self._candidates, None
        if candidates:
            candidates.close()
        self._waiting.undo()
        self._intercepted.clear()
        self._new.clear()
