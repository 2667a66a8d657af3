"""Follows the passes that a loop makes over its loader."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.samples import exact_length

_END: Any = object()


class FollowedLoader:
    """A pass becomes an epoch once the loop trains on it, so a look at one batch is none."""

    def __init__(self, engine: Engine, loader: Any, before_fetch: Callable[[], None]) -> None:
        self._engine, self._loader, self._before_fetch = engine, loader, before_fetch
        self._epoch: _Pass | None = None
        self._latest: _Pass | None = None
        self._batch: Any = None
        self._length: int | None = None
        self.has_new_batch = False
        self.is_in_step = False
        """Whether each backward pass is that of the latest batch. Some loops read ahead."""

    @property
    def ends_epoch(self) -> bool:
        return self.is_in_step and self._engine.clock.batch_in_epoch == self._length

    def around_iter(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if not self._is_training:
            return start()
        self._before_fetch()
        self._engine.stopwatch.enter("data")
        started = time.perf_counter()
        batches = _Pass(start(), self._fetch)
        self._engine.waited_for_data(time.perf_counter() - started)
        return batches

    def take(self) -> Any:
        """A micro-batch begins. Return the latest batch, and move the clock to its place."""
        engine, latest = self._engine, self._latest
        assert latest is not None
        if latest is not self._epoch:
            self._end_epoch()
            self._epoch, self._length = latest, exact_length(self._loader)
            self.is_in_step = latest.fetched == 1
            engine.set_epoch_length(self._length)
            engine.start_epoch()
        engine.seek(epoch=engine.clock.epoch, batch_in_epoch=latest.fetched - 1)
        batch, self._batch, self.has_new_batch = self._batch, None, False
        return batch

    @property
    def _is_training(self) -> bool:
        engine = self._engine
        return torch.is_grad_enabled() and not (engine.is_evaluating or engine.closed)

    def _fetch(self, batches: "_Pass") -> Any:
        if not self._is_training:
            return next(batches.inner, _END)
        self._before_fetch()
        batch = self._engine.fetch(batches.inner, _END)
        if batch is not _END:
            self._latest, self._batch, self.has_new_batch = batches, batch, True
            self._engine.stopwatch.enter("forward")
        elif batches is self._epoch:
            self._end_epoch()
        elif not self._engine.in_step:
            self._engine.waited_for_data(None)
        if batch is _END:
            self._batch, self.has_new_batch = None, False
        return batch

    def _end_epoch(self) -> None:
        epoch, self._epoch = self._epoch, None
        if epoch:
            self.is_in_step = False
            self._engine.end_epoch()


class _Pass:
    """Stands in for the loader's iterator."""

    def __init__(self, inner: Iterator[Any], fetch: Callable[["_Pass"], Any]) -> None:
        self.inner, self.fetched, self._fetch = inner, 0, fetch

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if (batch := self._fetch(self)) is _END:
            raise StopIteration
        self.fetched += 1
        return batch

    def __len__(self) -> int:
        return len(self.inner)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)
