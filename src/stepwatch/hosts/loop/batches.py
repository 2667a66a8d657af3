"""Iterates over a loader for `Watch.batches`."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from stepwatch.backends.torch.state.data_position import DataPosition
from stepwatch.checkpoint.manager import is_wanted
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common import prepared
from stepwatch.hosts.common.checkpoint import find_place
from stepwatch.hosts.common.samples import exact_length
from stepwatch.hosts.loop.adapter import LoopRun
from stepwatch.utils.errors import StepwatchError
from stepwatch.utils.messages import some

T = TypeVar("T")
_END: Any = object()


def evaluation_batches(engine: Engine, loader: Iterable[T], steps: int | None) -> Iterator[T]:
    length = exact_length(loader)
    engine.expect_evaluation_batches(
        length if length is None or steps is None else min(length, steps)
    )
    for batch in islice(loader, steps):
        engine.start_batch(batch)
        yield batch
        engine.end_batch()


class TrainingBatches:
    """Repeats a loader until the run's total is reached or the ranks agree to stop."""

    def __init__(self, running: LoopRun, loader: Iterable[Any], *, steps: int | None) -> None:
        self._running = running
        self._engine = running.engine
        self._steps = running.steps
        self._loader = loader
        self._total = steps
        self._length = exact_length(loader)
        self._prepared = prepared.without_progress_bar(loader)
        is_stateful = getattr(self._prepared, "use_stateful_dataloader", False)
        plain = self._prepared if is_stateful else prepared.plain_loader(loader)
        self._position = DataPosition([plain], running.doubt)
        self._position.reads_ahead = prepared.is_accelerates(self._prepared)
        self._must_agree = self._is_uneven = False
        self._agree_on_length()
        if is_wanted(running.plan):
            self._position.note_samples(running.patches)
        running.follow(prepared.source_of(self._prepared))

    def passes(self, epochs: int | None, total_steps: int | None) -> Iterator[Any]:
        engine, running, clock = self._engine, self._running, self._engine.clock
        is_single_pass = epochs is None and self._total is None
        engine.set_totals(steps=total_steps if self._total is None else self._total, epochs=epochs)
        running.knows_its_place |= not is_single_pass or clock.total_steps is not None
        # After a resume, the run says at its end if it has trained nothing.
        if clock.step > engine.first_step and not engine.should_stop and self._is_done():
            engine.run.warn(
                "batches() yields nothing, because the run has already reached epochs= or steps="
            )
        # Make any save that the last call left due. The code since then belongs to its last epoch.
        running.save_point()
        running.saving.position, running.saves_in_batches = self._position, True
        engine.set_epoch_length(self._length)
        if clock.step == engine.first_step:
            engine.stopwatch.lap()
        while not self._is_done():
            if not is_single_pass:
                _set_epoch(self._loader, clock.epoch)
            prepared.set_epoch(self._prepared, clock.epoch)
            step_before, was_resumed = clock.step, running.resumed is not None
            had_batches = yield from self._one_pass()
            if is_single_pass or (running.has_outer_loop and self._is_done()):
                return
            running.save_point(final=self._is_done() or not had_batches)
            if not had_batches:
                return
            is_stuck = clock.step == step_before and not (was_resumed or engine.in_step)
            if epochs is None and is_stuck and not self._is_done():
                raise StepwatchError(
                    f"an epoch passed without watch.step(), so step {self._total} is never reached"
                )

    def _is_done(self) -> bool:
        return self._engine.clock.is_at_total or self._engine.should_stop

    def _one_pass(self) -> Any:
        engine, steps = self._engine, self._steps
        batches, position = self._begin_pass()
        engine.seek(epoch=engine.clock.epoch, batch_in_epoch=position)
        batch = self._fetch(batches, agrees=True)
        if batch is _END and not position:
            engine.stopwatch.enter("idle")
            engine.run.warn(
                f"training ends early: the loader gave no batch in epoch {engine.clock.epoch + 1}. "
                "A generator can be iterated only once."
            )
            return False

        engine.start_epoch()
        is_in_step = True
        while batch is not _END:
            position += 1
            ahead = [self._fetch(batches, agrees=is_in_step)] if self._must_look_ahead() else []
            is_last = position == self._length or any(each is _END for each in ahead)
            self._running.training_begins()
            steps.start_batch(batch, ends_epoch=is_last)
            try:
                yield batch
                is_in_step = steps.leave_batch()
                yield from steps.reruns()
            except GeneratorExit:
                self._note_break()
                raise
            if is_last:
                self._position.hold_states()
            else:
                # Not in `step()`, because the rest of the loop's body belongs to the step too.
                self._running.save_point(final=self._is_done())
                if self._is_done():
                    return True
            if is_last and self._is_uneven:
                break
            batch = ahead[0] if ahead else self._fetch(batches, agrees=is_in_step)
        try:
            yield from steps.finish_epoch()
        except GeneratorExit:
            self._note_break()
            raise
        engine.set_epoch_length(position)
        engine.end_epoch()
        return True

    def _note_break(self) -> None:
        self._steps.has_left_loop = True
        self._engine.stopwatch.enter("idle")

    def _begin_pass(self) -> tuple[Iterator[Any], int]:
        """Return the epoch's iterator, and the number of batches already consumed from it."""
        engine, running = self._engine, self._running
        resumed, running.resumed = running.resumed, None
        if resumed is not None:
            saved, done = resumed.data, engine.clock.batch_in_epoch
            is_within = bool(done)
            if "batching" not in saved and self._length and resumed.length:  # Format version 1.
                done = done * self._length // resumed.length
            with engine.stopwatch.paused():
                if is_within:
                    ranks = engine.run.ranks
                    done = find_place(self._position, resumed, done, running.checkpoint, ranks).done
                    batches = self._position.within_epoch(
                        saved,
                        lambda: iter(self._loader),
                        batches=done,
                        epoch=engine.clock.epoch,
                        tick=engine.stopwatch.tick,
                    )
                elif engine.clock.epoch:
                    self._position.between_epochs(saved, exhausts=bool(self._length))
            running.saving.restore_rng(resumed)
            if is_within:
                return batches, done
        started = time.perf_counter()
        engine.stopwatch.enter("data")
        self._position.mark("iter")
        batches = iter(self._loader)
        engine.waited_for_data(time.perf_counter() - started)
        return batches, 0

    def _must_look_ahead(self) -> bool:
        """Whether to fetch the next batch early, to find out if this one is the epoch's last.

        The ranks must reduce gradients on the last batch, and decide that before its forward pass.
        We look ahead only then, because it changes the order of the loader's random draws.
        """
        steps = self._steps
        return self._length is None and steps.sync.exists and not steps.next_step_updates

    def _agree_on_length(self) -> None:
        run = self._engine.run
        lengths = run.ranks.gather([self._length])
        known = {rank: length for rank, (length,) in lengths.items() if length is not None}
        if len(known) < len(lengths):
            self._length, self._must_agree = None, run.world_size > 1
        elif len(set(known.values())) > 1:
            shortest = min(known, key=known.__getitem__)
            self._length, self._is_uneven = known[shortest], True
            self._report_uneven([shortest], known[shortest], max(known.values()))

    def _fetch(self, batches: Iterator[Any], *, agrees: bool) -> Any:
        """Without a length, the ranks must learn before a forward pass that one has run out.

        A rank whose loop has skipped a batch is a fetch ahead of the others, and must not ask.
        """
        engine = self._engine
        batch = engine.fetch(batches, _END)
        if not (self._must_agree and agrees):
            return batch
        engine.stopwatch.enter("sync")
        ranks = engine.run.ranks
        (ended,) = ranks.sum([float(batch is _END)])
        if 0 < ended < ranks.world_size:
            done = engine.clock.batch_in_epoch
            self._report_uneven(list(ranks.gather(batch is _END or None)), done, None)
        return _END if ended else batch

    def _report_uneven(self, ranks: list[int], batches: int, longest: int | None) -> None:
        run, running = self._engine.run, self._running
        if run.rank or running.has_reported_uneven_data:
            return
        running.has_reported_uneven_data = True
        others = "others had more" if longest is None else f"another has {longest:,}"
        run.report(
            "data",
            f"The loaders are uneven: rank {some(ranks)} ran out of batches while {others}. All "
            "ranks end each epoch with the shortest, so the others' last batches are not used. To "
            "use them, give every rank the same number of batches.",
            action="warn",
            evidence={"ranks": ranks, "batches": batches, "longest": longest},
            rank=ranks[0],
        )


def _set_epoch(loader: Any, epoch: int) -> None:
    """Without this a `DistributedSampler` gives the same order in every epoch."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(each, "sampler", None) for each in (loader, batch_sampler)]
    parts: list[Any] = [loader, getattr(loader, "dataset", None), batch_sampler, *samplers]
    for part in {id(part): part for part in parts}.values():
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
