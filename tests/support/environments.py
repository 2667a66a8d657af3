"""Composer and MindSpore need environments of their own. Each runs the tests that concern it."""

import importlib.util
import re

OWN_VENVS = ("composer", "mindspore")
HERE = next((name for name in OWN_VENVS if importlib.util.find_spec(name)), None)

_OWNERS = {**{name: name for name in OWN_VENVS}, "mindformers": "mindspore"}
# Files in which some tests take the host as a parameter.
_SHARED = {
    "composer": r"def test_\w+\([^)]*\bhost\b|(list\(|params=)(HOSTS|TRAINERS)",
    "mindspore": r"HOSTS_HERE",
}


def _owner(path):
    return _OWNERS.get(path.parent.name) or _OWNERS.get(path.stem.removeprefix("test_"))


def pytest_ignore_collect(collection_path):
    path = collection_path
    if not path.name.startswith("test_") or path.suffix != ".py" or _owner(path) == HERE:
        return None
    is_shared = HERE and _owner(path) is None and re.search(_SHARED[HERE], path.read_text())
    return None if is_shared else True


def pytest_collection_modifyitems(config, items):
    def is_ours(item):
        ids = item.callspec.id.split("-") if hasattr(item, "callspec") else ()
        return _owner(item.path) == HERE or HERE in ids

    config.hook.pytest_deselected(items=[item for item in items if not is_ours(item)])
    items[:] = filter(is_ours, items)
