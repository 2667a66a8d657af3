"""Saves and restores a rank's position in its data."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset

from stepwatch.backends.torch.state import rng
from stepwatch.utils.messages import INEXACT


class DataPosition:
    """Saves a loader's own state if it has one, and otherwise replays it from the epoch's start.

    A replay gives the same order only if the RNG state is restored at two moments: when the
    iterator is created, and at its first batch. Samplers and workers draw their seeds at one or the
    other.
    """

    def __init__(self, loaders: Sequence[Any], warn: Callable[[str], None]) -> None:
        self._loaders = loaders
        self._warn = warn
        self._marks: dict[str, Any] = {}
        self._held_states: list[Any] | None = None
        self.has_state = all(
            hasattr(each, "state_dict") and hasattr(each, "load_state_dict") for each in loaders
        )

    def mark(self, moment: str) -> None:
        """Record the RNG state at `iter` (creating the iterator) or `first` (the first fetch)."""
        if moment == "iter":
            self._marks, self._held_states = {}, None
        self._marks[moment] = self._generators_now()

    def hold_states(self) -> None:
        """Keep the loaders' state from before the iterator ends, which each records differently."""
        self._held_states = self._states()

    def state_dict(self) -> dict[str, Any]:
        states = self._held_states or self._states()
        return {
            "marks": self._marks,
            "generators": self._generators_now()["own"],
            "loaders": states,
        }

    def between_epochs(self, saved: dict[str, Any], *, exhausts: bool) -> None:
        """Restore the loaders to their state at the end of an epoch."""
        for loader, state in zip(self._loaders, saved["loaders"] or (), strict=False):
            loader.load_state_dict(state)
            iterator = iter(loader)
            if exhausts:
                next(iterator, None)
        if not saved["loaders"]:
            self.start_persistent_workers()
        self._set_own(saved["generators"])

    def within_epoch(
        self, saved: dict[str, Any], start: Callable[[], Iterator[Any]], *, batches: int, epoch: int
    ) -> Iterator[Any]:
        """Return the iterator from `start`, advanced by `batches`. The caller restores the RNG."""
        self._marks = saved["marks"]
        if saved["loaders"] and self.has_state:
            for loader, state in zip(self._loaders, saved["loaders"], strict=True):
                loader.load_state_dict(state)
            iterator = start()
        else:
            if epoch:
                self.start_persistent_workers()
            self._go_to("iter")
            iterator = start()
            self._go_to("first")
            next(iterator, None)
            before = rng.capture()
            for _ in range(batches - 1):  # Not `islice`, whose `iter` would reset some iterators.
                next(iterator, None)
            if rng.has_moved(before) and any(map(_is_stream, self._loaders)):
                self._warn(f"{INEXACT}: the data stream draws from the global random generator")
        self._set_own(saved["generators"])
        return iterator

    def _states(self) -> list[Any] | None:
        return [each.state_dict() for each in self._loaders] if self.has_state else None

    def start_persistent_workers(self) -> None:
        """Start persistent workers now, because they draw their seeds only in the first epoch."""
        for loader in self._loaders:
            if getattr(loader, "persistent_workers", False):
                iter(loader)
                self._warn(f"{INEXACT}: persistent loader workers restart with new seeds")

    def _own_generators(self) -> list[torch.Generator]:
        owners = []
        for loader in self._loaders:
            batch_sampler = getattr(loader, "batch_sampler", None)
            owners += [
                loader,
                *(getattr(each, "sampler", None) for each in (loader, batch_sampler)),
            ]
        found = (getattr(owner, "generator", None) for owner in owners)
        return [each for each in found if isinstance(each, torch.Generator)]

    def _generators_now(self) -> dict[str, Any]:
        return {
            "global": rng.capture(),
            "own": [each.get_state() for each in self._own_generators()],
        }

    def _go_to(self, moment: str) -> None:
        if moment in self._marks:
            rng.restore(self._marks[moment]["global"])
            self._set_own(self._marks[moment]["own"])

    def _set_own(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._own_generators(), states, strict=False):
            generator.set_state(state)


def _is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset) or not hasattr(
        loader, "__len__"
    )
