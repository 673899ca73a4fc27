"""A schema as a msgspec type, which prunes and checks a value while it is decoded.

It is a short cut for values that are plainly valid. `Schema` judges whatever it refuses.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec

_PLAIN = {"string": str, "integer": int, "boolean": bool}
_BOUNDS = {"maxLength": "max_length", "maxItems": "max_length", "minimum": "ge", "maximum": "le"}
_KEYS = "x-kubernetes-list-map-keys"


class _NoShortCut(Exception):
    pass


def compile_schema(source: dict[str, Any]) -> Callable[[bytes | msgspec.Raw], Any] | None:
    """A decoder, or None for a schema with defaults or CEL rules."""
    try:
        return msgspec.json.Decoder(_type(source)).decode
    except _NoShortCut:
        return None


def go_pattern(pattern: str) -> str:
    """In Go, `$` does not match before a final newline."""
    return pattern[:-1] + r"\Z" if pattern.endswith("$") else pattern


def _type(source: dict[str, Any], *, keys_checked: bool = False) -> Any:
    if "default" in source or "x-kubernetes-validations" in source or (_KEYS in source and not keys_checked):
        raise _NoShortCut
    bounds = {name: source[keyword] for keyword, name in _BOUNDS.items() if keyword in source}
    if "pattern" in source:
        bounds["pattern"] = go_pattern(source["pattern"])
    base: Any
    if "enum" in source:
        if bounds:
            raise _NoShortCut
        base = Literal[tuple(source["enum"])]
    elif "properties" in source:
        base = _struct(source)
    elif "items" in source:
        base = list[_type(source["items"])]  # type: ignore[misc]
    elif "additionalProperties" in source:
        base = dict[str, _type(source["additionalProperties"])]  # type: ignore[misc]
    elif source["type"] in _PLAIN:
        base = _PLAIN[source["type"]]
    else:
        raise _NoShortCut
    return Annotated[base, msgspec.Meta(**bounds)] if bounds else base


def _struct(source: dict[str, Any]) -> type:
    fields: list[Any] = []
    keyed = []
    for name, child in source["properties"].items():
        kind = _type(child, keys_checked=True)
        fields.append((name, kind) if name in source.get("required", ()) else (name, kind | None, None))
        if _KEYS in child:
            keyed.append((attrgetter(name), attrgetter(*child[_KEYS])))

    def check_keys(self: object) -> None:
        for items_of, key_of in keyed:
            if (items := items_of(self)) and len(set(map(key_of, items))) < len(items):
                raise ValueError("two items have the same key")

    namespace = {"__post_init__": check_keys} if keyed else {}
    return msgspec.defstruct(
        "Compiled", fields, namespace=namespace, kw_only=True, omit_defaults=True, gc=False
    )
