"""`gpuplane sim`. The simulator is imported inside the commands, so that `--help` is quick."""

import gc
import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from gpuplane.cli.streams import ProgressConsole, results
from simulator.scenario import catalog
from simulator.scenario.source import ScenarioError

RUN_EXAMPLES = """Examples:

gpuplane sim run

gpuplane sim run scale-100k --json report.json

gpuplane sim run my-fleet.yaml --seed 7 -o json
"""

app = typer.Typer(
    name="sim",
    help="Run the real controllers, webhooks and agents against a simulated fleet.",
    epilog=RUN_EXAMPLES,
    no_args_is_help=True,
)


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


OutputOption = Annotated[Output, typer.Option("--output", "-o", help="What to print on standard output.")]


@app.command(epilog=RUN_EXAMPLES)
def run(
    scenario: Annotated[
        str, typer.Argument(metavar="[NAME|FILE]", help="A shipped scenario, or a YAML file.")
    ] = catalog.DEFAULT,
    seed: Annotated[int | None, typer.Option(help="Replaces the scenario's seed.")] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the report here.")
    ] = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Run a scenario on virtual time. Exits 1 if an invariant is violated, and 2 on a bad scenario."""
    errors = ProgressConsole()
    _stop_on_signals(show_cursor=errors.is_interactive)

    from simulator import display
    from simulator.run import run_plan
    from simulator.scenario.document import Document
    from simulator.scenario.plan import make_plan

    # A fleet is millions of objects that live to the end. Scan each once, while it is young.
    gc.set_threshold(100_000, 10_000)
    with _bad_input():
        plan = make_plan(Document(catalog.locate(scenario)), seed)
        if json_file:
            _check_writable(json_file, inputs=plan.document.files())
        with display.live_progress(plan, errors) as show:
            report = run_plan(plan, on_progress=show)
    gc.freeze()  # Or the interpreter would spend seconds on collecting them as it exits.
    # All that is left is output, which an interruption could only cut in half.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    saved = json_file is None or _save(json_file, report.to_json())
    with results() as console:
        if output is Output.JSON:
            typer.echo(report.to_json(), nl=False)
        else:
            display.print_summary(report, console)
    raise typer.Exit(0 if report.ok and saved else 1)


@app.command("list", epilog="Example: gpuplane sim list -o json")
def list_scenarios(output: OutputOption = Output.TABLE) -> None:
    """List the shipped scenarios."""
    from simulator.scenario.document import Document

    rows = []
    for name, path in catalog.shipped().items():
        scenario = Document(path).scenario
        rows.append(
            {
                "name": name,
                "nodes": sum(entry.nodes for entry in scenario.fleet),
                "gpus": sum(entry.nodes * entry.gpus_per_node for entry in scenario.fleet),
                "pools": sum(entry.count or 1 for entry in scenario.pools),
                "description": scenario.description,
                "file": str(path),
            }
        )
    table = Table("Name", "Nodes", "GPUs", "Pools", "Description", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns[1:4]:
        column.justify = "right"
    for row in rows:
        table.add_row(
            str(row["name"]),
            *(f"{row[key]:,}" for key in ("nodes", "gpus", "pools")),
            Text(str(row["description"])),
        )
    with results() as console:
        if output is Output.JSON:
            typer.echo(json.dumps(rows, indent=2))
        else:
            console.print(table)


@contextmanager
def _bad_input() -> Iterator[None]:
    try:
        yield
    except ScenarioError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


def _check_writable(path: Path, *, inputs: list[Path]) -> None:
    """Before the run, so that minutes of it are not lost to a typing mistake."""
    if str(path) == "-":
        raise ScenarioError("--json takes a file; for standard output, use -o json")
    try:
        if path.exists() and any(map(path.samefile, inputs)):
            raise ScenarioError(f"--json {path}: the scenario reads this file; give another")
        writable = (
            not path.is_dir()
            and os.access(path if path.exists() else path.parent, os.W_OK)
            and path.parent.is_dir()
        )
    except OSError:
        writable = False
    if not writable:
        raise ScenarioError(f"--json {path}: cannot be written; give a file in a folder that exists")


def _save(path: Path, content: bytes) -> bool:
    try:
        path.write_bytes(content)
    except OSError as error:
        typer.echo(f"error: --json {path}: {error.strerror}", err=True)
        return False
    return True


def _stop_on_signals(*, show_cursor: bool) -> None:
    """Leave at once. A run holds nothing but memory, and unwinding a fleet's tasks would take seconds."""

    def stop(number: int, _: object) -> None:
        cursor = b"\x1b[?25h" if show_cursor else b""
        with suppress(OSError):
            os.write(sys.stderr.fileno(), cursor + b"\ninterrupted; no report was written\n")
        os._exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
