"""The `Samples` of a torch trainer."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, default_collate

from stepwatch.api.samples import Rows, Sample
from stepwatch.backends.torch.inspection.row_gradients import RowGradients
from stepwatch.backends.torch.state.data_settings import batch_size_of
from stepwatch.backends.torch.state.seen_samples import SeenSamples
from stepwatch.engine.counting import arrays_in

_USUAL_STEPS = 8
_MOST_HELD_BYTES = 64 << 20
"""With accumulation, later micro-batches are not held beyond this, as they may be on the GPU."""
_KEEPS_ORDER = ("transformers.", "trl.")


@dataclass(slots=True)
class _MicroBatch:
    batch: Any
    number: int
    size: int | None
    place: int | None
    gradients: list[Tensor] = field(default_factory=list)


class TorchSamples:
    """Holds references during a step, and does its work only when asked for the rows.

    Attributes:
        loader: Returns the training loader. The trainer's adapter sets it.
        tokenizer: Returns the trainer's tokenizer, or `None`.
        split_from: In a trainer that splits each of the loader's batches, that batch's number.
        knows_epochs: If false, the batches' numbers tell nothing of their place in the data.
    """

    def __init__(self) -> None:
        self.loader: Callable[[], Any] = lambda: None
        self.tokenizer: Callable[[], Any] = lambda: None
        self.split_from: int | None = None
        self.knows_epochs = True
        self._largest = 0
        self._step: list[_MicroBatch] = []
        self._usual: deque[list[list[Tensor]]] = deque(maxlen=_USUAL_STEPS)
        self._gradients = RowGradients()
        self._held_bytes = 0
        self._last: tuple[int, int | None] = (-1, 0)
        """The latest micro-batch's number, and the place that follows it."""

    def start_step(self, *, was_sound: bool) -> None:
        if was_sound and self._step:
            self._usual.append([each.gradients for each in self._step])
        self._step, self._held_bytes = [], 0

    def add(self, batch: Any, number: int, size: Any) -> None:
        size = size if type(size) is int else None
        number = number if self.split_from is None else self.split_from
        last_number, place = self._last
        is_same_batch = number == last_number and self.split_from is not None and self._step
        if not (number == last_number + 1 or is_same_batch):  # A new epoch, or a resume.
            batch_size = batch_size_of(self.loader()) if number else 0
            place = None if batch_size is None else number * batch_size
        self._last = number, None if place is None or size is None else place + size
        if self._step:
            self._held_bytes += sum(_size_bytes(each) for _, each in arrays_in(batch))
        held = batch if self._held_bytes <= _MOST_HELD_BYTES else None
        self._step.append(_MicroBatch(held, number, size, place if self.knows_epochs else None))
        self._largest = max(self._largest, size or 0)

    def watch_backward(self, loss: Tensor) -> None:
        """The trainer's adapter calls this before each backward pass. The first one counts."""
        if self._step and (latest := self._step[-1]).size and not latest.gradients:
            self._gradients.watch(loss, latest.size, latest.gradients)

    def rerun(self, micro_batch: int, loss: Tensor) -> None:
        """Like `watch_backward`, in a further attempt at the step."""
        if micro_batch < len(self._step) and (each := self._step[micro_batch]).size:
            each.gradients = []
            self._gradients.watch(loss, each.size, each.gradients)

    @torch.no_grad()
    def rows(self) -> Rows:
        gradients, usual_peak = self._relative_gradients()
        samples, unmatched = [], []
        for number, group in itertools.groupby(enumerate(self._step), lambda e: e[1].number):
            parts = list(group)
            keys = self._indices(number)
            if keys is not None and not self._rows_match(keys, [each for _, each in parts]):
                unmatched += keys
                keys = None
            in_order = iter(keys or ())
            for index, each in parts:
                sizes, nonfinite = _inputs(each.batch, each.size or 0)
                for row in range(each.size or 0):
                    place = None if each.place is None else each.place + row
                    gradient = gradients[index][row] if gradients[index] else None
                    key = next(in_order, None)
                    found = gradient, sizes[row], nonfinite[row], self._base_key(key)
                    samples.append(Sample(index, row, key, place, *found))
        batch_size, batches = batch_size_of(self.loader()), {each.number for each in self._step}
        batch_size = batch_size if self.knows_epochs else self._largest
        full_size = batch_size and batch_size * len(batches)
        return Rows(samples, unmatched, usual_peak, full_size, self._collator_keeps_order())

    def text(self, sample: Sample) -> str | None:
        tokenizer = self.tokenizer()
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
        arrays = arrays_in(self._step[sample.micro_batch].batch)
        named = dict(arrays)
        ids = named.get("input_ids", arrays[0][1] if arrays else None)
        if not hasattr(tokenizer, "decode") or not _is_tokens(ids):
            return None
        tokens, mask = ids[sample.row], named.get("attention_mask")
        if mask is not None and mask.shape == ids.shape:
            tokens = tokens[mask[sample.row] != 0]
        return str(tokenizer.decode(tokens.tolist()))

    def _indices(self, number: int) -> list[int] | None:
        loader = self.loader()
        is_in_order = (
            isinstance(loader, DataLoader)
            and type(loader).__iter__ is DataLoader.__iter__
            and (not loader.num_workers or getattr(loader, "in_order", True))
        )
        sampler = loader.batch_sampler if is_in_order else None
        return sampler.indices_of(number) if type(sampler) is SeenSamples else None

    def _rows_match(self, keys: Sequence[int], parts: Sequence[_MicroBatch]) -> bool:
        if sum(each.size or 0 for each in parts) != len(keys):
            return False
        looks_sorted = (_looks_sorted(each.batch, each.size or 0) for each in parts)
        return self._collator_keeps_order() or not any(looks_sorted)

    def _collator_keeps_order(self) -> bool:
        collate = getattr(self.loader(), "collate_fn", default_collate)
        collate = getattr(collate, "data_collator", collate)  # The Trainer wraps its collator.
        return collate is default_collate or str(collate.__module__).startswith(_KEEPS_ORDER)

    def _base_key(self, key: int | None) -> int | None:
        dataset, base = getattr(self.loader(), "dataset", None), None
        while key is not None and isinstance(dataset, Subset):
            key = base = int(dataset.indices[key])
            dataset = dataset.dataset
        return base

    def _relative_gradients(self) -> tuple[list[list[float]], float | None]:
        """Return each row's gradient over a usual row's, and the usual highest such ratio."""
        now, *earlier = (
            [[measure.tolist() for measure in each[:2]] for each in step]
            for step in ([each.gradients for each in self._step], *self._usual)
        )
        usual = [_usual_row([*itertools.chain(*earlier)] or now, kind) for kind in (0, 1)]

        def relative(measures: list[list[float]]) -> list[float]:
            scaled = [[x / u for x in each] for each, u in zip(measures, usual, strict=False) if u]
            return [
                max(row) if math.isfinite(sum(row)) else math.inf
                for row in zip(*scaled, strict=True)
            ]

        peaks = [max((x for each in step for x in relative(each)), default=0) for step in earlier]
        return [relative(each) for each in now], statistics.median(peaks) if any(peaks) else None


def _usual_row(micro_batches: list[list[list[float]]], kind: int) -> float:
    """The median of the micro-batches' means, since most rows of a well-fitted batch are near 0."""
    finite = (
        [x for x in each[kind] if math.isfinite(x)] for each in micro_batches if len(each) > kind
    )
    means = [mean for each in finite if each and (mean := statistics.fmean(each))]
    return statistics.median(means) if means else 0.0


def _inputs(batch: Any, rows: int) -> tuple[list[float | None], list[bool]]:
    sizes: list[float | None] = [None] * rows
    nonfinite = [False] * rows
    for array in _by_row(batch, rows):
        if not array.is_floating_point():
            continue
        # An Inf that most rows have is a mask.
        largest = array.reshape(rows, -1).float().abs().amax(1).tolist()
        finite = [each for each in largest if math.isfinite(each)]
        usual = statistics.median_low(finite) if finite else 0.0
        for row, value in enumerate(largest):
            nonfinite[row] |= math.isnan(value) or (value == math.inf and 2 * len(finite) >= rows)
            if usual and math.isfinite(value):
                sizes[row] = max(sizes[row] or 0.0, value / usual)
    return sizes, nonfinite


def _looks_sorted(batch: Any, rows: int) -> bool:
    """Whether a collator seems to have sorted the rows by their length, as for a packed RNN."""
    for array in _by_row(batch, rows):
        if array.ndim == 1:
            lengths = array.tolist()
        else:
            steps = array.reshape(rows, array.shape[1], -1)
            padding = steps[:, -1].mode(0).values
            lengths = (steps != padding).any(2).sum(1).tolist()
        is_padded = array.ndim == 1 or max(lengths) >= array.shape[1] - 1
        is_ordered = lengths in (sorted(lengths), sorted(lengths, reverse=True))
        if is_padded and is_ordered and len(set(lengths)) > 1:
            return True
    return False


def _by_row(batch: Any, rows: int) -> list[Tensor]:
    return [
        each
        for _, each in arrays_in(batch)
        if type(each) is Tensor and each.layout is torch.strided and not each.is_nested
        if each.shape[0] == rows and each.numel() and not each.is_complex()
    ]


def _is_tokens(array: Any) -> TypeGuard[Tensor]:
    return (
        isinstance(array, Tensor) and array.ndim == 2 and array.dtype in (torch.int32, torch.long)
    )


def _size_bytes(array: Any) -> int:
    return int(array.numel() * array.element_size()) if isinstance(array, Tensor) else 0
