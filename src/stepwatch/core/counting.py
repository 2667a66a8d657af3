"""Counts the samples and tokens in a batch."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from stepwatch.core.host import Array, Scalar

_ID_KEYS = ("input_ids", "inputs_embeds")
_MASK_KEYS = ("attention_mask", "mask")
_ID_DTYPES = ("int32", "int64")
_MAX_DEPTH = 4


class Counts(NamedTuple):
    """The size of some data. `None` is unknown."""

    samples: Scalar | None = None
    tokens: Scalar | None = None
    positions: Scalar | None = None
    """Tokens with the padding."""


class BatchCounter:
    """Counts with the user's functions where there are any, and by the batch's shapes otherwise."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.samples: Callable[[Any], Scalar] | None = None
        self.tokens: Callable[[Any], Scalar] | None = None
        self._warn = warn

    def count(self, batch: Any) -> Counts:
        if batch is None:
            return Counts()
        try:
            counts = count_by_shape(batch)
        except Exception:
            counts = Counts()
        if self.samples:
            counts = counts._replace(samples=self._ask("count_samples", self.samples, batch))
        if self.tokens:
            tokens = self._ask("count_tokens", self.tokens, batch)
            counts = counts._replace(tokens=tokens)
        return counts

    def _ask(self, name: str, count: Callable[[Any], Scalar], batch: Any) -> Scalar | None:
        try:
            value = count(batch)
            if math.prod(getattr(value, "shape", ())) != 1:
                raise ValueError("not one number")
            return value if hasattr(value, "shape") else int(value)
        except Exception as error:
            self._warn(f"{name} failed ({type(error).__name__}), so its counts are left out")
            return None


def count_by_shape(batch: Any) -> Counts:
    named = list(_arrays(batch, "", 0))
    if not named:
        is_texts = isinstance(batch, list) and all(isinstance(item, str) for item in batch)
        return Counts(len(batch) if is_texts else None)
    by_name = dict(reversed(named))
    for key in _ID_KEYS:
        if key in by_name and by_name[key].ndim >= 2:
            shape = tuple(by_name[key].shape)
            return _count_tokens(shape[:-1] if key == "inputs_embeds" else shape, by_name)

    first = named[0][1]
    if _may_be_separate_samples(batch) or any(
        array.shape[0] != first.shape[0] for _, array in named
    ):
        return Counts()
    if first.ndim == 2 and str(first.dtype).lower().endswith(_ID_DTYPES):
        return _count_tokens(tuple(first.shape), by_name)
    if "attention_mask" in by_name and by_name["attention_mask"].ndim == 2:
        return _count_tokens(tuple(by_name["attention_mask"].shape), by_name)
    return Counts(first.shape[0])


def _may_be_separate_samples(batch: Any) -> bool:
    """As a collate function that stacks nothing leaves them. Their first dimension is no count."""
    fields = [item for _, item in _items(batch)]
    if all(isinstance(field, list | tuple) for field in fields):
        return bool(fields)
    kinds = {(getattr(field, "ndim", 0), str(getattr(field, "dtype", ""))) for field in fields}
    is_uniform = len(kinds) == 1 and not any(dtype.endswith(_ID_DTYPES) for _, dtype in kinds)
    return isinstance(batch, list) and len(fields) > 3 and is_uniform


def _count_tokens(shape: tuple[int, ...], by_name: Mapping[str, Array]) -> Counts:
    positions = math.prod(shape)
    for key in _MASK_KEYS:
        if key in by_name and tuple(by_name[key].shape) == shape:
            # Not a plain sum: packed batches number their documents in the mask.
            return Counts(shape[0], (by_name[key] != 0).sum(), positions)
    return Counts(shape[0], positions, positions)


def _arrays(value: Any, name: str, depth: int) -> Iterator[tuple[str, Array]]:
    """Each array of one or more dimensions, with the key or field that it stands under."""
    if hasattr(value, "ndim") and hasattr(value, "dtype"):
        if value.ndim:
            yield name, value
    elif depth < _MAX_DEPTH:
        for key, item in _items(value):
            yield from _arrays(item, key, depth + 1)


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from zip(value._fields, value, strict=True)
    elif isinstance(value, tuple | list):
        yield from (("", item) for item in value)
    elif dataclasses.is_dataclass(value):
        yield from ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
