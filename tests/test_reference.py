"""Every public name is documented, in `help()` and in reference pages that are current."""

import dataclasses
import inspect
import pydoc
import re

import pytest

import stepwatch as sw
from scripts import reference

OBJECTS = {name: each for page in reference.contents().values() for name, each in page.items()}


def test_the_pages_are_current():
    pages = reference.pages()
    stale = [path.name for path, text in pages.items() if path.read_text() != text]
    assert not stale, "run `make docs`"
    assert set(reference.DOCS.glob("reference/*")) <= set(pages)


def undocumented(name, value):
    text = inspect.getdoc(value) or ""
    if not text or (inspect.isclass(value) and not value.__doc__):
        yield name
    for parameter in reference.parameters(value):
        if not re.search(rf"^    \*{{0,2}}{parameter.name}: \S", text, re.M):
            yield f"{name}({parameter.name})"


@pytest.mark.parametrize("name", OBJECTS)
def test_the_docstrings_describe_every_argument(name):
    value = OBJECTS[name]
    missing = list(undocumented(name, value))
    for key in reference.members(value) if inspect.isclass(value) else ():
        missing += undocumented(f"{name}.{key}", getattr(value, key))
    assert not missing, missing
    assert "FieldInfo" not in pydoc.render_doc(value)


def test_a_users_own_callback_gets_the_same_help():
    made = []

    class Own(sw.Callback):
        """Does little."""

        floor: float
        """The lowest loss."""
        every: sw.When = 10
        """When to look."""
        keys: list[str] = dataclasses.field(default_factory=lambda: made.append(1) or ["a"])

    assert made == []
    assert str(inspect.signature(Own)) == "(floor, every=10, keys=['a'])"
    assert Own.__doc__ == (
        "Does little.\n\nArgs:\n    floor: The lowest loss.\n    every: When to look."
    )
