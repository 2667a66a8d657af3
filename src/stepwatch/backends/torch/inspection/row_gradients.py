"""How much each row of a batch adds to the gradient, read off the backward pass as it runs.

The hook sits on a node of the step's own autograd graph. So it needs no second pass and nothing on
the model, and it covers a loss that is computed outside the model.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor

_SEARCHED_NODES = 24
_LINEAR = re.compile(
    "(Mean|Sum|Add|Sub|Rsub|Mul|Div|Neg|NllLoss(2D)?|Gather|Index|Select|Slice|Where|MaskedFill"
    "|MaskedSelect|Cat|Stack|(Unsafe)?View|Reshape(Alias)?|(Un)?[Ss]queeze|Expand|Permute"
    "|Transpose|T|Clone|Alias|ToCopy)Backward"
)
"""Behind only such nodes lie the unreduced losses, whose gradients are the same for any data."""


class RowGradients:
    """Finds the smallest tensor near the loss that has one row for each sample."""

    def __init__(self) -> None:
        self._path: tuple[int, ...] | None = None
        self._failures = 0

    def watch(self, loss: Tensor, rows: int, found: list[Tensor]) -> None:
        """During the backward pass, append the rows' sizes to `found`."""
        if loss.grad_fn is None or torch.compiler.is_compiling():
            return
        edge = self._follow(loss, rows)
        if edge is None:
            self._failures += 1
            if self._failures & (self._failures - 1) == 0:  # Search ever more rarely.
                self._path = _search(loss, rows)
                edge = self._follow(loss, rows)
        if edge is not None:
            self._failures = 0
            node, slot = edge
            node.register_prehook(lambda grads: _measure(grads[slot], found))

    def _follow(self, loss: Tensor, rows: int) -> tuple[Any, int] | None:
        if self._path is None:
            return None
        node: Any = loss.grad_fn
        slot = 0
        for branch in self._path:
            edges = node.next_functions if node is not None else ()
            if branch >= len(edges):
                return None
            node, slot = edges[branch]
        return (node, slot) if _elements(node, slot, rows) else None


def _search(loss: Tensor, rows: int) -> tuple[int, ...] | None:
    """Return the branches that lead from the loss to that tensor.

    Of equally small ones it takes the nearest, which in a language model is the last hidden state.
    Further in, an unstable layer may magnify the gradient of a sound sample.
    """
    queue: list[tuple[Any, int, tuple[int, ...], bool]] = [(loss.grad_fn, 0, (), True)]
    best, smallest = None, (True, math.inf)
    for count, (node, slot, path, is_linear) in enumerate(queue):
        if count >= _SEARCHED_NODES * (4 if smallest[0] else 1):
            break
        size = _elements(node, slot, rows)
        if size and (is_linear, size) < smallest:
            best, smallest = path, (is_linear, size)
        if best and not smallest[0] and path[: len(best)] == best and len(path) > len(best) + 6:
            continue
        stays_linear = is_linear and bool(_LINEAR.match(node.name()))
        for branch, (child, place) in enumerate(node.next_functions):
            if child is not None and not _is_weight(child):
                queue.append((child, place, (*path, branch), stays_linear))
    return best


def _is_weight(node: Any, depth: int = 2) -> bool:
    """Whether the node yields a parameter, perhaps transposed or cast."""
    if hasattr(node, "variable"):
        return True
    edges = node.next_functions
    is_view = node.name().startswith(("TBackward", "ToCopy", "Transpose", "Permute"))
    return bool(depth and is_view and edges[0][0] and _is_weight(edges[0][0], depth - 1))


def _elements(node: Any, slot: int, rows: int) -> int:
    """Return the size of a node's output, or 0 unless it has `rows` rows."""
    try:
        shape = node._input_metadata[slot].shape
    except (AttributeError, IndexError, RuntimeError):  # No node, or a nested tensor.
        return 0
    return math.prod(shape) if len(shape) > 1 and shape[0] == rows else 0


def _measure(grad: Any, found: list[Tensor]) -> None:
    """Take each row's norm. For a sequence, also that of its sum, in which errors can add up."""
    if type(grad) is not Tensor or grad.layout is not torch.strided or grad.is_complex():
        return
    if grad.requires_grad:
        grad = grad.detach()
    wide = grad.dtype if grad.dtype.itemsize > 2 else torch.float32
    found.append(torch.linalg.vector_norm(grad, dim=tuple(range(1, grad.ndim)), dtype=wide))
    if grad.ndim == 3 and grad.shape[1] > 1:
        found.append(torch.linalg.vector_norm(grad.sum(1, dtype=wide), dim=1))
