"""Saves and restores the model, optimizers, schedulers, scaler and `state=` objects."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.api.ranks import Ranks
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.parameters import Parameters, parameters_of
from stepwatch.backends.torch.state import plain_data, safe_dcp
from stepwatch.backends.torch.state.live_state import local_optimizer
from stepwatch.checkpoint.resume import Resume
from stepwatch.hosts.loop.support import Setup
from stepwatch.utils.errors import CheckpointError
from stepwatch.utils.messages import some


def objects_file(rank: int) -> str:
    """The file with everything but the tensors. A rank has its own only if it differs from 0's."""
    return f"objects-rank{rank}.pt" if rank else "objects.pt"


def own_key(key: str, rank: int) -> str:
    """The key in the distributed checkpoint of a tensor that differs from rank 0's."""
    return f"rank{rank}/{key}"


def has_own_objects(resume: Resume) -> bool:
    """Whether any `state=` object differed between the ranks."""
    first, *others = (each["state"] for each in _all_objects(resume))
    keys = safe_dcp.tensor_metadata(resume.folder)
    return any(repr(each) != repr(first) for each in others) or any(
        re.match(r"rank\d+/state/", key) for key in keys
    )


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


def restore(setup: Setup, resume: Resume, ranks: Ranks) -> None:
    folder = resume.folder
    rank = ranks.rank if objects_file(ranks.rank) in resume.manifest.files else 0
    packed = plain_data.read(folder / objects_file(rank))
    current, live = collect(setup, weights_only=False)
    _check_same_objects(packed, current, folder)
    if resume.manifest.world_size != ranks.world_size:
        _take_over_optimizer_state(packed, setup, resume)
    parameters = {name: parameter for parameter, name in _parameter_names(setup).items()}
    stored = safe_dcp.tensor_metadata(folder)
    # A tensor that only one rank had is another rank's now if the number of ranks has changed.
    keys = {re.sub(r"^rank\d+/", "", key): key for key in stored} | {key: key for key in stored}
    own = {path: own_key(path, ranks.rank) for path in plain_data.tensor_paths(packed)}
    keys = {path: key if key in stored else keys[path] for path, key in own.items()}
    tensors = {p: _target(p, stored[key], live.get(p), parameters) for p, key in keys.items()}
    safe_dcp.load_into({keys[path]: each for path, each in tensors.items()}, folder)
    state = plain_data.unpack(packed, tensors)

    model_state = setup.model.state_dict()
    model_state.update(
        {key: state["model"][wrappers.bare_key(setup.model, key)] for key in model_state}
    )
    # The keys are checked already. bitsandbytes' layers save some that they refuse to load.
    setup.model.load_state_dict(model_state, strict=False)
    for optimizer, saved in zip(setup.optimizers, state["optimizers"], strict=True):
        _load_optimizer(optimizer, saved, _parameter_names(setup), folder)
    schedulers = [each for each in setup.schedulers if hasattr(each, "state_dict")]
    for scheduler, saved in zip(schedulers, state["schedulers"], strict=True):
        scheduler.load_state_dict(saved)
    if setup.scaler and state["scaler"]:
        setup.scaler.load_state_dict(state["scaler"])
    for name, each in setup.state.items():
        each.load_state_dict(state["state"][name])


def _all_objects(resume: Resume) -> list[dict[str, Any]]:
    names = map(objects_file, range(resume.manifest.world_size))
    return [plain_data.read(resume.folder / n) for n in names if n in resume.manifest.files]


def _take_over_optimizer_state(packed: dict[str, Any], setup: Setup, resume: Resume) -> None:
    """Give this rank the state of the parameters that it now updates, whichever rank had it."""
    names, everyone = _parameter_names(setup), _all_objects(resume)
    for number, optimizer in enumerate(setup.optimizers):
        held = {names[each] for each in parameters_of([local_optimizer(optimizer)])}
        others = {names[each] for each in parameters_of([optimizer])} - held
        merged = {}
        for each in [*everyone, packed]:
            merged.update(each["optimizers"][number]["state"])
        packed["optimizers"][number]["state"] = {k: v for k, v in merged.items() if k not in others}


def _parameter_names(setup: Setup) -> dict[Tensor, str]:
    parameters = Parameters(setup.model, setup.optimizers, "groups")
    return dict(zip(parameters.tensors, parameters.names, strict=True))


def _by_name(optimizer: Optimizer, names: dict[Tensor, str]) -> dict[str, Any]:
    """Key the state by parameter name, so that a load can shard each tensor like its parameter."""
    inner = local_optimizer(optimizer)
    order, state = [names[each] for each in parameters_of([inner])], inner.state_dict()
    state["state"] = {order[k] if isinstance(k, int) else k: v for k, v in state["state"].items()}
    groups = state["param_groups"] if inner is optimizer else optimizer.param_groups
    state["param_groups"] = [
        {**saved, "params": [names[each] for each in group["params"]]}
        for saved, group in zip(groups, optimizer.param_groups, strict=True)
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
            "Build the optimizer as the first launch did."
        )
    inner = local_optimizer(optimizer)
    index = {names[each]: number for number, each in enumerate(parameters_of([inner]))}
    if inner is not optimizer:
        for group, values in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            group.update({**values, "params": group["params"]})
    saved["state"] = {index.get(key, key): v for key, v in saved["state"].items()}
    saved["param_groups"] = [
        {**values, "params": [index[names[each]] for each in group["params"]]}
        for values, group in zip(saved["param_groups"], inner.param_groups, strict=True)
    ]
    inner.load_state_dict(saved)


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
