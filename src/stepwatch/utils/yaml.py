"""Reads a YAML or JSON file in any common encoding, and records the line of each key."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from stepwatch.utils.errors import ConfigError, KeyPath, Problem
from stepwatch.utils.files import decode_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 10_000

_ODD_INDENTS = {"\t": "a tab", "\xa0": "a no-break space"}
_KEY_ON_LINE = re.compile(r"[\s-]*([\w.]+)\s*:")

Choice = Callable[[Collection[str]], Collection[str]]


class Document(NamedTuple):
    path: Path
    content: Any
    lines: dict[KeyPath, int]
    keys: Collection[str] = ()
    """All top-level keys, including those whose values were not read."""

    def locate(self, problem: Problem) -> str:
        """Prefix the problem with the file, and the line of its deepest key that the file has."""
        paths = (problem.path[:length] for length in range(len(problem.path), 0, -1))
        line = next((self.lines[path] for path in paths if path in self.lines), 1)
        return f"{self.path}:{line}: {problem}"


class _Fault(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.line = line
        self.message = message


def read_document(path: Path, what: str = "configuration", keep: Choice = list) -> Document:
    return parse_document(_read_text(path, what), path, keep)


def parse_document(text: str, path: Path, keep: Choice = list) -> Document:
    """Parse YAML text. Errors cite `path`, and `keep` selects the top-level keys to read."""
    lines: dict[KeyPath, int] = {}
    try:
        try:
            _check_size(text)
            yaml = YAML(typ="safe", pure=True)
            root = yaml.compose(text)
            if root is None:
                return Document(path, None, lines)
            keys = _prune(root, keep)
            _note_lines(root, (), lines)
            return Document(path, yaml.constructor.construct_document(root), lines, keys)
        except (YAMLError, ValueError, TypeError, AssertionError, KeyError) as error:
            raise _explain(error, text) from None
    except _Fault as fault:
        raise ConfigError(f"{path}:{fault.line}: {fault.message}") from None


def _read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the {what}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: a {what} may not be larger than 1 MB")

    text = re.sub(r"\r\n?", "\n", decode_text(data))
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        # Editors leave tabs at the ends of lines, where they mean nothing but trip the parser.
        return "\n".join(line.rstrip(" \t") for line in text.split("\n"))
    return text.replace("\t", " ")  # In valid JSON, a literal tab can only be whitespace.


def _check_size(text: str) -> None:
    """Enforce the limits on the parser's events, so that an oversized document is never built."""
    total = documents = 0
    open_collections: list[tuple[str | None, int, int]] = []
    anchored: dict[str | None, tuple[int, int]] = {}  # values and depth under each anchor
    for event in YAML(typ="safe", pure=True).parse(text):
        line, depth = event.start_mark.line + 1, len(open_collections)
        if isinstance(event, events.DocumentStartEvent):
            documents += 1
        elif isinstance(event, events.CollectionStartEvent):
            anchored.pop(event.anchor, None)
            open_collections.append((event.anchor, total, depth + 1))
            total += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before, deepest = open_collections.pop()
            anchored[anchor] = total - before, deepest - depth + 1
            depth = deepest
        elif isinstance(event, events.AliasEvent):
            if event.anchor not in anchored:
                raise _Fault(
                    line, f"the alias *{event.anchor} refers to nothing that is complete yet"
                )
            values, below = anchored[event.anchor]
            total, depth = total + values, depth + below
        elif isinstance(event, events.ScalarEvent):
            anchored[event.anchor] = 1, 0
            total += 1
        if open_collections:
            anchor, before, deepest = open_collections[-1]
            open_collections[-1] = anchor, before, max(deepest, depth)

        if documents > 1:
            raise _Fault(line, "the file must be one YAML document; remove this '---'")
        if depth > MAX_DEPTH:
            raise _Fault(line, f"nested deeper than {MAX_DEPTH} levels")
        if total > MAX_VALUES:
            raise _Fault(line, f"more than {MAX_VALUES:,} values, with aliases expanded")


def _prune(root: Any, keep: Choice) -> list[str]:
    if not isinstance(root, nodes.MappingNode):
        return []
    keys = [str(key.value) for key, _ in root.value]
    kept = keep(keys)
    root.value = [pair for pair in root.value if str(pair[0].value) in kept]
    return keys


def _note_lines(node: Any, path: KeyPath, lines: dict[KeyPath, int]) -> None:
    if isinstance(node, nodes.SequenceNode):
        for index, item in enumerate(node.value):
            lines[*path, index] = item.start_mark.line + 1
            _note_lines(item, (*path, index), lines)
    elif isinstance(node, nodes.MappingNode):
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, nodes.ScalarNode):
                raise _Fault(line, "a key must be a name")
            here = (*path, key.value)
            if key.value[:1] in _ODD_INDENTS:
                raise _Fault(line, _odd_indent(key.value))
            if here in lines:
                problem = Problem(here, f"repeated key; it is also on line {lines[here]}")
                raise _Fault(line, str(problem))
            lines[here] = line
            _note_lines(value, here, lines)


def _explain(error: Exception, text: str) -> _Fault:
    if isinstance(error, ReaderError):
        line = text.count("\n", 0, error.position) + 1
        return _Fault(line, "this is not text, or it is UTF-16 without a byte order mark")
    mark = error.problem_mark or error.context_mark if isinstance(error, MarkedYAMLError) else None
    if mark is None:
        return _Fault(1, f"not valid YAML: {error}")
    assert isinstance(error, MarkedYAMLError)
    lines = [line.partition("#")[0] for line in text.split("\n")[: mark.line + 1]]
    # The parser often reports the line after the one with the error.
    for number, source in list(enumerate(lines, start=1))[:-3:-1]:
        if any(odd in source for odd in _ODD_INDENTS):
            return _Fault(number, _odd_indent(source))
        if source.lstrip().startswith("//"):
            return _Fault(number, "a comment starts with '#', not with '//'")
    source = lines[-1]
    return _Fault(
        mark.line + 1, f"{_key_of(source)}not valid YAML: {error.problem or error.context}"
    )


def _odd_indent(source: str) -> str:
    odd = next(name for character, name in _ODD_INDENTS.items() if character in source)
    return f"{_key_of(source + ':')}this line has {odd}; YAML takes plain spaces only"


def _key_of(source: str) -> str:
    key = _KEY_ON_LINE.match(source)
    return f"{key[1]}: " if key else ""
