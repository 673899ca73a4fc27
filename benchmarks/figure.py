"""A measurement beside its target."""

import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from rich import box
from rich.console import Console
from rich.table import Table

MIB = 1 << 20
GIB = 1 << 30


class Figure(NamedTuple):
    title: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        too_low = self.at_least is not None and self.value < self.at_least
        return not too_low and (self.at_most is None or self.value <= self.at_most)

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"at least {self.at_least:g}"
        return "" if self.at_most is None else f"at most {self.at_most:g}"


def conclude(figures: Sequence[Figure]) -> NoReturn:
    """Print them, and exit 1 if one is missed."""
    table = Table("Figure", "Measured", "Target", "", box=box.SIMPLE_HEAD)
    for figure in figures:
        verdict = figure.target and ("met" if figure.met else "MISSED")
        table.add_row(figure.title, f"{round(figure.value, 2):,g}", figure.target, verdict)
    Console(width=110).print(table)
    sys.stdout.flush()
    sys.exit(0 if all(figure.met for figure in figures) else 1)
