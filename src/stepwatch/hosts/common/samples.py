"""What stepwatch needs of a loader: its length, and the samples of each step."""

from typing import Any

from torch.utils.data import IterableDataset

from stepwatch.backends.torch.state.seen_samples import SeenSamples
from stepwatch.engine.plan import Plan
from stepwatch.utils.patches import Patches


def note_indices(plan: Plan, loader: Any, patches: Patches) -> None:
    """Record the indices that a training loader draws. Call it before the loader is iterated."""
    if plan.reads_vitals:
        SeenSamples.install(loader, patches)


def tokenizer_of(*owners: Any) -> Any:
    names = ("processing_class", "tokenizer", "processor")
    found = (getattr(owner, name, None) for owner in owners for name in names)
    return next((each for each in found if each is not None), None)


def exact_length(loader: Any) -> int | None:
    # torch only estimates the length of a loader over an iterable dataset.
    if isinstance(getattr(loader, "dataset", loader), IterableDataset):
        return None
    try:
        return len(loader)
    except TypeError:
        return None
