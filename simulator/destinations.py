"""The files that a run writes its report to."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import typer

from simulator.scenario.source import ScenarioError


def check_destinations(by_flag: Mapping[str, Path | None], *, inputs: Sequence[Path]) -> None:
    """Before the run, so that minutes of it are not lost to a typing mistake."""
    checked: dict[str, Path] = {}
    for flag, path in by_flag.items():
        if path is None:
            continue
        if str(path) == "-":
            raise ScenarioError(f"{flag} takes a file; for a report on standard output, use -o json")
        if not _is_writable(path):
            raise ScenarioError(f"{flag} {path}: cannot be written; give a file in a folder that exists")
        if any(_is_same(path, file) for file in inputs):
            raise ScenarioError(f"{flag} {path}: the run reads this file; give another")
        for other_flag, other in checked.items():
            if _is_same(path, other):
                raise ScenarioError(f"{flag} {path}: {other_flag} writes this file; give another")
        checked[flag] = path


def save(flag: str, path: Path, content: bytes) -> bool:
    try:
        path.write_bytes(content)
    except OSError as error:
        typer.echo(f"error: {flag} {path}: {error.strerror}", err=True)
        return False
    return True


def _is_writable(path: Path) -> bool:
    try:
        return (
            not path.is_dir()
            and os.access(path if path.exists() else path.parent, os.W_OK)
            and path.parent.is_dir()
        )
    except OSError:
        return False


def _is_same(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)
