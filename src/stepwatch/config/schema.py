"""The JSON Schema of a configuration, for editors and linters."""

from typing import Any

import pydantic

from stepwatch.config.registry import CALLBACKS, SINKS, Registry
from stepwatch.utils.configurable import description_of, fields_of

_IMPORT_PATH = "[.:]"


def config_schema() -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    sections = {each.section: _section(each, definitions) for each in (CALLBACKS, SINKS)}
    keeps_defaults = {
        "description": "Whether the default callbacks run in addition to the ones named here.",
        "type": ["boolean", "null"],
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "stepwatch configuration",
        "type": ["object", "null"],
        "properties": {**sections, "defaults": keeps_defaults},
        "additionalProperties": False,
        "$defs": definitions,
    }


def _section(registry: Registry, definitions: dict[str, Any]) -> dict[str, Any]:
    names = registry.names()
    definitions[registry.section] = {
        "type": "object",
        "properties": {name: _arguments(registry.find(name), definitions) for name in names},
        "patternProperties": {_IMPORT_PATH: {"type": ["object", "null"]}},
        "additionalProperties": False,
    }
    mapping = {"$ref": f"#/$defs/{registry.section}"}
    entries = [
        {**mapping, "minProperties": 1, "maxProperties": 1},
        {"enum": names},
        {"type": "string", "pattern": _IMPORT_PATH},
    ]
    return {"anyOf": [{"type": "null"}, mapping, {"type": "array", "items": {"anyOf": entries}}]}


def _arguments(cls: type, definitions: dict[str, Any]) -> dict[str, Any]:
    schema: dict[str, Any] = {}
    if "__pydantic_validator__" in vars(cls):
        try:
            schema = pydantic.TypeAdapter(cls).json_schema()
        except pydantic.PydanticInvalidForJsonSchema:
            schema = {"propertyNames": {"enum": list(fields_of(cls))}}
    if getattr(cls, "extra_arguments_field", None):
        schema["additionalProperties"] = True
    definitions.update(schema.pop("$defs", {}))
    for name, argument in schema.get("properties", {}).items():
        if name not in schema.get("required", ()):
            notes = {
                key: argument.pop(key) for key in ("description", "default") if key in argument
            }
            schema["properties"][name] = {**notes, "anyOf": [argument, {"type": "null"}]}
    return {**schema, "type": ["object", "null"], "description": description_of(cls)}
