"""CEL, evaluated by a library. This module only spares it work."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import cel
import msgspec

# Field names that are read, nested. None stands for the whole value.
Paths = dict[str, "Paths | None"]

# A variable and the fields selected from it, up to any method call.
_ACCESS = re.compile(r"\b(?:object|oldObject|request|self|oldSelf|device)\b(?:\.\w+\b(?!\s*\())*")

# Enough for the few shapes of Pod that each of a thousand pools has.
REMEMBERED_ANSWERS = 4096

_encode = msgspec.json.Encoder().encode


class CelError(Exception):
    pass


class Expression:
    """Handing a value to the library costs more than evaluating, so it gets only the fields that are read."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._program = cel.compile(source)
        self._paths: Paths = {}
        for access in _ACCESS.findall(source):
            _note(self._paths, access.split("."))
        self._decoders: dict[str, Callable[[bytes], Any]] = {}
        self._execute = lru_cache(maxsize=REMEMBERED_ANSWERS)(self._execute_uncached)

    def reads(self, variable: str) -> bool:
        return variable in self._paths

    def evaluate(self, variables: Mapping[str, Any]) -> Any:
        """A variable that is bytes stands for the JSON in them."""
        narrowed = {}
        for name, paths in self._paths.items():
            value = variables.get(name)
            narrowed[name] = self._pick(name, value) if type(value) is bytes else _narrow(value, paths)
        return self._execute(_encode(narrowed))

    def _pick(self, name: str, raw: bytes) -> Any:
        if name not in self._decoders:
            self._decoders[name] = msgspec.json.Decoder(_picker(self._paths[name])).decode
        try:
            return self._decoders[name](raw)
        except msgspec.ValidationError:
            return msgspec.Raw(raw)

    def _execute_uncached(self, variables: bytes) -> Any:
        try:
            return self._program.execute(msgspec.json.decode(variables))
        except Exception as error:  # The library raises several built-in types.
            raise CelError(f"expression {self.source!r} resulted in error: {error!r}") from error


def _note(paths: Paths, fields: list[str]) -> None:
    first, *rest = fields
    if not rest:
        paths[first] = None
    elif (below := paths.setdefault(first, {})) is not None:
        _note(below, rest)


def _picker(paths: Paths | None) -> Any:
    """A type that keeps these fields of an object, and skips the others without parsing them."""
    if paths is None:
        return msgspec.Raw
    return msgspec.defstruct(
        "Picked", [(name, _picker(below), msgspec.UNSET) for name, below in paths.items()]
    )


def _narrow(value: Any, paths: Paths | None) -> Any:
    if paths is None or type(value) is not dict:
        return value
    return {field: _narrow(value[field], below) for field, below in paths.items() if field in value}
