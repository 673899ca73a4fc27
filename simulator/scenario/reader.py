"""Reads YAML into typed values, and remembers where each value stood."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import yaml
from msgspec import inspect

from gpuplane.api.model import Model
from simulator.scenario.scalars import read_scalar
from simulator.scenario.source import ScenarioError, nearest, quoted

_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
NULL = "tag:yaml.org,2002:null"
_NOT_TEXT = tuple(f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool"))

T = TypeVar("T")
Pairs = dict[str, tuple[yaml.Node, yaml.Node]]


class Partial(Model, frozen=True):
    """Of a mapping with more keys than matter here, which are passed over."""


class Reader:
    """The type decides how a scalar is read, so `pciDevices: [2330]` is text and `nodes: "4"` a number."""

    max_depth = 32
    # After aliases are expanded, by which a small file can stand for a huge one.
    max_values = 200_000
    # As the API server reads: text that looks like a number needs quotes, and letter case counts.
    exact = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self._places: dict[str, yaml.Mark] = {}
        self._values = 0

    def read(self, node: yaml.Node, model: type[T], place: str = "") -> T:
        value: T = self._read(node, _type_info(model), place)
        return value

    def has(self, place: str) -> bool:
        return place in self._places

    def error(self, place: str, cause: str) -> ScenarioError:
        """`place` is a path such as `pools[2].gpus`. One that was not written gets its parent's line."""
        written = place
        while written not in self._places:
            written = written[: max(0, written.rfind("."), written.rfind("["))]
        return self.error_at(self._places[written], f"{place}: {cause}" if place else cause)

    def error_at(self, mark: Any, text: str) -> ScenarioError:
        return ScenarioError(f"{self.path}:{mark.line + 1}:{mark.column + 1}: {text}")

    def compose(self, text: str) -> list[yaml.Node]:
        """The documents that are not empty."""
        try:
            depth = 0
            # Composing recurses, so depth is checked first, on the flat stream of events.
            for event in yaml.parse(text, _Loader):
                depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(
                    event, yaml.CollectionEndEvent
                )
                if depth > self.max_depth:
                    raise self.error_at(
                        event.start_mark, f"nested deeper than the limit of {self.max_depth} levels"
                    )
            return [node for node in yaml.compose_all(text, _Loader) if node.tag != NULL]
        except yaml.MarkedYAMLError as error:
            cause = ", ".join(filter(None, (error.context, error.problem)))
            if (
                "\t"
                in text.split("\n")[
                    min(error.problem_mark.line if error.problem_mark else 0, text.count("\n"))
                ]
            ):
                cause += "; indent with spaces, not tabs"
            raise self.error_at(error.problem_mark, f"not valid YAML: {cause}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, text.find(chr(error.character))) + 1
            raise ScenarioError(
                f"{self.path}:{line}: not text: it has the character U+{error.character:04X}"
            ) from None

    def _count(self, node: yaml.Node) -> None:
        self._values += 1
        if self._values > self.max_values:
            raise self.error_at(node.start_mark, f"more than the limit of {self.max_values:,} values")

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
            case inspect.UnionType():
                return self._read_choice(node, info, place)
            case inspect.StructType():
                return self._read_struct(node, info, place)
            case inspect.DictType():
                pairs = self.pairs(node, place).items()
                return {
                    key: self._read(value, info.value_type, f"{place}.{key}") for key, (_, value) in pairs
                }
            case inspect.VarTupleType():
                if not isinstance(node, yaml.SequenceNode):
                    raise self.error(place, "must be a list, with `- ` before each item or in [brackets]")
                return tuple(
                    self._read(item, info.item_type, f"{place}[{i}]") for i, item in enumerate(node.value)
                )
            case inspect.StrType() if self.exact and node.tag in _NOT_TEXT:
                raise self.error(place, f"must be text; put {quoted(str(node.value))} in quotes")
        return self._parse(node, lambda text: read_scalar(text, info, exact=self.exact), place)

    def _read_choice(self, node: yaml.Node, info: inspect.UnionType, place: str) -> Any:
        """A single value, or one of several mappings that a key tells apart."""
        if not isinstance(node, yaml.MappingNode):
            return self._read(node, info.types[0], place)
        choices = {str(t.tag): t for t in info.types if isinstance(t, inspect.StructType)}
        key = str(next(iter(choices.values())).tag_field)
        _, named = self.pairs(node, place).get(key, (None, None))
        if not isinstance(named, yaml.ScalarNode) or named.value.lower() not in choices:
            raise self.error(place, f"needs `{key}`, with one of {', '.join(choices)}")
        return self._read_struct(node, choices[named.value.lower()], place)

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
        for key, (key_node, value) in self.pairs(node, place).items():
            if key not in fields:
                if key == info.tag_field or issubclass(info.cls, Partial):
                    continue
                cause = f"unknown key {quoted(key)}; the nearest valid key is {_nearest_key(key, info)}"
                raise self.error_at(key_node.start_mark, f"{place}: {cause}" if place else cause)
            field, inner = fields[key], f"{place}.{key}".lstrip(".")
            if value.tag != NULL:
                values[field.name] = self._read(value, field.type, inner)
            elif isinstance(field.default, int | float) and not self.exact:
                # An empty list or section is as good as none, but a missing number is a slip.
                raise self.error_at(key_node.start_mark, f"{inner}: has no value")
        for key, field in fields.items():
            if field.required and field.name not in values:
                raise self.error(place, f"the key {key!r} is required")
        return info.cls(**values)

    def pairs(self, node: yaml.Node, place: str, depth: int = 0) -> Pairs:
        """A mapping's entries, with those that `<<` merges in."""
        if not isinstance(node, yaml.MappingNode):
            raise self.error(place, "must be a mapping of `key: value` pairs")
        if depth > self.max_depth:
            raise self.error(place, f"merges nested deeper than the limit of {self.max_depth} levels")
        own: Pairs = {}
        merged: Pairs = {}
        for key, value in node.value:
            self._count(key)
            if not isinstance(key, yaml.ScalarNode):
                raise self.error_at(key.start_mark, "a key must be plain text")
            if key.value == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self._count(source)
                    merged = self.pairs(source, place, depth + 1) | merged
            elif key.value in own:
                raise self.error_at(key.start_mark, f"the key {quoted(key.value)} is given twice")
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
