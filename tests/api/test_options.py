from pathlib import Path
from typing import get_args

import pydantic
import pytest

from stepwatch.config.registry import CALLBACKS, SINKS
from stepwatch.utils.configurable import fields_of


def mentions_only_paths(annotation):
    kinds = [each for each in get_args(annotation) if each is not type(None)]
    return annotation is Path or (
        bool(kinds) and str not in kinds and mentions_only_paths(kinds[0])
    )


PATH_FIELDS = {
    f"{name}.{key}": field
    for name, cls in {**CALLBACKS.built_in, **SINKS.built_in}.items()
    for key, field in fields_of(cls).items()
    if mentions_only_paths(field.annotation)
}


@pytest.mark.parametrize("name", sorted({"tensorboard.log_dir", *PATH_FIELDS}))
def test_every_path_argument_may_start_at_home(name):
    adapter = pydantic.TypeAdapter(PATH_FIELDS[name].rebuild_annotation())
    assert adapter.validate_python("~/logs") == Path.home() / "logs"
