"""Our state inside `trainer_state.json`.

Not through `ExportableState`, which restores only on request and then into new objects.
"""

import base64
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stepwatch.core.saved_state import check_version

KEY = "stepwatch"


def encode(state: dict[str, Any]) -> dict[str, Any]:
    """Plain JSON where that gives the state back exactly, else `torch.save` inside JSON."""
    try:
        if json.loads(json.dumps(state, allow_nan=False)) == state:
            return state
    except (TypeError, ValueError):
        pass
    torch.save(state, file := io.BytesIO())
    packed = base64.b64encode(file.getvalue()).decode()
    return {"format_version": state["format_version"], "torch_base64": packed}


def decode(stored: dict[str, Any]) -> dict[str, Any]:
    check_version(stored)
    if "torch_base64" not in stored:
        return stored
    file = io.BytesIO(base64.b64decode(stored["torch_base64"]))
    state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    return state


@contextmanager
def placed_in(trainer_state: Any, state: dict[str, Any] | None) -> Iterator[None]:
    trainer_state.stateful_callbacks[KEY] = state and encode(state)
    try:
        yield
    finally:
        del trainer_state.stateful_callbacks[KEY]
