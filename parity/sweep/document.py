"""Turns YAML, or a Python mapping, into nodes, within limits."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from parity.core.errors import InputError
from parity.sweep.files import read_bytes
from parity.sweep.node import Node

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 20
MAX_VALUES = 1_000_000  # an alias counts as all that it stands for

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}
_TOO_DEEP = f"this is nested more than {MAX_DEPTH} levels deep. Flatten it."
_TOO_MANY = f"the config has more than {MAX_VALUES:,} values once aliases are expanded. Split it."
# Inside braces PyYAML rejects a value that starts with a colon, which `:4096:8` does and YAML 1.2
# allows. An invisible character goes before it for the parser, and comes off again.
_BUFFER_PAIRS = re.compile(rb"(?<=\s)(?=:\d+:\d)")
_SHIELD = "\N{WORD JOINER}"


def read_yaml(path: Path) -> Node:
    data = _BUFFER_PAIRS.sub(_SHIELD.encode(), read_bytes(path, MAX_BYTES))
    if data.count(b",") > MAX_VALUES:  # parsing that many would take seconds
        raise InputError(f"{path}: {_TOO_MANY}")
    try:
        return _Composer(str(path), yaml.parse(data, _LOADER)).document()
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise InputError(
            f"{path}:{line}: this is not plain UTF-8 text ({error.reason}). Save the file as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, data, error) from None


def from_python(config: Mapping[str, Any]) -> Node:
    count = 0

    def convert(value: object, depth: int) -> Node:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise InputError(f"config: {_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY}")
        if isinstance(value, Mapping):
            return Node({str(key): convert(x, depth + 1) for key, x in value.items()}, "config")
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            return Node([convert(x, depth + 1) for x in value], "config")
        if isinstance(value, bool):
            return Node(str(value).lower(), "config")
        return Node(value if isinstance(value, str | None) else str(value), "config")

    return convert(config, 0)


def _syntax_error(path: Path, data: bytes, error: yaml.MarkedYAMLError) -> InputError:
    line = error.problem_mark.line if error.problem_mark else 0
    start = error.context_mark.line if error.context_mark else line
    lines = data.splitlines()
    text = lines[line] if line < len(lines) else b""
    if re.match(rb"[ -]*\t", text):
        fix = "Indent with spaces, not tabs."
    elif text.startswith(b"```"):
        fix = "Remove the Markdown fence around it."
    elif "\N{NO-BREAK SPACE}".encode() in data:
        fix = "The file has no-break spaces: replace them with plain ones."
    elif "alias" in (error.context or ""):
        fix = "Put quotes around a value that starts with *."
    else:
        since = f" from line {start + 1} on" if start != line else ""
        fix = f"Check the indentation, brackets and quotes{since}."
    return InputError(f"{path}:{line + 1}: this is not valid YAML ({error.problem}). {fix}")


class _Composer:
    """Works on the parser's events, since PyYAML's C composer overflows the stack on deep input."""

    def __init__(self, file: str, events: Iterator[Any]) -> None:
        self.file = file
        self.events = events
        self.anchors: dict[str, tuple[Node, int]] = {}  # the node, and how many values it holds
        self.count = 0

    def document(self) -> Node:
        documents = [
            self._node(next(self.events), 0)
            for event in self.events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        documents = [each for each in documents if each.value is not None]
        if not documents:
            raise InputError(
                f"{self.file}:1: the config is empty. Start with `sweeps: [{{shapes: 64x64x64}}]`."
            )
        if len(documents) > 1:
            raise documents[1].error("a second YAML document starts here. Keep one in a file.")
        return documents[0]

    def _node(self, event: Any, depth: int) -> Node:
        here = Node(None, f"{self.file}:{event.start_mark.line + 1}")
        if depth > MAX_DEPTH:
            raise here.error(_TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), here)
        if event.tag and event.tag not in _TAGS:
            raise here.error(f"the tag {event.tag[:80]!r} is not read. Remove it, or add quotes.")
        before = self.count
        self._count(1, here)
        if isinstance(event, yaml.ScalarEvent):
            null = event.implicit[0] and event.value in _NULLS
            node = here if null else Node(event.value.replace(_SHIELD, ""), here.place)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(list(self._children(depth)), here.place)
        else:
            node = Node(self._mapping(self._children(depth)), here.place)
        if event.anchor:
            self.anchors[event.anchor] = node, self.count - before
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, children: Iterator[Node]) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        for key, value in zip(children, children, strict=True):
            name = key.text()
            if name in entries:
                raise key.error(
                    f"the key {name[:80]!r} is repeated from {entries[name].place}. Keep one."
                )
            entries[name] = Node(value.value, key.place)
        merged: dict[str, Node] = {}
        if "<<" in entries:
            for source in entries.pop("<<").items():
                for name, value in source.entries().items():
                    merged.setdefault(name, value)
        return merged | entries

    def _alias(self, name: str, here: Node) -> Node:
        if name not in self.anchors:
            raise here.error(
                f"*{name[:80]} refers to no finished anchor above it. "
                "Define the anchor first, or put quotes around a value that starts with *."
            )
        node, size = self.anchors[name]
        self._count(size, here)
        return node

    def _count(self, values: int, here: Node) -> None:
        self.count += values
        if self.count > MAX_VALUES:
            raise here.error(_TOO_MANY)
