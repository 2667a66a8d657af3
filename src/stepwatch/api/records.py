"""What a run leaves behind: rows of metrics, and incidents."""

from collections.abc import Mapping
from typing import Any, NamedTuple

ENDING_ACTIONS = ("stop", "abort", "raise", "requeue")
"""An incident with one of these is the end of its start."""
ENDED_WELL = ("finished", "stopped")
"""The statuses of a start that nothing cut off."""


class Row(NamedTuple):
    """Metrics of one step. A later row for the same step, such as an evaluation's, adds to it."""

    step: int
    time: float
    metrics: Mapping[str, float]


class Incident(NamedTuple):
    """Something that went wrong. The message gives verdict, evidence and next step."""

    step: int
    time: float
    kind: str
    rank: int
    action: str
    message: str
    evidence: Mapping[str, Any]
