"""Saves and restores a rank's position in its data."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from stepwatch.api.ranks import Ranks
from stepwatch.backends.torch.state import rng
from stepwatch.backends.torch.state.data_settings import batch_size_of
from stepwatch.backends.torch.state.seen_samples import SeenSamples
from stepwatch.utils.patches import Patches

_PROBED_SAMPLES = 4


class Place(NamedTuple):
    """Where a resume continues in an epoch, in this launch's batches."""

    done: int
    left: int | None = None
    """If the rest of the epoch was put into new batches, their number."""


class DataPosition:
    """Saves a loader's own state if it has one, and otherwise replays it from the epoch's start.

    A replay gives the same order only if the RNG state is restored at two moments: when the
    iterator is created, and at its first batch. Samplers and workers draw their seeds at one or the
    other.
    """

    def __init__(self, loaders: Sequence[Any], doubt: Callable[[str], None]) -> None:
        self._loaders = loaders
        self.doubt = doubt
        self._marks: dict[str, Any] = {}
        self._held_states: list[Any] | None = None
        self._seen: SeenSamples | None = None
        self._is_rebatched = False
        self.reads_ahead = False
        """Whether a batch is loaded a step before its turn, as by Accelerate's loaders."""
        self.has_state = all(
            hasattr(each, "state_dict") and hasattr(each, "load_state_dict") for each in loaders
        )

    def note_samples(self, patches: Patches) -> None:
        """Call this before the first pass, to allow a resume with another batch size."""
        if len(self._loaders) == 1:
            self._seen = SeenSamples.install(self._loaders[0], patches)

    def mark(self, moment: str) -> None:
        """Record the RNG state at `iter` (creating the iterator) or `first` (the first fetch)."""
        if moment == "iter":
            self._marks, self._held_states, self._is_rebatched = {}, None, False
            self._expect_pass()
        self._marks[moment] = self._generators_now()

    def hold_states(self) -> None:
        """Keep the loaders' state from before the iterator ends, which each records differently."""
        self._held_states = self._states()

    def state_dict(self, done: int, ranks: Ranks) -> dict[str, Any]:
        """`done` is the number of batches that the epoch has used."""
        states = self._held_states or self._states()
        return {
            "marks": self._marks,
            "generators": self._generators_now()["own"],
            "loaders": states,
            "rng": rng.capture() if any(map(_is_stream, self._loaders)) else None,
            "batching": self._batching(ranks),
            "seen": self._seen.after(done) if self._seen is not None and done else None,
            "is_rebatched": self._is_rebatched,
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

    def find_place(
        self,
        saved: dict[str, Any],
        done: int,
        ranks: Ranks,
        *,
        of_all_ranks: Callable[[], Sequence[Mapping[str, Any]]],
        multiple: int = 1,
    ) -> Place:
        """Translate the saved position within an epoch. Call on all ranks, after `set_epoch`.

        If the batch size, the data's size or the number of ranks has changed, this makes the
        loader's next pass yield only the samples that the epoch has not used yet.
        """
        now = self._batching(ranks)
        before = saved.get("batching", now)
        is_same = before == now and not saved.get("is_rebatched") and not done % multiple
        if not ranks.gather(None if is_same else True):
            return Place(done)
        seen: list[Any] = [each.get("seen") for each in of_all_ranks()]
        is_known = self._seen is not None and now["batch_size"] and seen
        if not ranks.gather(None if is_known and all(e is not None for e in seen) else True):
            assert self._seen is not None
            self._marks = saved["marks"]
            self._go_to("iter")
            self._go_to("first")
            if planned := self._seen.plan_rest(seen, now["batch_size"], ranks, multiple):
                self._is_rebatched = True
                return Place(*planned)
        else:
            self.doubt(
                "the batches have changed and stepwatch cannot tell which samples this loader has "
                "used, so this epoch may repeat or skip some"
            )
        return Place(_in_proportion(done, before, now) // multiple * multiple)

    def within_epoch(
        self,
        saved: dict[str, Any],
        start: Callable[[], Iterator[Any]],
        *,
        batches: int,
        epoch: int,
        tick: Callable[[], None],
    ) -> Iterator[Any]:
        """Return the iterator from `start`, advanced by `batches`. The caller restores the RNG.

        `tick` is called for each replayed batch, so that a long replay is not taken for a hang.
        """
        self._marks = saved["marks"]
        if self._is_rebatched:
            iterator = start()
        elif saved["loaders"] and self.has_state:
            for loader, state in zip(self._loaders, saved["loaders"], strict=True):
                loader.load_state_dict(state)
            iterator = start()
        else:
            if epoch:
                self.start_persistent_workers()
            self._go_to("iter")
            self._expect_pass()
            iterator = start()
            self._go_to("first")
            if batches:
                next(iterator, None)
            before = rng.capture()
            for _ in range(batches - 1):  # Not `islice`, whose `iter` would reset some iterators.
                tick()
                next(iterator, None)
            # If the replay ends where the run was, nothing else drew numbers between its batches.
            is_shared = not saved.get("rng") or rng.has_moved(saved["rng"])
            if is_shared and rng.has_moved(before) and any(map(_is_stream, self._loaders)):
                self.doubt("the data stream draws from the global random generator")
            elif self.reads_ahead and rng.has_moved(before):
                self.doubt("the dataset draws from the global random generator")
        self._set_own(saved["generators"])
        return iterator

    def _states(self) -> list[Any] | None:
        return [each.state_dict() for each in self._loaders] if self.has_state else None

    def _batching(self, ranks: Ranks) -> dict[str, Any]:
        loader, length = next(iter(self._loaders), None), None
        if loader is not None and not _is_stream(loader):
            with contextlib.suppress(TypeError):
                length = len(loader)
        return {"batch_size": batch_size_of(loader), "length": length, "ranks": ranks.world_size}

    def _expect_pass(self) -> None:
        if self._seen is not None:
            self._seen.expect_pass()

    def start_persistent_workers(self) -> None:
        """Start persistent workers now, because they draw their seeds only in the first epoch."""
        for loader in self._loaders:
            if getattr(loader, "persistent_workers", False):
                if _draws_in_worker(loader):
                    self.doubt("persistent loader workers restart with new seeds")
                iter(loader)

    def _own_generators(self) -> list[torch.Generator]:
        owners = []
        for loader in self._loaders:
            batch_sampler = getattr(loader, "batch_sampler", None)
            owners += [
                loader,
                *(getattr(each, "sampler", None) for each in (loader, batch_sampler)),
                # Accelerate's shard of a batch sampler.
                getattr(getattr(batch_sampler, "batch_sampler", None), "sampler", None),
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


def _in_proportion(done: int, before: Mapping[str, Any], now: Mapping[str, Any]) -> int:
    if before["length"] and now["length"]:
        return int(done * now["length"] // before["length"])
    if before["batch_size"] and now["batch_size"]:
        return int(
            done * before["batch_size"] * before["ranks"] // now["batch_size"] // now["ranks"]
        )
    return done


def _is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset) or not hasattr(
        loader, "__len__"
    )


def _draws_in_worker(loader: Any) -> bool:
    """Whether loading a batch draws random numbers. Like the loader, this tries it in a worker."""
    if _is_stream(loader) or loader.batch_sampler is None:
        return True
    probe = DataLoader(
        _DrawProbe(loader.dataset, loader.collate_fn),  # type: ignore[arg-type, var-annotated]
        batch_size=None,
        num_workers=1,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    try:
        return any(list(probe))
    except Exception:
        return True


class _DrawProbe:
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> bool:
        before = rng.capture()
        self._collate([self._dataset[i] for i in range(min(_PROBED_SAMPLES, len(self._dataset)))])
        return rng.has_moved(before)
