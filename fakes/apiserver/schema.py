"""A CRD's structural schema at work: pruning, defaults, OpenAPI checks and CEL rules."""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from fakes.apiserver.cel import CelError, Expression
from fakes.apiserver.compiled import go_pattern

# A field's path, and what is wrong with it.
Fault = tuple[str, str]

_TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}
_BOUNDS = ("enum", "pattern", "maxLength", "maxItems", "minimum", "maximum", "x-kubernetes-list-map-keys")
_STRUCTURE = ("type", "properties", "additionalProperties", "items", "required", "default")
_WITHOUT_EFFECT = ("description", "format", "x-kubernetes-list-type")
_RULES = "x-kubernetes-validations"
_NOTHING: dict[str, Any] = {}


class Schema:
    def __init__(self, source: dict[str, Any]) -> None:
        if unknown := source.keys() - {*_BOUNDS, *_STRUCTURE, *_WITHOUT_EFFECT, _RULES}:
            raise NotImplementedError(f"the in-memory API server does not enforce {sorted(unknown)}")
        self._source = source
        self._type: Any = _TYPES[source["type"]]
        properties = source.get("properties", {})
        self._properties = {name: Schema(child) for name, child in properties.items()}
        self._defaults = {name: child["default"] for name, child in properties.items() if "default" in child}
        self._required = source.get("required", ())
        element = source.get("items") or source.get("additionalProperties")
        self._element = Schema(element) if element else None
        self._bounded = any(keyword in source for keyword in _BOUNDS)
        self._pattern = re.compile(go_pattern(source["pattern"])) if "pattern" in source else None
        self._rules = [(Expression(rule["rule"]), rule["message"]) for rule in source.get(_RULES, ())]
        self.has_rules = bool(self._rules)
        # An object with no declared fields is `metadata`, which the server checks by itself.
        self._plain = not (self._properties or self._element or self._bounded or self._rules)

    def apply(self, value: Any, old: Any) -> list[Fault]:
        """Prune and default `value` in place, and return its faults.

        What equals `old` is passed over, as the real server lets an unchanged field stand.
        """
        if value is old:
            return []
        if value.__class__ is not self._type:
            return [("", f"Invalid value: {value!r}: must be of type {self._source['type']}")]
        if value == old:
            return []
        faults: list[Fault] = []
        if self._type is dict:
            self._apply_to_fields(value, old or _NOTHING, faults)
        elif self._element:
            for index, item in enumerate(value):
                if found := self._element.apply(item, old[index] if old and index < len(old) else None):
                    faults += [(f"[{index}]{path}", text) for path, text in found]
        if self._bounded and not faults:
            faults += [("", text) for text in self._out_of_bounds(value)]
        if self._rules and not faults:
            faults += [("", text) for text in self._broken_rules(value, old)]
        return faults

    def _apply_to_fields(self, value: dict[str, Any], old: dict[str, Any], faults: list[Fault]) -> None:
        for name, default in self._defaults.items():
            if value.get(name) is None:
                value[name] = deepcopy(default)
        for name, item in list(value.items()):
            child = self._properties.get(name) or self._element
            if child is None or item is None:
                del value[name]
            elif not (child._plain and type(item) is child._type) and (
                found := child.apply(item, old.get(name))
            ):
                faults += [(f".{name}{path}", text) for path, text in found]
        for name in self._required:
            if name not in value:
                faults.append((f".{name}", "Required value"))

    def _out_of_bounds(self, value: Any) -> Iterator[str]:
        source = self._source
        if "enum" in source and value not in source["enum"]:
            yield f"Unsupported value: {value!r}: supported values: {', '.join(source['enum'])}"
        if "maxLength" in source and len(value) > source["maxLength"]:
            yield f"Too long: may not be more than {source['maxLength']} bytes"
        elif self._pattern and not self._pattern.search(value):
            yield f"Invalid value: {value!r}: should match '{source['pattern']}'"
        if "maxItems" in source and len(value) > source["maxItems"]:
            yield f"Too many: {len(value)}: must have at most {source['maxItems']} items"
        if "minimum" in source and value < source["minimum"]:
            yield f"Invalid value: {value}: should be greater than or equal to {source['minimum']}"
        if "maximum" in source and value > source["maximum"]:
            yield f"Invalid value: {value}: should be less than or equal to {source['maximum']}"
        keys = source.get("x-kubernetes-list-map-keys")
        if keys and len({tuple(map(item.get, keys)) for item in value}) < len(value):
            yield f"Duplicate value: two items have the same {', '.join(keys)}"

    def _broken_rules(self, value: Any, old: Any) -> Iterator[str]:
        for expression, message in self._rules:
            if old is None and expression.reads("oldSelf"):
                continue
            try:
                if expression.evaluate({"self": value, "oldSelf": old}) is not True:
                    yield f"Invalid value: {message}"
            except CelError as error:
                yield f"Invalid value: {error}"
