"""Reads YAML into the format's types, and remembers where each value stood."""

import math
import os
import re
from pathlib import Path
from typing import Any

import yaml
from msgspec import inspect

from simulator.scenario.format import Scenario
from simulator.scenario.source import ScenarioError, nearest, quoted, read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
# After aliases are expanded, by which a small file can stand for a huge one.
MAX_VALUES = 200_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULL = "tag:yaml.org,2002:null"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

Pairs = dict[str, tuple[yaml.Node, yaml.Node]]


class Document:
    """The type decides how a scalar is read, so `pciDevices: [2330]` is text and `nodes: "4"` a number."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._places: dict[str, yaml.Mark] = {}
        self._values = 0
        root = self._compose(read_text(path, max_bytes=MAX_BYTES))
        self.scenario: Scenario = self._read(root, inspect.type_info(Scenario), "")

    @property
    def name(self) -> str:
        """The file's name as text, whatever bytes the file system has."""
        return os.fsencode(self.path.stem).decode(errors="replace")

    def files(self) -> list[Path]:
        """This file, and the traces that it names."""
        return [self.path, *(self.path.parent / w.trace for w in self.scenario.workloads if w.trace)]

    def has(self, place: str) -> bool:
        return place in self._places

    def error(self, place: str, cause: str) -> ScenarioError:
        """`place` is a path such as `pools[2].gpus`. One that was not written gets its parent's line."""
        written = place
        while written not in self._places:
            written = written[: max(0, written.rfind("."), written.rfind("["))]
        return self._error_at(self._places[written], f"{place}: {cause}" if place else cause)

    def _error_at(self, mark: Any, text: str) -> ScenarioError:
        return ScenarioError(f"{self.path}:{mark.line + 1}:{mark.column + 1}: {text}")

    def _compose(self, text: str) -> yaml.Node:
        try:
            depth = 0
            # Composing recurses, so depth is checked first, on the flat stream of events.
            for event in yaml.parse(text, _Loader):
                depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(
                    event, yaml.CollectionEndEvent
                )
                if depth > MAX_DEPTH:
                    raise self._error_at(
                        event.start_mark, f"nested deeper than the limit of {MAX_DEPTH} levels"
                    )
            documents = [node for node in yaml.compose_all(text, _Loader) if node.tag != _NULL]
        except yaml.MarkedYAMLError as error:
            cause = ", ".join(filter(None, (error.context, error.problem)))
            if (
                "\t"
                in text.split("\n")[
                    min(error.problem_mark.line if error.problem_mark else 0, text.count("\n"))
                ]
            ):
                cause += "; indent with spaces, not tabs"
            raise self._error_at(error.problem_mark, f"not valid YAML: {cause}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, text.find(chr(error.character))) + 1
            raise ScenarioError(
                f"{self.path}:{line}: not text: it has the character U+{error.character:04X}"
            ) from None
        if not documents:
            raise ScenarioError(f"{self.path}:1:1: the file is empty; a scenario needs at least `fleet`")
        if documents[1:]:
            raise self._error_at(documents[1].start_mark, "a second document; a file holds one scenario")
        root: yaml.Node = documents[0]
        return root

    def _count(self, node: yaml.Node) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error_at(node.start_mark, f"more than the limit of {MAX_VALUES:,} values")

    def _read(self, node: yaml.Node, info: inspect.Type, place: str) -> Any:
        self._places[place] = node.start_mark
        self._count(node)
        match info:
            case inspect.Metadata(extra={"parse": parse}):
                return self._parse(node, parse, place)
            case inspect.Metadata():
                return self._read(node, info.type, place)
            case inspect.UnionType(types=(present, inspect.NoneType())):
                return self._read(node, present, place)
            case inspect.StructType():
                return self._read_struct(node, info, place)
            case inspect.DictType():
                pairs = self._pairs(node, place).items()
                return {
                    key: self._read(value, info.value_type, f"{place}.{key}") for key, (_, value) in pairs
                }
            case inspect.VarTupleType():
                if not isinstance(node, yaml.SequenceNode):
                    raise self.error(place, "must be a list, with `- ` before each item or in [brackets]")
                return tuple(
                    self._read(item, info.item_type, f"{place}[{i}]") for i, item in enumerate(node.value)
                )
        return self._parse(node, lambda text: _scalar(text, info), place)

    def _parse(self, node: yaml.Node, parse: Any, place: str) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(place, "must be a single value, not a list or a mapping")
        try:
            return parse(node.value)
        except ValueError as error:
            raise self.error(place, str(error)) from None

    def _read_struct(self, node: yaml.Node, info: inspect.StructType, place: str) -> Any:
        fields = {field.encode_name: field for field in info.fields}
        values = {}
        for key, (key_node, value) in self._pairs(node, place).items():
            if key not in fields:
                cause = f"unknown key {quoted(key)}; the nearest valid key is {_nearest_key(key, info)}"
                raise self._error_at(key_node.start_mark, f"{place}: {cause}" if place else cause)
            field, inner = fields[key], f"{place}.{key}".lstrip(".")
            if value.tag != _NULL:
                values[field.name] = self._read(value, field.type, inner)
            elif isinstance(field.default, int | float):
                # An empty list or section is as good as none, but a missing number is a slip.
                raise self._error_at(key_node.start_mark, f"{inner}: has no value")
        for key, field in fields.items():
            if field.required and field.name not in values:
                raise self.error(place, f"the key {key!r} is required")
        return info.cls(**values)

    def _pairs(self, node: yaml.Node, place: str, depth: int = 0) -> Pairs:
        """A mapping's entries, with those that `<<` merges in."""
        if not isinstance(node, yaml.MappingNode):
            raise self.error(place, "must be a mapping of `key: value` pairs")
        if depth > MAX_DEPTH:
            raise self.error(place, f"merges nested deeper than the limit of {MAX_DEPTH} levels")
        own: Pairs = {}
        merged: Pairs = {}
        for key, value in node.value:
            self._count(key)
            if not isinstance(key, yaml.ScalarNode):
                raise self._error_at(key.start_mark, "a key must be plain text")
            if key.value == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self._count(source)
                    merged = self._pairs(source, place, depth + 1) | merged
            elif key.value in own:
                raise self._error_at(key.start_mark, f"the key {quoted(key.value)} is given twice")
            else:
                own[key.value] = key, value
        return merged | own


def _nearest_key(key: str, info: inspect.StructType) -> str:
    """A key may be right, and only stand one level too high."""
    for field in info.fields:
        inner = field.type
        while isinstance(inner, inspect.Metadata | inspect.UnionType):
            inner = inner.type if isinstance(inner, inspect.Metadata) else inner.types[0]
        if isinstance(inner, inspect.StructType) and any(child.encode_name == key for child in inner.fields):
            return f"{field.encode_name!r}, under which it belongs"
    return repr(nearest(key, (field.encode_name for field in info.fields)))


def _scalar(text: str, info: inspect.Type) -> Any:
    match info:
        case inspect.StrType():
            if len(text) > (info.max_length or len(text)) or (
                info.pattern and not re.fullmatch(info.pattern, text)
            ):
                raise ValueError(f"{quoted(text)} is not allowed here: it must match {info.pattern}")
            return text
        case inspect.BoolType():
            if text.lower() not in _BOOLEANS:
                raise ValueError(f"must be true or false, not {quoted(text)}")
            return _BOOLEANS[text.lower()]
        case inspect.EnumType():
            members = {member.value.casefold(): member for member in info.cls}
            if text.casefold() not in members:
                raise ValueError(f"must be one of {', '.join(m.value for m in info.cls)}, not {quoted(text)}")
            return members[text.casefold()]
        case inspect.IntType() | inspect.FloatType():
            return _number(text, info)
    raise TypeError(f"a scenario cannot hold {info}")


def _number(text: str, info: inspect.IntType | inspect.FloatType) -> float:
    whole = isinstance(info, inspect.IntType)
    try:
        number = int(text) if whole else float(text)
    except ValueError:
        number = math.nan
    if len(text) > 40 or not math.isfinite(number):
        raise ValueError(f"must be a {'whole ' if whole else ''}number, not {quoted(text)}")
    if info.ge is not None and number < info.ge:
        raise ValueError(f"must be at least {info.ge:,}, not {text}")
    if info.le is not None and number > info.le:
        raise ValueError(f"must be at most {info.le:,}, not {text}")
    return number
