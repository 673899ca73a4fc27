"""Kubernetes quantities, such as `2`, `1k`, `1e3`, `1Ki` and `500m`."""

import re
from fractions import Fraction
from functools import lru_cache

_SUFFIXES = {
    **{suffix: Fraction(1000) ** n for n, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], start=-3)},
    **{f"{letter}i": Fraction(1024) ** n for n, letter in enumerate("KMGTPE", start=1)},
}
# Digits are bounded so that a hostile value cannot make us compute a huge power.
_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40}))(?:[eE]([+-]?[0-9]{1,3})|([a-zA-Z]{0,2}))"
)


@lru_cache(maxsize=1024)
def parse_quantity(quantity: str | int | float) -> Fraction:
    match = _QUANTITY.fullmatch(str(quantity).strip())
    if not match or (match[2] is None and match[3] not in _SUFFIXES):
        raise ValueError(f"{quantity!r} is not a quantity")
    return Fraction(match[1]) * (_SUFFIXES[match[3]] if match[2] is None else Fraction(10) ** int(match[2]))
