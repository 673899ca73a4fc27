"""CSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from simulator.scenario.durations import parse_seconds
from simulator.scenario.source import ScenarioError, quoted, read_text

T = TypeVar("T")

MAX_BYTES = 32 << 20
SEPARATORS = ",;\t|"
# Title rows may stand above the header.
HEADER_WITHIN = 20


class Row(NamedTuple):
    """Its readers raise `ValueError`, which names the column."""

    line: int
    cells: dict[str, str]
    separator: str

    def whole(self, column: str, least: int, most: int) -> int:
        text = self.cells[column]
        count = re.fullmatch(r"([0-9]{1,7})(?:[.,]0{1,2})?", text)
        if not count or not least <= int(count[1]) <= most:
            raise ValueError(f"{column}: must be a whole number from {least} to {most:,}, not {quoted(text)}")
        return int(count[1])

    def seconds(self, column: str) -> float:
        text = self.cells[column]
        # Where `;` separates cells, a dot may group thousands; elsewhere a comma may.
        if re.fullmatch(
            r"[1-9][0-9]{0,2}[.,][0-9]{3}" if self.separator == ";" else r"[1-9][0-9]{0,2},[0-9]{3}", text
        ):
            raise ValueError(
                f"{column}: {quoted(text)} may be thousands or a fraction; "
                "write it without grouping, or with other than three decimals"
            )
        try:
            return parse_seconds(text.replace(",", ".") if text.count(",") == 1 else text)
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None


def read_table(path: Path, columns: Sequence[str], parse: Callable[[Row], T]) -> Iterator[T]:
    """`columns` may come in any order and case, beside others. A `ValueError` of `parse` gets its line."""
    text = read_text(path, max_bytes=MAX_BYTES)
    separator, header_line, header = _find_header(path, text, columns)
    positions = {column: header.index(column) for column in columns}
    last = max(positions.values())
    body = islice(io.StringIO(text), header_line, None)
    rows = csv.reader(body, delimiter=separator, skipinitialspace=separator != "\t", strict=True)
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if not any(cells) or _names(cells) == header:
                continue
            if len(cells) <= last or any(cells[len(header) :]):
                raise ValueError(f"{len(cells)} cells, where the header has {len(header)}")
            named = {column: cells[position] for column, position in positions.items()}
            yield parse(Row(header_line + rows.line_num, named, separator))
    except (ValueError, csv.Error) as error:
        raise ScenarioError(f"{path}:{header_line + rows.line_num}: {error}") from None


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    closest: tuple[int, list[str]] = 1, list(columns)
    for number, line in enumerate(islice(io.StringIO(text), HEADER_WITHIN), start=1):
        for separator in SEPARATORS:
            header = _names(
                next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=separator != "\t"), [])
            )
            missing = [column for column in columns if column not in header]
            if not missing:
                if twice := [column for column in columns if header.count(column) > 1]:
                    raise ScenarioError(f"{path}:{number}: the column {twice[0]} is given twice")
                return separator, number, header
            if len(missing) < len(closest[1]):
                closest = number, missing
    raise ScenarioError(
        f"{path}:{closest[0]}: the header lacks {', '.join(closest[1])}; it needs {', '.join(columns)}"
    )
