"""Counts the samples and tokens in a batch."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stepwatch.api.arrays import Array, Scalar
from stepwatch.api.update import Counts

_ID_KEYS = ("input_ids", "inputs_embeds")
_MASK_KEYS = ("attention_mask", "mask")
_ID_DTYPES = ("int32", "int64")
_SEQUENCES = (tuple, list)
_MAX_DEPTH = 4
_DISTINCTIVE_VALUES = 16


class BatchCounter:
    """Counts with the user's functions where there are any, and by the batch's shapes otherwise."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.samples: Callable[[Any], Scalar] | None = None
        self.tokens: Callable[[Any], Scalar] | None = None
        self.correct: Callable[[Any, Counts], Counts] | None = None
        self.rows: Scalar | None = None
        """The rows of the latest batch, unless several samples share one."""
        self._warn = warn

    def count(self, batch: Any) -> Counts:
        self.rows = None
        if batch is None:
            return Counts()
        try:
            by_shape = count_by_shape(batch)
            counts = self.correct(batch, by_shape) if self.correct else by_shape
            if type(counts.samples) is int and counts.samples <= (by_shape.samples or 0):
                self.rows = by_shape.samples
        except Exception:
            counts = Counts()
        if self.samples:
            self.rows = self._call("count_samples", self.samples, batch)
            counts = counts._replace(samples=self.rows)
        if self.tokens:
            tokens = self._call("count_tokens", self.tokens, batch)
            counts = counts._replace(tokens=tokens)
        return counts

    def _call(self, name: str, count: Callable[[Any], Scalar], batch: Any) -> Scalar | None:
        try:
            value = count(batch)
            if math.prod(getattr(value, "shape", ())) != 1:
                raise ValueError("not one number")
            return value if hasattr(value, "shape") else int(value)
        except Exception as error:
            self._warn(f"{name} failed ({type(error).__name__}), so some steps are not counted")
            return None


def arrays_in(value: Any, name: str = "", depth: int = 0) -> list[tuple[str, Array]]:
    """Return each array that has at least one dimension, with its key or field name."""
    if hasattr(value, "ndim") and hasattr(value, "dtype"):
        return [(name, value)] if value.ndim else []
    found = []
    for key, item in _items(value) if depth < _MAX_DEPTH else ():
        found += arrays_in(item, key, depth + 1)
    return found


def has_enough_values(batch: Any) -> bool:
    """Whether two such batches are unlikely to be equal by chance."""
    return sum(math.prod(array.shape) for _, array in arrays_in(batch)) >= _DISTINCTIVE_VALUES


def count_by_shape(batch: Any) -> Counts:
    named = arrays_in(batch)
    if not named:
        is_texts = isinstance(batch, list) and all(isinstance(item, str) for item in batch)
        return Counts(len(batch) if is_texts else None)
    by_name = dict(reversed(named))
    for key in _ID_KEYS:
        if key in by_name and by_name[key].ndim >= 2:
            shape = tuple(by_name[key].shape)
            return _count_tokens(shape[:-1] if key == "inputs_embeds" else shape, by_name)
    if len(by_name) > 1 and (masks := _masks_of_columns(by_name)):
        sizes = {mask.shape[0] for mask in masks}
        return Counts(
            sizes.pop() if len(sizes) == 1 else None,
            sum((mask != 0).sum() for mask in masks),
            sum(math.prod(mask.shape) for mask in masks),
        )

    first = named[0][1]
    if _may_be_separate_samples(batch) or len({array.shape[0] for _, array in named}) > 1:
        return Counts()
    if first.ndim == 2 and _holds_ids(first.dtype):
        return _count_tokens(tuple(first.shape), by_name)
    if "attention_mask" in by_name and by_name["attention_mask"].ndim == 2:
        return _count_tokens(tuple(by_name["attention_mask"].shape), by_name)
    return Counts(first.shape[0])


def _masks_of_columns(by_name: Mapping[str, Array]) -> list[Array]:
    """A sample may have several texts, as in `anchor_input_ids` or in `prompt_ids`."""
    stems = [key.removesuffix("ids").removesuffix("input_") for key in by_name if "_ids" in key]
    masks = (by_name.get(f"{stem}{key}") for stem in stems if stem for key in _MASK_KEYS)
    return [mask for mask in masks if mask is not None and mask.ndim == 2]


def _may_be_separate_samples(batch: Any) -> bool:
    """Whether the batch looks like unstacked samples, whose first dimension is no batch size."""
    fields = batch if isinstance(batch, _SEQUENCES) else [item for _, item in _items(batch)]
    if all(isinstance(field, _SEQUENCES) for field in fields):
        return bool(fields)
    if not isinstance(batch, list) or len(fields) <= 3:
        return False
    kinds = {(getattr(field, "ndim", 0), getattr(field, "dtype", None)) for field in fields}
    return len(kinds) == 1 and not _holds_ids(kinds.pop()[1])


@functools.cache
def _holds_ids(dtype: object) -> bool:
    return str(dtype).lower().endswith(_ID_DTYPES)


def _count_tokens(shape: tuple[int, ...], by_name: Mapping[str, Array]) -> Counts:
    positions = math.prod(shape)
    for key in _MASK_KEYS:
        if key in by_name and tuple(by_name[key].shape) == shape:
            # Not a plain sum: packed batches number their documents in the mask.
            return Counts(shape[0], (by_name[key] != 0).sum(), positions)
    return Counts(shape[0], positions, positions)


def _items(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, _SEQUENCES):
        return zip(getattr(value, "_fields", None) or itertools.repeat(""), value, strict=False)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return ()
