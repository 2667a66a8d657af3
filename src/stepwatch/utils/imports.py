"""Import paths and optional packages."""

import functools
import importlib
import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Iterable
from typing import Any

from stepwatch.utils.errors import ConfigError, describe, unknown


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and (":" in name or "." in name)


def import_object(path: str) -> Any:
    """The object at `package.module:name` or `package.module.name`."""
    module_name, _, name = path.rpartition(":" if ":" in path else ".")
    if not module_name or not name:
        raise ConfigError(f"{path!r} is not an import path such as 'package.module:name'")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise ConfigError(f"cannot import {module_name!r}: {describe(error)}") from None
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [each for each in dir(module) if not each.startswith("_")]
        raise ConfigError(f"in {module_name}: {unknown('name', name, public)}") from None


def import_path(target: Any) -> str:
    """The path that `import_object` takes for a class or function."""
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}"


def is_instance(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, but without importing `module`. False if it has not been imported."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ConfigError(f"{module} is not installed: pip install 'stepwatch[{extra}]'")


def versions(packages: Iterable[str]) -> dict[str, str]:
    found = {"python": platform.python_version()}
    return found | {
        each: version for each in ("stepwatch", *packages) if (version := _version(each))
    }


@functools.cache
def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
