"""Standard output and error, as they come: closed, full, or in a narrow encoding."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, NoReturn, TextIO, cast

import typer
from rich.console import Console


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


OutputOption = Annotated[Output, typer.Option("--output", "-o", help="What to print on standard output.")]


def fail(problem: object, status: int) -> NoReturn:
    typer.echo(f"error: {problem}", err=True)
    raise typer.Exit(status) from None


def _discard(stream: TextIO) -> None:
    """From now on, what is still buffered included, so that the interpreter's last flush cannot fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Unfailing:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            _discard(self._stream)


class ProgressConsole(Console):
    """On standard error. If its reader, its terminal or its disk goes away, the work goes on without it."""

    def __init__(self) -> None:
        super().__init__(file=cast(TextIO, _Unfailing(sys.stderr)))


class _ResultConsole(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


@contextmanager
def results() -> Iterator[Console]:
    """A console on standard output. A reader that stops early, such as `head`, is no error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        yield _ResultConsole()
    except OSError as error:
        _discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            fail(f"standard output: {error.strerror}", 1)
