"""The hyperparameters that a script asks for, which outrank those in a checkpoint."""

import contextlib
import gc
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stepwatch.backends.torch.state import plain_data

_RATES = ("lr", "initial_lr")
_SCHEDULED = (*_RATES, "momentum", "betas")
_NOT_SETTINGS = ("params", "param_names", "initial_lr", "last_epoch", "verbose", "optimizer")


class Hyperparameters:
    """Build it before a checkpoint is loaded, and call `reapply` afterwards."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        unlisted: Sequence[Any] = (),
    ) -> None:
        """`unlisted` are schedulers that stepwatch has found by itself, in some launches only."""
        self._optimizers = optimizers
        self._schedulers = [
            each for each in (*schedulers, *unlisted) if hasattr(each, "state_dict")
        ]
        self.is_used = any(each.state for each in optimizers) or any(map(_position, schedulers))
        self._groups = [[_copied(g) for g in each.param_groups] for each in optimizers]
        self._states = [_state_of(each) for each in self._schedulers]
        self.settings: dict[str, Any] = {}
        if optimizers:
            self.settings["optimizer"] = ", ".join(map(_optimizer_name, optimizers))
            self.settings["scheduler"] = ", ".join(type(s).__name__ for s in schedulers) or None
        for name, number, index, key in self._group_settings():
            group = self._groups[number][index]
            self.settings[name] = group.get("initial_lr", group[key]) if key == "lr" else group[key]
        for name, scheduler, key in self._scheduler_settings():
            self.settings[name] = getattr(scheduler, key)

    def reapply(self, changed: Mapping[str, Sequence[Any]]) -> list[str]:
        """Put back the settings that differ from those that the saved run asked for.

        It returns those that only seemed to differ, since the optimizer has been in use.
        """
        unchanged = []
        replays = [self._can_replay(number) for number in range(len(self._optimizers))]
        to_replay = set(range(len(replays))) if "scheduler" in changed else set()
        for name, number, index, key in self._group_settings():
            if name in changed:
                to_replay.add(number)
                group, asked = self._optimizers[number].param_groups[index], self._groups[number]
                if self.is_used and _copied(group).get(key) == self.settings[name]:
                    unchanged.append(name)
                elif key != "lr" or self.is_used:
                    _set(group, key, asked[index][key])
                elif not replays[number]:
                    self._rescale(number, index, *changed[name])
        for name, scheduler, key in self._scheduler_settings():
            if name in changed:
                setattr(scheduler, key, self.settings[name])
                to_replay |= {n for n, o in enumerate(self._optimizers) if _drives(scheduler, o)}
        for number in to_replay:
            if replays[number]:
                self._replay(number)
        return unchanged

    def _group_settings(self) -> Iterator[tuple[str, int, int, str]]:
        """Yield each setting's name, its optimizer's and its group's index, and its key."""
        places = [(n, i) for n, groups in enumerate(self._groups) for i in range(len(groups))]
        for overall, (number, index) in enumerate(places):
            optimizer = self._optimizers[number]
            # Some optimizers count their steps in the groups.
            is_torch = type(optimizer).__module__.startswith("torch.")
            arguments = inspect.signature(type(optimizer).__init__).parameters
            for key in self._groups[number][index]:
                is_argument = is_torch or key in arguments or key in ("lr", "weight_decay")
                if is_argument and key not in _NOT_SETTINGS:
                    name = key if len(places) == 1 else f"{key}/group{overall}"
                    yield name, number, index, key

    def _scheduler_settings(self) -> Iterator[tuple[str, Any, str]]:
        parts = [part for each in self._schedulers for part in _parts(each)]
        for number, part in enumerate(parts):
            for key in inspect.signature(type(part).__init__).parameters:
                if key not in _NOT_SETTINGS and _is_plain(vars(part).get(key, ...)):
                    yield f"scheduler{number or ''}/{key}", part, key

    def _own_schedulers(self, number: int) -> list[tuple[Any, Any]]:
        pairs = zip(self._schedulers, self._states, strict=True)
        return [pair for pair in pairs if _drives(pair[0], self._optimizers[number])]

    def _can_replay(self, number: int) -> bool:
        own = self._own_schedulers(number)
        has_same_groups = len(self._groups[number]) == len(self._optimizers[number].param_groups)
        return (
            bool(own)
            and has_same_groups
            and not self.is_used
            and all(state is not None and _is_by_steps(each) for each, state in own)
        )

    def _replay(self, number: int) -> None:
        """Step the new schedule from its start, since most compute a rate from the one before."""
        own, groups = self._own_schedulers(number), self._optimizers[number].param_groups
        positions = [_position(each) for each, _ in own]
        for group, asked in zip(groups, self._groups[number], strict=True):
            for key in asked.keys() & _SCHEDULED:
                _set(group, key, asked[key])
        for scheduler, state in own:
            scheduler.load_state_dict(plain_data.unpack(state))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for step in range(max(positions)):
                for (scheduler, _), position in zip(own, positions, strict=True):
                    if step < position:
                        scheduler.step()

    def _rescale(self, number: int, index: int, old: float | None, new: float | None) -> None:
        """Keep any decay so far, such as a plateau's, and apply it to the new rate."""
        group = self._optimizers[number].param_groups[index]
        for key in group.keys() & _RATES:
            _set(group, key, new * (float(group[key]) / old) if old and new else new)
        for scheduler, _ in self._own_schedulers(number):
            for part in _parts(scheduler):
                if index < len(getattr(part, "base_lrs", ())):
                    part.base_lrs[index] = new


def unlisted_schedulers(optimizers: Sequence[Optimizer], listed: Sequence[Any]) -> dict[str, Any]:
    """Find the schedulers that a loop steps itself. An optimizer does not know its schedulers."""
    known = {id(part) for each in listed for part in _parts(each)}
    classes = set(_subclasses(LRScheduler))
    found = [each for each in gc.get_objects() if type(each) in classes]
    known |= {id(part) for each in found for part in _parts(each) if part is not each}
    named = [
        (f"{type(each).__name__} of optimizer {number}", each)
        for number, optimizer in enumerate(optimizers)
        for each in found
        if id(each) not in known and _drives(each, optimizer) and _state_of(each) is not None
    ]
    names = [name for name, _ in named]
    # Two of one kind could not be told apart after a restart.
    return {name: each for name, each in sorted(named, key=lambda n: n[0]) if names.count(name) < 2}


def _subclasses(cls: type) -> Iterator[type]:
    each: type
    for each in cls.__subclasses__():
        yield each
        yield from _subclasses(each)


def _drives(scheduler: Any, optimizer: Optimizer) -> bool:
    driven = getattr(scheduler, "optimizer", None)
    return driven is optimizer or getattr(driven, "optimizer", None) is optimizer


def _parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for each in getattr(scheduler, "_schedulers", ()):
        yield from _parts(each)


def _position(scheduler: Any) -> int:
    return next((p.last_epoch for p in _parts(scheduler) if hasattr(p, "last_epoch")), 0)


def _is_by_steps(scheduler: Any) -> bool:
    parts = list(_parts(scheduler))
    if not all(isinstance(p, LRScheduler) and not isinstance(p, ReduceLROnPlateau) for p in parts):
        return False
    arguments = inspect.signature(scheduler.step).parameters.values()
    return all(a.default is not a.empty for a in arguments) and type(_position(scheduler)) is int


def _state_of(scheduler: Any) -> Any:
    with contextlib.suppress(Exception):
        return plain_data.pack(scheduler.state_dict())
    return None


def _optimizer_name(optimizer: Any) -> str:
    return type(getattr(optimizer, "optim", optimizer)).__name__


def _copied(group: Mapping[str, Any]) -> dict[str, Any]:
    values = {k: v.item() if isinstance(v, Tensor) and not v.ndim else v for k, v in group.items()}
    return {key: value for key, value in values.items() if _is_plain(value)}


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), Tensor):  # A captured optimizer holds on to the address.
        group[key].fill_(value)
    else:
        group[key] = value


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, bool | int | float | str)
