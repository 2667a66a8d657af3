"""Notes which samples a loader draws, to name them and to resume with other batches."""

import itertools
import math
import operator
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from stepwatch.api.ranks import Ranks
from stepwatch.backends.torch.state.data_settings import batch_size_of
from stepwatch.utils.patches import Patches

_MOST_SAMPLES = 1 << 28
"""One bit for each sample goes into every checkpoint."""
_MOST_PREFETCHED = 2048
_RECENT_SAMPLES, _RECENT_BATCHES = 1 << 15, 64
_OWN = ("_sampler", "_bytes", "_pass", "_expects_pass", "_rest", "_iterators", "_kept")


class _Draws:
    """One pass over a batch sampler. It remembers its latest batches."""

    def __init__(self, batches: Iterator[Any], first: int, kept: int) -> None:
        self._batches = batches
        self._next = first
        self._recent: deque[Any] = deque(maxlen=kept)
        self.is_exhausted = False

    def __iter__(self) -> "_Draws":
        return self

    def __next__(self) -> Any:
        self.is_exhausted = True
        batch = next(self._batches)
        self.is_exhausted = False
        self._recent.append(batch[:] if type(batch) is list else batch)
        self._next += 1
        return batch

    def batch(self, number: int) -> Any:
        age = self._next - number
        return self._recent[-age] if 0 < age <= len(self._recent) else None


class _Pass:
    """The batches that one pass has drawn. Workers draw them before training uses them."""

    def __init__(self, seen: np.ndarray, first_batch: int) -> None:
        self._seen = seen
        self._counted = first_batch
        self._recent: deque[Any] = deque()
        self.is_known = True

    def add(self, batch: Any) -> None:
        self._recent.append(batch[:] if isinstance(batch, list) else batch)
        if len(self._recent) >= 2 * _MOST_PREFETCHED:
            self.count_up_to(self._counted + _MOST_PREFETCHED)

    def count_up_to(self, batches: int) -> np.ndarray | None:
        used = [
            self._recent.popleft() for _ in range(min(batches - self._counted, len(self._recent)))
        ]
        self._counted += len(used)
        try:
            indices = np.fromiter(itertools.chain.from_iterable(used), np.int64)
            np.bitwise_or.at(self._seen, indices >> 3, (1 << (indices & 7)).astype(np.uint8))
        except (TypeError, ValueError, IndexError):  # The keys need not be positions.
            self.is_known = False
        return self._seen if self.is_known and self._counted == batches else None


class SeenSamples:
    """Stands in for a loader's batch sampler while a run lasts, and yields the same batches."""

    def __init__(self, loader: Any) -> None:
        self._sampler = loader.batch_sampler
        self._bytes = math.ceil(len(loader.dataset) / 8)
        self._pass: _Pass | None = None
        self._expects_pass = False
        self._rest: tuple[list[list[int]], np.ndarray, int] | None = None
        self._iterators: weakref.WeakSet[_Draws] = weakref.WeakSet()
        ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self._kept = ahead + max(_RECENT_BATCHES, _RECENT_SAMPLES // (batch_size_of(loader) or 64))

    @classmethod
    def install(cls, loader: Any, patches: Patches) -> "SeenSamples | None":
        """Return `None` for a loader that does not take its samples by index."""
        is_by_index = (
            isinstance(loader, DataLoader)
            and loader.batch_sampler is not None
            and not isinstance(loader.dataset, IterableDataset)
            and not hasattr(loader, "state_dict")
            and hasattr(loader.dataset, "__len__")
        )
        if not is_by_index or len(loader.dataset) > _MOST_SAMPLES:
            return None
        if type(loader.batch_sampler) is not cls:
            patches.set_item(vars(loader), "batch_sampler", cls(loader))
        installed: SeenSamples = loader.batch_sampler
        return installed

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A script may change the sampler's `batch_size` between epochs."""
        is_own = name in _OWN
        object.__setattr__(self, name, value) if is_own else setattr(self._sampler, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._sampler.__reduce_ex__(protocol)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self._rest and self._expects_pass:
            draws = _Draws(self._noted(self._rest[0]), self._rest[2], self._kept)
        else:  # `iter` now, since a sampler may draw its seed in it.
            draws = _Draws(self._noted(iter(self._sampler)), 0, self._kept)
        # A trainer that counts batches never asks beyond the last.
        for each in self._iterators:
            each.is_exhausted |= each.batch(operator.length_hint(self._sampler) - 1) is not None
        self._iterators.add(draws)
        return draws

    def indices_of(self, number: int) -> list[int] | None:
        """Return a recent batch of the epoch. `None` if several open passes could be the epoch."""
        passes = [each for each in self._iterators if each.batch(number) is not None]
        if len(passes) > 1:
            passes = [each for each in passes if not each.is_exhausted]
        try:
            return list(map(operator.index, passes[0].batch(number))) if len(passes) == 1 else None
        except TypeError:  # The keys need not be positions.
            return None

    def _noted(self, batches: Iterable[Any]) -> Iterator[Any]:
        if not self._expects_pass:  # The script iterates for a purpose of its own.
            yield from batches
            return
        _, seen, first = self._rest or (None, np.zeros(self._bytes, np.uint8), 0)
        self._pass = this = _Pass(seen, first)
        self._expects_pass, self._rest = False, None
        for batch in batches:
            this.add(batch)
            yield batch

    def expect_pass(self) -> None:
        """The next pass over the loader is the training epoch."""
        self._expects_pass, self._pass = True, None

    def after(self, batches: int) -> torch.Tensor | None:
        """Return one bit for each sample: whether the epoch's first batches have used it."""
        seen = self._pass.count_up_to(batches) if self._pass else None
        return None if seen is None else torch.from_numpy(seen.copy())

    def plan_rest(
        self, seen_by_rank: Sequence[torch.Tensor], batch_size: int, ranks: Ranks, multiple: int
    ) -> tuple[int, int] | None:
        """Make the next pass yield only the unseen samples. Call on all ranks.

        Returns:
            The position in the epoch, a multiple of `multiple`, at which those batches start, and
            their number. `None` if the sampler repeats samples anyway.
        """
        seen = np.zeros(self._bytes, np.uint8)
        for each in seen_by_rank:
            seen[: len(each)] |= each.numpy()[: self._bytes]
        own = np.fromiter(itertools.chain.from_iterable(self._sampler), np.int64)
        orders, place = _distinct_orders(own, ranks)
        order = np.stack([np.resize(each, len(own)) for each in orders], 1).reshape(-1)
        firsts = np.sort(np.unique(order, return_index=True)[1])
        if len(order) - len(firsts) >= len(orders) * (batch_size if len(orders) > 1 else 1):
            return None  # It is more than padding.
        order = order[firsts]
        unseen = order[seen[order >> 3] >> (order & 7) & 1 == 0]
        # Like a `DistributedSampler`, repeat a few samples to give the ranks equal shares.
        share = np.resize(unseen, math.ceil(len(unseen) / len(orders)) * len(orders))
        share = share[place :: len(orders)].tolist()
        rest = [share[start : start + batch_size] for start in range(0, len(share), batch_size)]
        if rest and len(rest[-1]) < batch_size and getattr(self._sampler, "drop_last", False):
            rest.pop()
        position = (len(self._sampler) - len(rest)) // multiple * multiple
        self._rest = rest, seen, position
        self.expect_pass()
        return position, len(rest)


def _distinct_orders(own: np.ndarray, ranks: Ranks) -> tuple[list[np.ndarray], int]:
    """Return the data-parallel ranks' orders, and this rank's place among them."""
    orders: list[Any] = [own] * ranks.world_size
    if ranks.world_size > 1:
        dist.all_gather_object(orders, own)
        ranks.barrier()  # Forking a loader's workers right after that collective can hang.
    distinct = {each.tobytes(): each for each in orders}
    return list(distinct.values()), list(distinct).index(own.tobytes())
