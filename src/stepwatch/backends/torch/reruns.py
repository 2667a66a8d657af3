"""Keeps what a step needs to be run again, and measures each attempt."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.api.reruns import Attempt
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.norms import elements
from stepwatch.backends.torch.parameters import Parameters
from stepwatch.backends.torch.state import rng
from stepwatch.engine.counting import arrays_in
from stepwatch.utils.errors import describe

_REDUCTION = re.compile("Mean|Sum|Loss|Entropy|VectorNorm")


class _MicroBatch(NamedTuple):
    batch: Any
    generators: dict[str, Any]
    switches: list[tuple[Any, str, bool]]
    """Whether each wrapper was to reduce the gradients."""
    details: Any


class TorchReruns:
    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        optimizers: Sequence[Optimizer],
        device: torch.device,
        world_size: int,
    ) -> None:
        self._model = model
        self._parameters = parameters
        self._optimizers = optimizers
        self._device = device
        self._world_size = world_size
        self.is_on = self.is_requested = False
        self.current = 0
        """The number of the micro-batch that is being run again."""
        self._step: list[_MicroBatch] = []
        self._fault: str | None = None
        self._refusal: str | None = None
        self._own_sums: list[Tensor] = []
        self._sum_dtype = torch.float32
        self._had_gradients: list[Tensor] = []
        self._graphs: list[Any] = []
        self._hooks = ExitStack()

    def start(self) -> None:
        if self.is_on:
            return
        self.is_on = True
        for module in filter(wrappers.is_ddp, self._model.modules()):
            states = (state for _, state in getattr(module, "_comm_hooks", ()))
            if not all(each is None or isinstance(each, dist.ProcessGroup) for each in states):
                self.refuse("DDP's communication hook has a state, which a rerun would change")
        for each in self._parameters.tensors if self._world_size > 1 else ():
            if each.requires_grad and type(each) is nn.Parameter:
                self._hooks.enter_context(each.register_post_accumulate_grad_hook(self._note))

    def release(self) -> None:
        self._hooks.close()
        self.end_step()

    def expect(self, is_scheduled: bool) -> None:
        is_wide = is_scheduled and self._device.type != "mps"
        self._sum_dtype = torch.float64 if is_wide else torch.float32

    def why_impossible(self) -> str | None:
        return self._refusal or self._fault or (None if self._step else "it has no batch")

    def request(self) -> None:
        self.is_requested = True

    @torch.no_grad()
    def attempt(self) -> Attempt:
        names, measures = [], []
        for name, each in zip(self._parameters.names, self._parameters.tensors, strict=True):
            if each.grad is not None:
                values = _real(elements(weights.local(each.grad)))
                values = values.cpu() if values.is_mps else values
                names.append(name)
                measures.append(values.sum(dtype=torch.float64))
                measures.append(torch.linalg.vector_norm(values, dtype=torch.float64))
        numbers = _numbers(measures)
        own_sums = _numbers(self._own_sums)
        return Attempt(names, numbers[::2], numbers[1::2], own_sums, _reductions(self._graphs))

    def watch_generators(self) -> Callable[[], bool]:
        return rng.watch_all_generators()

    def note_loss(self, loss: Tensor) -> None:
        if self.is_on:
            self._graphs.append(loss.grad_fn)

    def keep(self, batch: Any, details: Any = None) -> None:
        """The trainer's adapter calls this just before each micro-batch's first forward pass."""
        if not self.is_on or self._fault or self._refusal:
            return
        try:
            batch = _copied(batch)
        except Exception as error:
            self._fault = f"its batch cannot be copied ({describe(error)[:200]})"
        switches = wrappers.reduction_switches(self._model)
        self._step.append(_MicroBatch(batch, rng.capture(self._device), switches, details))

    def refuse(self, reason: str) -> None:
        """Say that no further step of this launch can be run again."""
        self._refusal = self._refusal or reason

    def end_step(self) -> None:
        self._step, self._own_sums, self._graphs, self._fault = [], [], [], None

    def clear_gradients(self) -> None:
        self.is_requested, self._own_sums, self._graphs = False, [], []
        tensors = self._parameters.tensors
        self._had_gradients = [each for each in tensors if each.grad is not None]
        for each in tensors:
            each.grad = None

    def refill_gradients(self) -> None:
        """A loop that clears in place has zeros for unused parameters, and decays those too."""
        while self._had_gradients:
            if (each := self._had_gradients.pop()).grad is None:
                each.grad = torch.zeros_like(each)

    def batches(self) -> Iterator[tuple[Any, Any]]:
        """Yield each micro-batch and its details, with generators and wrappers set as they were."""
        for self.current, each in enumerate(self._step):  # noqa: B020
            batch = _copied(each.batch)
            rng.restore(each.generators, self._device)
            for owner, name, value in each.switches:
                setattr(owner, name, value)
            yield batch, each.details

    def replay(self, train: Callable[[Any, Any], object]) -> None:
        """Call a trainer's function for each of `batches()`, from within its update."""
        switches = wrappers.reduction_switches(self._model)
        with torch.enable_grad():
            for batch, details in self.batches():
                train(batch, details)
        for owner, name, value in switches:
            setattr(owner, name, value)

    @torch.no_grad()
    def copy_replicas_from(self, rank: int) -> bool:
        found: list[Any] = list(filter(wrappers.is_ddp, self._model.modules()))
        tensors = [each for each in self._parameters.tensors if each.requires_grad]
        is_plain_ddp = (
            len(found) == 1
            and not found[0].parameters_to_ignore
            and dist.get_world_size(found[0].process_group) == self._world_size
            and set(tensors) <= set(found[0].parameters())
            and not any(map(wrappers.is_dtensor, tensors))
        )
        if not is_plain_ddp:
            return False
        for parameter in tensors:
            states = [optimizer.state.get(parameter, {}) for optimizer in self._optimizers]
            moments = [value for each in states for value in each.values()]
            for tensor in (parameter, *(each for each in moments if isinstance(each, Tensor))):
                sent = tensor.detach().to(self._device).contiguous()
                dist.broadcast(sent, rank)
                tensor.copy_(sent)
        return True

    def _note(self, parameter: Tensor) -> None:
        """This runs before DDP reduces the gradient."""
        if parameter.grad is not None:
            values = _real(elements(parameter.grad.detach()))
            self._own_sums.append(values.sum(dtype=self._sum_dtype))


def _copied(batch: Any) -> Any:
    """A step may change its batch in place. `deepcopy` alone would copy a view's whole storage."""
    tensors = (each for _, each in arrays_in(batch) if isinstance(each, Tensor))
    memo = {id(e): e.detach().clone().requires_grad_(e.requires_grad) for e in tensors}
    return copy.deepcopy(batch, memo)


def _reductions(roots: Sequence[Any]) -> dict[str, int]:
    """Each term of a loss ends in one. Other operations come and go with caches and hooks."""
    nodes, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [child for child, _ in node.next_functions]
    return Counter(name for node in nodes if _REDUCTION.search(name := node.name()))


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values) if values.is_complex() else values


def _numbers(scalars: Sequence[Tensor]) -> list[float]:
    return torch.stack([each.to(scalars[0].device) for each in scalars]).tolist() if scalars else []
