"""Describes a run's data, model and seed, without fetching a sample or running the user's code."""

import contextlib
import os
import re
from collections import UserDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler

from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.state.digests import digest, has_values, is_plain, sampled
from stepwatch.utils.imports import is_instance

_SAMPLED_ITEMS, _MOST_DEPTH = 16, 5
_CONTAINERS = (dict, UserDict, list, tuple, range)


def of_model(model: nn.Module, *, is_used: bool = False) -> dict[str, Any]:
    """The model's description shows settings that no weight does, such as the dropout rate.

    With `is_used`, the model has been trained in this process, and is no longer as it was built.
    """
    seed = torch.initial_seed()
    # A generator that nobody has seeded has a random seed of 64 bits.
    found: dict[str, Any] = {"seed": seed if seed < 2**32 else None}
    if is_used:
        return found
    frozen = sorted(k for k, each in wrappers.named_parameters(model) if not each.requires_grad)
    found["trainable"] = xxhash.xxh3_64_hexdigest(" ".join(frozen).encode()) if frozen else "all"
    with contextlib.suppress(Exception):
        inner = wrappers.unwrap(model)
        text = re.sub(r"0x[0-9a-f]+", "", f"{inner!r} {getattr(inner, 'name_or_path', '')}")
        found["model"] = xxhash.xxh3_64_hexdigest(f"{text} {list(_coefficients(inner))}".encode())
    return found


def _coefficients(model: nn.Module) -> Iterator[float]:
    """Yield the floats that no `repr` shows, such as a loss weight or a LoRA's scaling."""
    for module in model.modules():
        for name, value in vars(module).items():
            values = value.values() if type(value) is dict else [value]
            if not name.startswith("_"):  # A large one may be the time.
                yield from (each for each in values if type(each) is float and abs(each) < 1e4)


def of_loader(loader: Any) -> dict[str, Any]:
    if not isinstance(loader, DataLoader):
        return of_data(loader) if isinstance(loader, Sequence | Tensor) else {}
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # Lightning wraps it.
    subset = sampler.indices if isinstance(sampler, SubsetRandomSampler) else None
    return {"batch_size": batch_size_of(loader), **of_data(loader.dataset, subset)}


def batch_size_of(loader: Any) -> int | None:
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def of_data(dataset: Any, subset: Sequence[int] | None = None) -> dict[str, Any]:
    """Return the number of samples, and a checksum of some of what the data set holds."""
    found: dict[str, Any] = {}
    with contextlib.suppress(Exception):
        size = found["data_size"] = len(dataset)
        if not isinstance(dataset, IterableDataset):
            chosen = [] if subset is None else sorted(map(int, subset))
            if parts := [*_contents(dataset, size, 0), *_items(chosen, 1)]:
                found["data"] = xxhash.xxh3_64_hexdigest(
                    "\n".join(parts).encode("utf-8", "replace")
                )
    return found


def _contents(dataset: Any, size: int, depth: int) -> Iterator[str]:
    """Look only at what has an entry for each sample. The rest may be counters or caches."""
    if is_instance(dataset, "datasets", "Dataset"):
        rows = dataset.with_format("arrow")  # This leaves out the user's transform.
        yield from (str(rows[index].to_pylist()) for index in _spread(size))
    elif isinstance(dataset, list | tuple | range | Tensor | np.ndarray):
        yield from _items(dataset, depth)
    elif depth < _MOST_DEPTH:
        for value in getattr(dataset, "__dict__", {}).values():
            is_few = isinstance(value, _CONTAINERS) and len(value) != size
            for part in _picked(value, _SAMPLED_ITEMS) if is_few else [value]:
                if isinstance(part, Dataset) or is_instance(part, "datasets", "Dataset"):
                    yield from _contents(part, len(part), depth + 1)
                elif _has_entry_for_each(part, size):
                    yield from _items(part, depth + 1)


def _has_entry_for_each(value: Any, size: int) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return bool(value.ndim and np.prod(value.shape) >= size)
    is_table = is_instance(value, "pandas", "DataFrame")
    return (is_table or isinstance(value, list | tuple | range)) and len(value) == size


def _items(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, Tensor):
        if is_plain(value) and has_values(value) and value.ndim:
            yield from (digest(sampled(value[index])) for index in _spread(len(value)))
        elif not value.ndim:
            yield str(value.item())
    elif isinstance(value, np.ndarray):
        picked = [value.flat[index] for index in _spread(value.size, _SAMPLED_ITEMS**2)]
        yield from (part for each in picked for part in _items(each, depth + 1))
    elif isinstance(value, str | os.PathLike):  # A job's scratch folder differs between launches.
        yield os.fspath(value).rpartition("/")[2][:1000]
    elif isinstance(value, int | float | np.generic):
        yield str(value)
    elif is_instance(value, "pandas", "DataFrame"):
        yield from _items(value.iloc[list(_spread(len(value)))].to_numpy(), depth)
    elif isinstance(value, _CONTAINERS) and depth < _MOST_DEPTH:
        for item in _picked(value, max(2, _SAMPLED_ITEMS >> depth // 2)):
            yield from _items(item, depth + 1)


def _picked(container: Any, count: int) -> list[Any]:
    """Read through the built-in type, since a subclass's own methods may transform a sample."""
    container = container.data if isinstance(container, UserDict) else container
    container = list(dict.values(container)) if isinstance(container, dict) else container
    base: Any = next(each for each in (list, tuple, range) if isinstance(container, each))
    return [base.__getitem__(container, i) for i in _spread(base.__len__(container), count)]


def _spread(size: int, count: int = _SAMPLED_ITEMS) -> list[int]:
    return sorted({index * (size - 1) // (count - 1) for index in range(count)}) if size else []
