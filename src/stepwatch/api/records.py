"""What a run leaves behind: rows of metrics, incidents and checkpoints."""

from collections.abc import Mapping
from typing import Any, NamedTuple

ENDING_ACTIONS = ("stop", "abort", "raise", "requeue")
"""An incident with one of these actions ends its launch."""
ENDED_WELL = ("finished", "stopped")
"""The statuses of a launch that was not cut off."""


class Row(NamedTuple):
    """The metrics of one step. A later row for the same step, as from an evaluation, adds to it.

    Attributes:
        step: The step, counted from 1. Metrics logged before the first step have 0.
        time: When the row's first value was logged, in seconds since 1970.
        metrics: The values by key, such as `{"train/loss": 2.31}`. They can be NaN or infinite. Do
            not change the mapping: other sinks share it.
    """

    step: int
    time: float
    metrics: Mapping[str, float]


class Incident(NamedTuple):
    """Something that went wrong in a run.

    Attributes:
        step: The step that it is about.
        time: When it was reported, in seconds since 1970.
        kind: Its type, such as `nonfinite`, `spike`, `rollback` or `crash`.
        rank: The rank that it is about.
        action: What was done about it, such as `skip`, `warn`, `stop` or `none`.
        message: What happened, the evidence, and what to do.
        evidence: Figures and names, as JSON values.
    """

    step: int
    time: float
    kind: str
    rank: int
    action: str
    message: str
    evidence: Mapping[str, Any]


class Checkpoint(NamedTuple):
    """A committed checkpoint, as `on_checkpoint` gets it.

    Attributes:
        step: The steps completed when it was taken.
        location: The path or URL of its folder.
        weights_only: Whether it holds only the model, so that a run cannot resume from it.
        is_finite: Whether all its weights are finite.
    """

    step: int
    location: str
    weights_only: bool
    is_finite: bool
