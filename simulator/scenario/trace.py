"""Job traces: CSV files with the columns name, pool, units, start and duration."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from simulator.scenario.format import MAX_UNITS
from simulator.scenario.table import Row, read_table

COLUMNS = ("name", "pool", "units", "start", "duration")


class Job(NamedTuple):
    line: int
    name: str
    pool: str
    units: int
    start: float
    # None: it keeps running.
    duration: float | None


def read_trace(path: Path) -> Iterator[Job]:
    return read_table(path, COLUMNS, _job)


def _job(row: Row) -> Job:
    cells = row.cells
    units = row.whole("units", 1, MAX_UNITS)
    lasts = row.seconds("duration") if cells["duration"] else None
    return Job(row.line, cells["name"], cells["pool"], units, row.seconds("start"), lasts)
