"""The random generators of one rank."""

import gc
import pickle
import random
import tempfile
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def capture(device: torch.device | None = None) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
    }
    if device is not None and device.type != "cpu":
        module = torch.get_device_module(device)
        state[device.type] = module.get_rng_state(device)
        # A model may be spread over several. Their generators live on the CPU, so this is cheap.
        state[f"every {device.type}"] = list(
            map(module.get_rng_state, range(module.device_count()))
        )
    return state


def restore(state: dict[str, Any], device: torch.device | None = None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device is not None:
        restore_devices(state, device)


def restore_devices(state: dict[str, Any], device: torch.device) -> None:
    if device.type in state:
        module = torch.get_device_module(device)
        for index, each in enumerate(
            state.get(f"every {device.type}", [])[: module.device_count()]
        ):
            module.set_rng_state(each, index)
        module.set_rng_state(state[device.type], device)  # This rank may have had another index.


def has_moved(since: dict[str, Any]) -> bool:
    now = capture()
    same = torch.equal(now["torch"], since["torch"])
    return not (same and now["python"] == since["python"] and now["numpy"] == since["numpy"])


def watch_all_generators() -> Callable[[], bool]:
    """Return a function that says whether a generator anywhere in the process has moved."""
    kinds = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
    # The collector does not track a `torch.Generator`, only the objects that hold one. One in a
    # running function's variable is found only on the stack.
    holders = [*gc.get_objects(), *(frame.f_locals for frame, _ in traceback.walk_stack(None))]
    found = {id(each): each for each in gc.get_referents(*holders) if type(each) in kinds}
    # Background threads draw from this one for their files' names.
    found.pop(id(getattr(getattr(tempfile, "_name_sequence", None), "_rng", None)), None)

    def states() -> list[bytes]:
        return [
            each.get_state().numpy().tobytes()
            if type(each) is torch.Generator
            else pickle.dumps(each)
            for each in found.values()
        ]

    before = states()
    return lambda: states() != before
