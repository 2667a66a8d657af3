"""Makes the live state equal to a fingerprint, with tensors from the checkpoint."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim import Optimizer

from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.state import stored_tensors
from stepwatch.backends.torch.state.digests import digest, is_plain
from stepwatch.backends.torch.state.fingerprint import Fingerprint
from stepwatch.backends.torch.state.live_state import BUFFER, OPTIMIZER, LiveState
from stepwatch.backends.torch.weights import local
from stepwatch.utils.patches import Patches


class Repair:
    """Building it compares and searches, and changes nothing. `apply` puts back what it can.

    Attributes:
        mended: The names of what `apply` puts back.
        differs: The names of what will still differ.
    """

    def __init__(
        self,
        live: LiveState,
        saved: Fingerprint,
        folder: Path,
        *,
        ignored: Collection[str] = (),
        digest_of: Callable[[str, Tensor], str] = lambda name, tensor: digest(tensor),
    ) -> None:
        self._live = live
        self._entries = {name: (states, key) for name, states, key in live.optimizer_entries()}
        self._edits: list[Callable[[], object]] = []
        self.mended: list[str] = []
        self.differs: list[str] = []
        tensors, scalars = live.tensors, live.scalars
        now = {name: digest_of(name, each) for name, each in tensors.items() if name not in ignored}
        wrong = {k: v for k, v in saved.tensors.items() if now.get(k) != v and k not in ignored}
        likes = {name: self._sharded_like(name) for name in wrong if name in saved.sharded}
        found = stored_tensors.find(folder, {v: likes.get(k) for k, v in wrong.items()})
        for name, wanted in wrong.items():
            value = found.get(wanted)
            edit = None if value is None else self._tensor_edit(name, value, likes.get(name))
            self._note(name, edit, _how(now.get(name), wanted))
        for name, value in saved.scalars.items():
            if repr(scalars.get(name)) != repr(value) and name not in ignored:
                self._note(name, self._assignment(name, value))
        for name in {**now, **scalars}.keys() - {*saved.tensors, *saved.scalars, *ignored}:
            self._note_surplus(name)

    @torch.no_grad()
    def apply(self) -> None:
        for edit in self._edits:
            edit()

    def _note(self, name: str, edit: Callable[[], object] | None, how: str = "") -> None:
        if edit is None:
            self.differs.append(name + how)
        else:
            self.mended.append(name)
            self._edits.append(edit)

    def _note_surplus(self, name: str) -> None:
        container, key = self._live.slots[name]
        if name.startswith(OPTIMIZER) and isinstance(container, dict):
            self._note(name, lambda: container.pop(key))  # It is another rank's.
        elif not name.startswith(BUFFER):  # A new buffer is a cache, or the load would have failed.
            self._note(name, None, " (not in the checkpoint)")

    def _owner(self, name: str) -> Any:
        """Return the parameter whose optimizer state `name` is."""
        return self._entries.get(name.partition("/")[0], (None, None))[1]

    def _sharded_like(self, name: str) -> Tensor | None:
        slot = self._live.slots.get(name)
        like = slot.value if slot else self._owner(name)
        return like if wrappers.is_dtensor(like) else None

    def _tensor_edit(self, name: str, value: Tensor, like: Any) -> Callable[[], object] | None:
        slot = self._live.slots.get(name)
        current = slot.value if slot and isinstance(slot.value, Tensor) else None
        if not is_plain(value) or (current is not None and not is_plain(current)):
            return None
        if name.startswith(OPTIMIZER):
            return self._assignment(name, self._placed(name, value, current, like))
        if current is None:
            device = next((each.device for each in self._live.parameters.values()), "cpu")
            return self._assignment(name, value.to(device, copy=True)) if slot else None
        if value.dtype != current.dtype:  # The script has chosen another precision.
            return None
        if value.shape == local(current).shape and (
            current.is_contiguous() or current.requires_grad
        ):
            return lambda: copy_into(current, value)
        # A buffer may have grown, but a smaller one may not fit the model that the script built.
        fits = name.startswith(BUFFER) and like is None and value.numel() >= current.numel()
        return self._assignment(name, value.to(current.device, copy=True)) if fits else None

    def _placed(self, name: str, value: Tensor, current: Tensor | None, like: Any) -> Tensor:
        """Return optimizer state as a new tensor, since the load may have changed its dtype."""
        if like is not None:
            sharded: Tensor = torch.empty_like(like, dtype=value.dtype, requires_grad=False)
            local(sharded).copy_(value)
            return sharded
        home = self._owner(name) if current is None and value.ndim else current
        return value.to(getattr(home, "device", "cpu"), copy=True)

    def _assignment(self, name: str, value: Any) -> Callable[[], object] | None:
        slot = self._live.slots.get(name)
        entry, _, key = name.partition("/")
        if slot is None and entry in self._entries and "/" not in key:
            states, owner = self._entries[entry]
            return lambda: states.setdefault(owner, {}).update({key: value})
        if slot is None or isinstance(slot.container, tuple):
            return None
        return lambda: slot.container.__setitem__(slot.key, value)


def _how(now: str | None, saved: str) -> str:
    if now is None:
        return " (missing)"
    old, new = saved.rpartition(" ")[0], now.rpartition(" ")[0]
    return "" if old == new else f" (saved as {old}, now {new})"


def copy_into(tensor: Tensor, value: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        local(tensor).copy_(value)


def set_trainable(live: LiveState, frozen: Collection[str]) -> list[str]:
    """Freeze and unfreeze parameters as they were at the save, and return those that changed."""
    changed = [k for k, each in live.parameters.items() if each.requires_grad == (k in frozen)]
    for name in changed:
        live.parameters[name].requires_grad_(name not in frozen)
    return changed


def match_pruning(model: nn.Module, names: Collection[str]) -> None:
    """Add or remove `torch.nn.utils.prune`'s masks, so that the parameters have these names."""
    modules = dict(wrappers.named_modules(model))
    for name, _ in list(wrappers.named_parameters(model)):
        path, _, key = name.rpartition(".")
        if name not in names and f"{name}_orig" in names:
            prune.identity(modules[path], key)
        elif name not in names and name.removesuffix("_orig") in names:
            prune.remove(modules[path], key.removesuffix("_orig"))


def add_missing_groups(
    live: LiveState, saved: Sequence[Sequence[Sequence[str]]], patches: Patches
) -> None:
    """Add the parameter groups that the saved run added while it trained."""
    for optimizer, groups, wanted in zip(live.optimizers, live.groups, saved, strict=False):
        missing = wanted[len(groups) :]
        if not missing or any(name not in live.parameters for each in missing for name in each):
            continue
        added = [[live.parameters[name] for name in each] for each in missing]
        for parameters in added:
            optimizer.add_param_group({"params": parameters})
        _allow_adding_again(optimizer, added, patches)


def _allow_adding_again(optimizer: Optimizer, added: list[list[Tensor]], patches: Patches) -> None:
    """A script may remember in a variable of its own that it has added a group."""
    known = {frozenset(parameters) for parameters in added}

    def add(original: Callable[[dict[str, Any]], None], group: Mapping[str, Any]) -> None:
        given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        if frozenset(each[1] if isinstance(each, tuple) else each for each in given) not in known:
            original({**group, "params": given})

    patches.wrap(optimizer, "add_param_group", add)
