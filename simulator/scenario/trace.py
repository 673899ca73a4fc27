"""Job traces: CSV files with the columns name, pool, units, start and duration."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from simulator.scenario.durations import parse_seconds
from simulator.scenario.format import MAX_UNITS
from simulator.scenario.source import ScenarioError, quoted, read_text

MAX_BYTES = 32 << 20
COLUMNS = ("name", "pool", "units", "start", "duration")
SEPARATORS = ",;\t|"
# Title rows may stand above the header.
HEADER_WITHIN = 20


class Job(NamedTuple):
    line: int
    name: str
    pool: str
    units: int
    start: float
    # None: it keeps running.
    duration: float | None


def read_trace(path: Path) -> Iterator[Job]:
    text = read_text(path, max_bytes=MAX_BYTES)
    separator, header_line, header = _find_header(path, text)
    positions = [header.index(column) for column in COLUMNS]
    body = islice(io.StringIO(text), header_line, None)
    rows = csv.reader(body, delimiter=separator, skipinitialspace=separator != "\t", strict=True)
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if not any(cells) or _names(cells) == header:
                continue
            if len(cells) <= max(positions) or any(cells[len(header) :]):
                raise ValueError(f"{len(cells)} cells, where the header has {len(header)}")
            yield _job(
                header_line + rows.line_num, *(cells[position] for position in positions), separator=separator
            )
    except (ValueError, csv.Error) as error:
        raise ScenarioError(f"{path}:{header_line + rows.line_num}: {error}") from None


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    closest: tuple[int, list[str]] = 1, list(COLUMNS)
    for number, line in enumerate(islice(io.StringIO(text), HEADER_WITHIN), start=1):
        for separator in SEPARATORS:
            header = _names(
                next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=separator != "\t"), [])
            )
            missing = [column for column in COLUMNS if column not in header]
            if not missing:
                if twice := [column for column in COLUMNS if header.count(column) > 1]:
                    raise ScenarioError(f"{path}:{number}: the column {twice[0]} is given twice")
                return separator, number, header
            if len(missing) < len(closest[1]):
                closest = number, missing
    raise ScenarioError(
        f"{path}:{closest[0]}: the header lacks {', '.join(closest[1])}; it needs {', '.join(COLUMNS)}"
    )


def _job(line: int, name: str, pool: str, units: str, start: str, duration: str, *, separator: str) -> Job:
    count = re.fullmatch(r"([0-9]{1,7})(?:[.,]0{1,2})?", units)
    if not count or not 1 <= int(count[1]) <= MAX_UNITS:
        raise ValueError(f"units: must be a whole number from 1 to {MAX_UNITS:,}, not {quoted(units)}")
    lasts = _seconds("duration", duration, separator) if duration else None
    return Job(line, name, pool, int(count[1]), _seconds("start", start, separator), lasts)


def _seconds(column: str, text: str, separator: str) -> float:
    # Where `;` separates cells, a dot may group thousands; elsewhere a comma may.
    if re.fullmatch(
        r"[1-9][0-9]{0,2}[.,][0-9]{3}" if separator == ";" else r"[1-9][0-9]{0,2},[0-9]{3}", text
    ):
        raise ValueError(
            f"{column}: {quoted(text)} may be thousands or a fraction; "
            "write it without grouping, or with other than three decimals"
        )
    try:
        return parse_seconds(text.replace(",", ".") if text.count(",") == 1 else text)
    except ValueError as error:
        raise ValueError(f"{column}: {error}") from None
