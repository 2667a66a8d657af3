"""Reads the callbacks from a Composer or MindFormers file, and ignores the rest of the file."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from stepwatch.utils.building import Entry, entries_of
from stepwatch.utils.errors import ConfigError, KeyPath, Problem
from stepwatch.utils.messages import warn

_MINDFORMERS = "monitor_config"
_COMPOSER_KEYS = frozenset(
    {"max_duration", "max_epochs", "train_dataset", "train_loader", "train_batch_size", "inherits"}
    | {"model", "optimizer", "optimizers", "schedulers", "algorithms", "loggers", "dataloader"}
)
# The compat classes are not in the registry, so they are named by import path.
_CLASSES = {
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
# Arguments that Composer's callbacks have and stepwatch's do not.
_COMPOSER_ARGS = {"dataloader_label", "host_processors_per_node", "folder", "latest_artifact_name"}
_SKIPPED = {
    "image_visualizer": "stepwatch logs no images",
    "runtime_estimator": "SpeedMonitor logs time/eta_s",
    "optimizer_monitor": "GradMonitor and TrainingStateMonitor log its norms",
}
_SPEED_MONITOR_RENAMES = {"gpu_flops_available": "peak_flops", "time_unit": None}
_MAX_INHERITED = 16


def keys_to_read(keys: Collection[str]) -> Collection[str]:
    """Return the top-level keys to read. The other sections of a foreign file may be invalid."""
    if _is_mindformers_file(keys):
        return [_MINDFORMERS]
    return ["callbacks", "inherits"] if _is_composer_file(keys) else keys


def foreign_entries(
    content: Mapping[str, Any], keys: Collection[str], folder: Path, problems: list[Problem]
) -> list[Entry] | None:
    """Return the callbacks of a foreign file, or `None` for a stepwatch configuration.

    `keys` has all top-level keys, including those that were not read into `content`.
    """
    if _is_mindformers_file(keys):
        return [Entry((_MINDFORMERS,), "training_state_monitor", {"config": content[_MINDFORMERS]})]
    is_one_section = list(keys) == ["callbacks"]
    if not (_is_composer_file(keys) or (is_one_section and _needs_composer(content["callbacks"]))):
        return None
    entries = _merged_entries(content, folder, problems, _MAX_INHERITED)
    if not (entries or problems or "callbacks" in content):
        problems.append(Problem((), "looks like a Composer file, but has no 'callbacks:' section"))
    return list(_translated(entries.values()))


def with_file_keys(problem: Problem) -> Problem:
    """Remove the monitor's argument `config` from a key path, because the file has no such key."""
    is_inside = problem.path[:2] == (_MINDFORMERS, "config")
    return problem._replace(path=(_MINDFORMERS, *problem.path[2:])) if is_inside else problem


def _is_mindformers_file(keys: Collection[str]) -> bool:
    return "sinks" not in keys and _MINDFORMERS in keys


def _is_composer_file(keys: Collection[str]) -> bool:
    return "sinks" not in keys and not _COMPOSER_KEYS.isdisjoint(keys)


def _needs_composer(section: Any) -> bool:
    return any(
        "+" in str(name)
        or name in ("inherits", *_SKIPPED)
        or (name in _CLASSES and isinstance(args, Mapping) and _COMPOSER_ARGS & args.keys())
        for _, name, args in entries_of(section or {}, (), "callback", [])
    )


def _merged_entries(
    content: Mapping[str, Any], folder: Path, problems: list[Problem], depth: int
) -> dict[Any, Entry]:
    """Return a file's callbacks merged with the inherited ones. The file's own arguments win."""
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
    found = _merged_entries(
        content if isinstance(content, Mapping) else {}, file.parent, problems, depth - 1
    )
    return {key: each._replace(path=(*path, str(each.name))) for key, each in found.items()}


def _translated(entries: Collection[Entry]) -> Iterator[Entry]:
    for path, key, arguments in entries:
        name = str(key).partition("+")[0]
        if name in _SKIPPED:
            warn(f"Composer's {name} is skipped: {_SKIPPED[name]}")
            continue
        if name == "speed_monitor" and isinstance(arguments, Mapping):
            renamed = {_SPEED_MONITOR_RENAMES.get(k, k): v for k, v in arguments.items()}
            arguments = {k: v for k, v in renamed.items() if k}
        yield Entry(path, _CLASSES.get(name, name), arguments)
