"""Undoes what a skipped step's forward pass has done to buffers, such as BatchNorm's statistics."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepwatch.backends.torch.parameters import Parameters
from stepwatch.backends.torch.weights import local
from stepwatch.utils.messages import warn

_LARGE = 1 << 14
_TRIAL_CALLS = 4
_flatten: Any = torch._utils._flatten_dense_tensors
_unflatten: Any = torch._utils._unflatten_dense_tensors


class _Slot(NamedTuple):
    buffers: dict[str, Any]
    name: str

    def get(self) -> Tensor | None:
        buffer: Any = self.buffers[self.name] if self.name in self.buffers else None  # noqa: SIM401
        is_plain = isinstance(buffer, Tensor) and buffer.layout is torch.strided
        return buffer if is_plain and not nn.parameter.is_lazy(buffer) else None


class _Constant:
    """A large buffer that has not been seen to change, such as a GPTQ layer's packed weights."""

    def __init__(self, slot: _Slot, buffer: Tensor) -> None:
        self.slot, self.buffer, self._version = slot, buffer, _version(buffer)
        # Writing to `.data` shows only in the values, so they are compared in the first steps.
        is_packed = not buffer.is_floating_point() or buffer.dtype.itemsize == 1
        self.on_cpu = None if is_packed else local(buffer).detach().to("cpu", copy=True)
        self._calls = 0

    def has_changed(self) -> bool:
        if self.slot.get() is not self.buffer or _version(self.buffer) != self._version:
            return True
        return self.on_cpu is not None and not torch.equal(local(self.buffer).cpu(), self.on_cpu)

    def passes_trial(self) -> None:
        self._calls += 1
        if self._calls >= _TRIAL_CALLS:
            self.on_cpu = None


class RunningStatistics:
    """Keeps a copy, on their device, of the persistent buffers that are small or that change."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._covered: object = None
        self._slots: list[_Slot] = []
        self._constants: list[_Constant] = []
        self._kept: list[tuple[_Slot, Tensor]] = []
        self._kinds: list[object] = []
        self._copies: list[Tensor] = []

    def keep(self) -> None:
        if self._covered is not self._parameters.tensors:  # The model may have gained modules.
            self._covered = self._parameters.tensors
            self._sort_buffers()
        elif self._constants:
            self._slots += [each.slot for each in self._take_changed()]
            for each in self._constants:
                each.passes_trial()
        if self._slots:
            self._copy()

    # A buffer may have been made in inference mode, and could not be written to outside it.
    @torch.inference_mode()
    def put_back(self, condition: Tensor | None = None) -> None:
        if condition is not None and self._have_changed_only_in_place():
            self._put_back_where(condition)
            return
        if condition is not None and not condition:  # This waits for the device.
            return
        pairs = list(zip(self._kept, self._copies, strict=True))
        for each in self._take_changed():
            self._slots.append(each.slot)
            if each.on_cpu is not None:
                pairs.append(((each.slot, each.buffer), each.on_cpu))
            elif each.slot.get() is not each.buffer:
                pairs.append(((each.slot, each.buffer), local(each.buffer)))
            else:
                warn(
                    f"the large buffer {each.slot.name} first changed in a skipped step, so that "
                    "change stays. Later ones are undone."
                )
        for (slot, buffer), kept in pairs:
            # A module may assign a new tensor instead of updating its own.
            slot.buffers[slot.name], piece = buffer, local(buffer)
            if not _is_expanded(piece):
                (piece if piece.shape == kept.shape else piece.resize_(kept.shape)).copy_(kept)

    def _have_changed_only_in_place(self) -> bool:
        return not any(each.has_changed() for each in self._constants) and all(
            slot.get() is buffer and local(buffer).shape == kept.shape
            for (slot, buffer), kept in zip(self._kept, self._copies, strict=True)
        )

    def _sort_buffers(self) -> None:
        changing = {(id(each.buffers), each.name) for each in self._slots}
        self._slots, self._constants = [], []
        for slot in self._all_slots():
            buffer, is_known = slot.get(), (id(slot.buffers), slot.name) in changing
            if buffer is None or is_known or local(buffer).numel() <= _LARGE:
                self._slots.append(slot)
            else:
                self._constants.append(_Constant(slot, buffer))

    def _all_slots(self) -> Iterator[_Slot]:
        for module in self._parameters.model.modules():
            for name in module._buffers.keys():  # noqa: SIM118 (TorchScript's is no dict)
                if name not in module._non_persistent_buffers_set:
                    yield _Slot(module._buffers, name)

    def _take_changed(self) -> list[_Constant]:
        changed = [each for each in self._constants if each.has_changed()]
        self._constants = [each for each in self._constants if each not in changed]
        return changed

    @torch.no_grad()
    def _copy(self) -> None:
        self._kept = [(slot, buffer) for slot in self._slots if (buffer := slot.get()) is not None]
        pieces = [local(buffer) for _, buffer in self._kept]
        kinds: list[object] = [(each.shape, each.dtype, each.device) for each in pieces]
        if kinds != self._kinds:
            self._kinds, self._copies = kinds, [each.clone() for each in pieces]
        elif pieces:
            torch._foreach_copy_(self._copies, pieces)

    def _put_back_where(self, condition: Tensor) -> None:
        """Join the buffers of each kind, since `where` has no form for many tensors at once."""
        by_kind: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for (_, buffer), kept in zip(self._kept, self._copies, strict=True):
            if not _is_expanded(piece := local(buffer)):
                by_kind[piece.dtype, piece.device].append((piece, kept))
        for pairs in by_kind.values():
            pieces, copies = map(list, zip(*pairs, strict=True))
            chosen = torch.where(condition.to(pieces[0].device), _flatten(copies), _flatten(pieces))
            torch._foreach_copy_(pieces, list(_unflatten(chosen, pieces)))


def _is_expanded(piece: Tensor) -> bool:
    """torch refuses to write to such a tensor, so its module cannot have either."""
    return 0 in piece.stride() and not piece.is_contiguous()


def _version(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else buffer._version
