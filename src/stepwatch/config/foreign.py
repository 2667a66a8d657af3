"""Takes the callbacks out of a Composer or MindFormers file, and leaves the rest of it unread."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from stepwatch.utils.building import Entry, entries_of
from stepwatch.utils.errors import ConfigError, KeyPath, Problem
from stepwatch.utils.messages import warn

_MINDFORMERS = "monitor_config"
_MARKS_OF_COMPOSER = frozenset(
    {"max_duration", "max_epochs", "train_dataset", "train_loader", "train_batch_size", "inherits"}
    | {"model", "optimizer", "optimizers", "schedulers", "algorithms", "loggers", "dataloader"}
)
# As any class outside this package, they go by import path.
_COMPOSERS = {
    key: f"stepwatch.compat.composer:{name}"
    for key, name in {
        "checkpoint_saver": "CheckpointSaver",
        "early_stopper": "EarlyStopper",
        "grad_monitor": "GradMonitor",
        "lr_monitor": "LRMonitor",
        "memory_monitor": "MemoryMonitor",
        "mlperf": "MLPerfCallback",
        "speed_monitor": "SpeedMonitor",
        "threshold_stopper": "ThresholdStopper",
    }.items()
}
_ONLY_COMPOSERS = {"dataloader_label", "host_processors_per_node", "folder", "latest_artifact_name"}
_LEFT_OUT = {
    "image_visualizer": "stepwatch logs no images",
    "runtime_estimator": "SpeedMonitor logs time/eta_s",
    "optimizer_monitor": "GradMonitor and TrainingStateMonitor log its norms",
}
_OF_LATER_SPEED_MONITORS = {"gpu_flops_available": "peak_flops", "time_unit": None}
_MAX_INHERITED = 16


def keys_to_read(keys: Collection[str]) -> Collection[str]:
    """Of a file's top level. What a foreign file has elsewhere need not even be valid."""
    if _is_mindformers_file(keys):
        return [_MINDFORMERS]
    return ["callbacks", "inherits"] if _is_composers_file(keys) else keys


def foreign_entries(
    content: Mapping[str, Any], keys: Collection[str], folder: Path, problems: list[Problem]
) -> list[Entry] | None:
    """`None` for a configuration of ours. `keys` are all of its top level, read or not."""
    if _is_mindformers_file(keys):
        return [Entry((_MINDFORMERS,), "training_state_monitor", {"config": content[_MINDFORMERS]})]
    is_whole_file = _is_composers_file(keys)
    if not (is_whole_file or (list(keys) == ["callbacks"] and _is_composers(content["callbacks"]))):
        return None
    entries = _inheriting(content, folder, problems, _MAX_INHERITED)
    if not (entries or problems or "callbacks" in content):
        problems.append(Problem((), "this looks like Composer's, but has no 'callbacks:' section"))
    return list(_translated(entries.values()))


def as_written(problem: Problem) -> Problem:
    """MindFormers' section is one argument of its monitor."""
    is_inside = problem.path[:2] == (_MINDFORMERS, "config")
    return problem._replace(path=(_MINDFORMERS, *problem.path[2:])) if is_inside else problem


def _is_mindformers_file(keys: Collection[str]) -> bool:
    return "sinks" not in keys and _MINDFORMERS in keys


def _is_composers_file(keys: Collection[str]) -> bool:
    return "sinks" not in keys and not _MARKS_OF_COMPOSER.isdisjoint(keys)


def _is_composers(section: Any) -> bool:
    return any(
        "+" in str(name)
        or name in ("inherits", *_LEFT_OUT)
        or (name in _COMPOSERS and isinstance(given, Mapping) and _ONLY_COMPOSERS & given.keys())
        for _, name, given in entries_of(section or {}, (), "callback", [])
    )


def _inheriting(
    content: Mapping[str, Any], folder: Path, problems: list[Problem], depth: int
) -> dict[Any, Entry]:
    """A file's own arguments go over those that it inherits."""
    own = list(entries_of(content.get("callbacks") or {}, ("callbacks",), "callback", problems))
    sources: list[tuple[KeyPath, Any]] = [(("inherits",), content.get("inherits"))]
    sources += [(each.path, each.arguments) for each in own if each.name == "inherits"]
    merged: dict[Any, Entry] = {}
    for path, files in sources:
        for file in [files] if isinstance(files, str) else files or ():
            merged |= _inherited(folder / str(file), path, problems, depth)
    taken: set[Any] = set()
    for entry in (each for each in own if each.name != "inherits"):
        key = (entry.name, entry.path) if entry.name in taken else entry.name
        taken.add(entry.name)
        earlier = merged[key].arguments if key in merged else None
        if isinstance(earlier, Mapping) and isinstance(entry.arguments, Mapping | None):
            entry = entry._replace(arguments={**earlier, **(entry.arguments or {})})
        merged[key] = entry
    return merged


def _inherited(file: Path, path: KeyPath, problems: list[Problem], depth: int) -> dict[Any, Entry]:
    from stepwatch.utils.yaml import read_document

    try:
        if not depth:
            raise ConfigError(f"{file} inherits from itself")
        content = read_document(file, keep=lambda _: ["callbacks", "inherits"]).content
    except ConfigError as error:
        problems.append(Problem(path, str(error)))
        return {}
    found = _inheriting(
        content if isinstance(content, Mapping) else {}, file.parent, problems, depth - 1
    )
    return {key: each._replace(path=(*path, str(each.name))) for key, each in found.items()}


def _translated(entries: Collection[Entry]) -> Iterator[Entry]:
    for path, key, arguments in entries:
        name = str(key).partition("+")[0]
        if name in _LEFT_OUT:
            warn(f"Composer's {name} is left out: {_LEFT_OUT[name]}")
            continue
        if name == "speed_monitor" and isinstance(arguments, Mapping):
            renamed = {_OF_LATER_SPEED_MONITORS.get(k, k): v for k, v in arguments.items()}
            arguments = {k: v for k, v in renamed.items() if k}
        yield Entry(path, _COMPOSERS.get(name, name), arguments)
