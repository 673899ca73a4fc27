"""Single values of a YAML file, read as their type says."""

import math
import re
from typing import Any

from msgspec import inspect

from simulator.scenario.source import quoted

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_scalar(text: str, info: inspect.Type, *, exact: bool) -> Any:
    """Raises `ValueError`."""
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
            if text.casefold() not in members or (exact and members[text.casefold()].value != text):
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
    if info.gt is not None and number <= info.gt:
        raise ValueError(f"must be above {info.gt:,}, not {text}")
    if info.le is not None and number > info.le:
        raise ValueError(f"must be at most {info.le:,}, not {text}")
    return number
