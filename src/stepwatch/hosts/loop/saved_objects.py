"""Saves and restores the model, optimizers, schedulers, scaler and `state=` objects."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.parameters import Parameters
from stepwatch.backends.torch.state import plain_data, safe_dcp
from stepwatch.hosts.loop.support import Setup
from stepwatch.utils.errors import CheckpointError
from stepwatch.utils.messages import some

OBJECTS = "objects.pt"
"""The file with everything but the tensors, which are in the distributed checkpoint beside it."""


def collect(setup: Setup, *, weights_only: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the objects' state without its tensors, and the live tensors by path."""
    weights.reshard(setup.model)
    model = setup.model
    state: dict[str, Any] = {
        "model": {wrappers.bare_key(model, k): v for k, v in model.state_dict().items()}
    }
    if not weights_only:
        parameter_names = _parameter_names(setup)
        state["optimizers"] = [_by_name(each, parameter_names) for each in setup.optimizers]
        state["schedulers"] = [
            each.state_dict() for each in setup.schedulers if hasattr(each, "state_dict")
        ]
        state["scaler"] = setup.scaler.state_dict() if setup.scaler else None
        state["state"] = {name: each.state_dict() for name, each in setup.state.items()}
    tensors: dict[str, Tensor] = {}
    return {
        key: plain_data.pack(part, key, tensors.__setitem__) for key, part in state.items()
    }, tensors


def restore(setup: Setup, folder: Path) -> None:
    packed = plain_data.read(folder / OBJECTS)
    current, live = collect(setup, weights_only=False)
    _check_same_objects(packed, current, folder)
    parameters = {name: parameter for parameter, name in _parameter_names(setup).items()}
    tensors = {
        key: _target(key, saved, live.get(key), parameters)
        for key, saved in safe_dcp.tensor_metadata(folder).items()
    }
    safe_dcp.load_into(tensors, folder)
    state = plain_data.unpack(packed, tensors)

    model_state = setup.model.state_dict()
    model_state.update(
        {key: state["model"][wrappers.bare_key(setup.model, key)] for key in model_state}
    )
    setup.model.load_state_dict(model_state)
    for optimizer, saved in zip(setup.optimizers, state["optimizers"], strict=True):
        _load_optimizer(optimizer, saved, _parameter_names(setup), folder)
    schedulers = [each for each in setup.schedulers if hasattr(each, "state_dict")]
    for scheduler, saved in zip(schedulers, state["schedulers"], strict=True):
        scheduler.load_state_dict(saved)
    if setup.scaler and state["scaler"]:
        setup.scaler.load_state_dict(state["scaler"])
    for name, each in setup.state.items():
        each.load_state_dict(state["state"][name])


def _parameter_names(setup: Setup) -> dict[Tensor, str]:
    parameters = Parameters(setup.model, setup.optimizers, "groups")
    return dict(zip(parameters.tensors, parameters.names, strict=True))


def _by_name(optimizer: Optimizer, names: dict[Tensor, str]) -> dict[str, Any]:
    """Key the state by parameter name, so that a load can shard each tensor like its parameter."""
    order = [names[each] for group in optimizer.param_groups for each in group["params"]]
    state = optimizer.state_dict()
    state["state"] = {order[k] if isinstance(k, int) else k: v for k, v in state["state"].items()}
    state["param_groups"] = [
        {**g, "params": [order[i] for i in g["params"]]} for g in state["param_groups"]
    ]
    return state


def _load_optimizer(
    optimizer: Optimizer, saved: dict[str, Any], names: dict[Tensor, str], folder: Path
) -> None:
    groups = [[names[each] for each in group["params"]] for group in optimizer.param_groups]
    saved_groups = [group["params"] for group in saved["param_groups"]]
    if groups != saved_groups:
        differing = {name for group in groups for name in group} ^ {
            name for group in saved_groups for name in group
        }
        raise CheckpointError(
            f"the optimizer in {folder} has different parameter groups from this run's: "
            f"{some(sorted(differing), 8) or 'their order differs'}. "
            "If the saved run added groups while training, add them before the Watch starts."
        )
    index = {name: number for number, name in enumerate(name for group in groups for name in group)}
    saved["state"] = {index.get(key, key): v for key, v in saved["state"].items()}
    saved["param_groups"] = [
        {**g, "params": [index[name] for name in g["params"]]} for g in saved["param_groups"]
    ]
    optimizer.load_state_dict(saved)


def _target(key: str, saved: Any, live: Tensor | None, parameters: dict[str, Tensor]) -> Tensor:
    """Return the tensor to load into: the live one, or a new one with the same sharding."""
    dtype = saved.properties.dtype
    if (
        live is not None
        and not nn.parameter.is_lazy(live)
        and (live.shape, live.dtype) == (saved.size, dtype)
    ):
        return live.detach() if key.startswith("model/") else torch.empty_like(live)
    kind, _, _, name, *_ = [*key.split("/"), "", "", ""]
    like = parameters.get(name) if kind == "optimizers" else live
    if like is not None and wrappers.is_dtensor(like) and like.shape == saved.size:
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    return safe_dcp.empty_like(saved)


def _check_same_objects(saved: dict[str, Any], current: dict[str, Any], folder: Path) -> None:
    for part in ("optimizers", "schedulers"):
        if len(saved[part]) != len(current[part]):
            raise CheckpointError(
                f"{folder} has {len(saved[part])} {part}, but this run has {len(current[part])}"
            )
    if differing := saved["model"].keys() ^ current["model"].keys():
        raise CheckpointError(
            f"{folder} and the model differ in the keys {some(sorted(differing), 8)}"
        )
    if missing := current["state"].keys() - saved["state"].keys():
        raise CheckpointError(f"{folder} has no state= entry for {', '.join(sorted(missing))}")
