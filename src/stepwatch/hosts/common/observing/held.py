"""Which losses' gradients an optimizer holds, as far as that shows from outside the loop."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from stepwatch.backends.torch import weights
from stepwatch.backends.torch.norms import mixed_norms
from stepwatch.backends.torch.update import TorchUpdate

_SCALING = "MulBackward0"
_DIVISION = "DivBackward0"


class Held:
    """The backward passes since an optimizer last stepped, or since its gradients were cleared."""

    def __init__(self, update: TorchUpdate) -> None:
        self.update = update
        self.most_passes = 0
        """The most that any update has had, which is the loop's accumulation."""
        self.is_clipped_by_torch = False
        """Whether the latest update was, so that measuring can wait for that call."""
        self.is_edited = False
        """Whether the loop changes the gradients in a way that stepwatch does not know."""
        self.updates = 0
        self.reset()

    @property
    def parameters(self) -> Sequence[Tensor]:
        return self.update.gradients.parameters.tensors

    def reset(self) -> None:
        self.passes = 0
        self.has_norm = False
        """Whether the loop has asked torch for the norm since the last backward pass."""
        self.clip_norm: float | None = None
        self.has_been_clipped = False
        self._total: Tensor | None = None
        self._is_known = True
        self._divisors: set[float | None] = set()
        self._sentinel: tuple[Tensor, tuple[int, int] | None] | None = None
        self.update.gradients.is_ahead = False

    def add(self, loss: Tensor | None, divisor: float | None) -> None:
        self.passes += 1
        self.has_norm = self.has_been_clipped = self.update.gradients.is_ahead = False
        self._divisors.add(divisor)
        if loss is None:
            self._is_known = False
        else:
            self._total = loss if self._total is None else self._total + loss.to(self._total.device)
        self.mark()

    def loss(self) -> Tensor | None:
        """The sum. The short last update of an epoch would seem to have a lower loss."""
        if self._total is None or not self._is_known:
            return None
        if self.passes < self.most_passes and self._divisors == {self.most_passes}:
            return self._total * (self.most_passes / self.passes)
        return self._total

    def mark(self) -> None:
        self._sentinel = None
        for each in self.parameters:
            if version := _version(each):
                self._sentinel = each, version
                return

    def was_touched(self) -> bool:
        return self._sentinel is not None and _version(self._sentinel[0]) != self._sentinel[1]

    def was_cleared(self) -> bool:
        if not self.was_touched():
            return False
        grads = [weights.local(each.grad) for each in self.parameters if each.grad is not None]
        return not (grads and mixed_norms(grads).any())

    def owns(self, grad: Tensor) -> bool:
        return any(each.grad is grad for each in self.parameters)

    def versions(self) -> list[tuple[int, int] | None]:
        return list(map(_version, self.parameters))


def _version(parameter: Tensor) -> tuple[int, int] | None:
    grad = parameter.grad
    return None if grad is None else (id(grad), weights.local(grad)._version)


def divisor_of(loss: Tensor, *, is_scaled: bool) -> float | None:
    """Return the N of `loss / N`, if that is how the loss was made."""
    node: Any = loss.grad_fn
    if is_scaled and node is not None and node.name() == _SCALING:
        node = node.next_functions[0][0]
    if node is None or node.name() != _DIVISION or node.next_functions[1][0] is not None:
        return None
    other = node._saved_other
    return float(other) if not isinstance(other, Tensor) or other.is_cpu else None


def reaches(losses: Iterable[Any], parameters: Collection[Tensor]) -> bool:
    """Whether a backward pass would get to a parameter. The nearest is usually a few nodes away."""
    nodes = [node for each in losses if (node := getattr(each, "grad_fn", None)) is not None]
    seen = set(nodes)
    for node in nodes:
        # A reentrant activation checkpoint hides the parameters inside it.
        if getattr(node, "variable", None) in parameters or "CheckpointFunction" in node.name():
            return True
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
    return False
