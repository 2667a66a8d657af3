"""Walks a loader for the plain loop."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from stepwatch.core.engine import Engine
from stepwatch.core.errors import StepwatchError
from stepwatch.hosts.loop.stepper import Stepper

T = TypeVar("T")
_END: Any = object()


def evaluation_batches(engine: Engine, loader: Iterable[T]) -> Iterator[T]:
    for batch in loader:
        engine.start_batch(batch)
        yield batch
        engine.end_batch()


class TrainingBatches:
    """Passes over one loader, until a total is reached or the ranks agree to stop."""

    def __init__(
        self, engine: Engine, stepper: Stepper, loader: Iterable[Any], *, steps: int | None
    ) -> None:
        self._engine = engine
        self._stepper = stepper
        self._loader = loader
        self._steps = steps
        self._length = _exact_length(loader)

    def passes(self, epochs: int | None, total_steps: int | None, skip: int) -> Iterator[Any]:
        """`skip` batches of the first pass were trained on before a resume."""
        engine, clock = self._engine, self._engine.clock
        is_single_pass = epochs is None and self._steps is None
        if is_single_pass:
            clock.total_epochs, clock.total_steps = None, total_steps
        else:
            clock.total_epochs, clock.total_steps = (
                epochs,
                total_steps if self._steps is None else self._steps,
            )
            has_trained = clock.step > engine.first_step
            if has_trained and not engine.should_stop and self._is_done():
                engine.run.warn("batches() yields nothing: epochs= and steps= are the run's totals")
        clock.batches_per_epoch = self._length
        if not clock.step:
            engine.stopwatch.lap()
        while not self._is_done():
            if not is_single_pass:
                _set_epoch(self._loader, clock.epoch)
            step_before = clock.step
            had_batches = yield from self._one_pass(skip)
            if is_single_pass or not had_batches:
                return
            if (
                epochs is None
                and clock.step == step_before
                and not (skip or engine.in_step or self._is_done())
            ):
                raise StepwatchError(
                    f"an epoch passed without watch.step(), so step {self._steps} would never come"
                )
            skip = 0

    def _is_done(self) -> bool:
        clock = self._engine.clock
        reached = clock.total_steps is not None and clock.step >= clock.total_steps
        reached |= clock.total_epochs is not None and clock.epoch >= clock.total_epochs
        return reached or self._engine.should_stop

    def _one_pass(self, skip: int) -> Any:
        engine, stepper = self._engine, self._stepper
        engine.clock.batch_in_epoch = position = skip
        started = time.perf_counter()
        batches = iter(self._loader)
        if skip:
            with engine.stopwatch.paused():
                next(islice(batches, skip - 1, None), None)
            started = time.perf_counter()
        batch = next(batches, _END)
        engine.waited_for_data(time.perf_counter() - started)
        if batch is _END and not skip:
            engine.run.warn(
                f"training ends early: the loader gave no batch in epoch {engine.clock.epoch + 1}. "
                "A generator can be walked only once."
            )
            return False

        engine.start_epoch()
        while batch is not _END:
            position += 1
            ahead = []
            if self._must_look_ahead():
                ahead.append(self._fetch(batches))
            is_last = position == self._length or any(each is _END for each in ahead)
            stepper.start_batch(batch, ends_epoch=is_last)
            try:
                yield batch
            except GeneratorExit:
                stepper.has_left_loop = True
                raise
            stepper.end_batch()
            if not is_last and self._is_done():
                return True
            batch = ahead[0] if ahead else self._fetch(batches)
        stepper.finish_epoch()
        engine.clock.batches_per_epoch = position
        engine.end_epoch()
        return True

    def _must_look_ahead(self) -> bool:
        """Ranks must reduce on an epoch's last batch, so they must know it when they see it.

        Not done otherwise: a loader that draws random numbers would draw them in another order.
        """
        stepper = self._stepper
        return self._length is None and stepper.reduction.exists and not stepper.next_step_updates

    def _fetch(self, batches: Iterator[Any]) -> Any:
        started = time.perf_counter()
        batch = next(batches, _END)
        self._engine.waited_for_data(time.perf_counter() - started)
        return batch


def _exact_length(loader: Any) -> int | None:
    # torch only estimates the length of a loader over an iterable dataset.
    if isinstance(getattr(loader, "dataset", loader), IterableDataset):
        return None
    try:
        return len(loader)
    except TypeError:
        return None


def _set_epoch(loader: Any, epoch: int) -> None:
    """Without this a `DistributedSampler` gives the same order in every epoch."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(each, "sampler", None) for each in (loader, batch_sampler)]
    parts: list[Any] = [loader, getattr(loader, "dataset", None), batch_sampler, *samplers]
    for part in {id(part): part for part in parts}.values():
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
