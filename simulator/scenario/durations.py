"""Lengths of virtual time."""

import re
from typing import Annotated

from msgspec import Meta

from simulator.scenario.source import quoted

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
PATTERN = r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?\s*([smhdSMHD]?)"
_DURATION = re.compile(PATTERN)
MAX_SECONDS = 366 * 86400


def parse_seconds(text: str) -> float:
    """`90`, `1.5`, `90s`, `5m`, `2h` or `1d`. Raises `ValueError`."""
    match = _DURATION.fullmatch(text.strip().lower()) if len(text) < 40 else None
    if not match:
        raise ValueError(
            f"{quoted(text)} is not a length of time; write seconds, or such as 90s, 5m, 2h or 1d"
        )
    seconds = float(match[1] + (match[2] or "")) * _UNITS[match[3]]
    if seconds > MAX_SECONDS:
        raise ValueError(f"{quoted(text)} is past the limit of {MAX_SECONDS // 86400} days")
    return seconds


Seconds = Annotated[float, Meta(extra={"parse": parse_seconds})]
