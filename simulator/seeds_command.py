"""What `sim run --seeds` shows, and how it ends."""

import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuplane.cli.layout import printable
from gpuplane.cli.streams import Output, ProgressConsole, results
from simulator import seeds
from simulator.destinations import save
from simulator.faults.schedule import schedule
from simulator.scenario.plan import Plan
from simulator.seeds import Failure, Search

SHOWN_FAILURES = 20
SHOWN_CAUSES = 3
LOG_SECONDS = 5.0


def run_search(
    plan: Plan, argument: str, count: int, limit_seconds: int, json_file: Path | None, output: Output
) -> NoReturn:
    """Raises `ScenarioError`."""
    schedule(plan)
    search = seeds.search(
        plan.document,
        range(plan.seed, plan.seed + count),
        argument=argument,
        limit_seconds=limit_seconds,
        on_seed=_progress_lines(ProgressConsole()),
    )
    # All that is left is output, which an interruption could only cut in half.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    saved = json_file is None or save("--json", json_file, search.to_json())
    with results() as console:
        if output is Output.JSON:
            typer.echo(search.to_json(), nl=False)
        else:
            _print_search(search, console)
    raise typer.Exit(0 if search.ok and saved else 1)


def _progress_lines(console: Console) -> Callable[[Search, Failure | None], None]:
    """A failure is told at once, so that an interrupted search has still been of use."""
    shown_at = -LOG_SECONDS

    def show(search: Search, failure: Failure | None) -> None:
        nonlocal shown_at
        if failure:
            console.print(Text(f"seed {failure.seed} failed: {printable(failure.replay)}"), soft_wrap=True)
        if time.monotonic() >= shown_at + LOG_SECONDS:
            shown_at, failed = time.monotonic(), len(search.failures)
            line = f"{search.passed + failed:,} of {search.seeds:,} seeds run, {failed:,} failed"
            console.print(Text(line), soft_wrap=True)

    return show


def _print_search(search: Search, console: Console) -> None:
    if search.faults:
        table = Table("Fault", box=box.SIMPLE_HEAD, pad_edge=False)
        for title in ("Count", "Longest recovery", "In seed"):
            table.add_column(title, justify="right")
        for kind, faults in search.faults.items():
            longest = [f"{faults.longest_recovery_seconds:,.1f} s", str(faults.slowest_seed)]
            if faults.slowest_seed is None:
                longest = ["never" if faults.count else "-"]
            table.add_row(kind, f"{faults.count:,}", *longest)
        console.print(table)
    for failure in search.failures[:SHOWN_FAILURES]:
        console.print(Text(f"Seed {failure.seed}", style="bold red"))
        causes = [*failure.violations, *failure.missed]
        lines = [line for cause in causes[:SHOWN_CAUSES] for line in cause.split("\n")]
        lines += ["and more"] * bool(causes[SHOWN_CAUSES:])
        for line in (*lines, f"Replay: {failure.replay}"):
            console.print(Text(f"  {printable(line)}"), soft_wrap=True)
        console.print()
    if hidden := search.failures[SHOWN_FAILURES:]:
        console.print(Text(f"and {len(hidden):,} more seeds; --json has them all\n"))
    last = search.first_seed + search.seeds - 1
    verdict = (
        f"{'OK' if search.ok else 'FAILED'}: {search.passed:,} of {search.seeds:,} seeds passed "
        f"({search.first_seed} to {last}), in {search.wall_seconds:.1f} s, {search.workers} at a time"
    )
    console.print(Text(verdict, style="bold green" if search.ok else "bold red"), soft_wrap=True)
