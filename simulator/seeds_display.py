"""What a person sees of a search over seeds."""

import time
from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuplane.cli.layout import printable
from simulator.seeds import Failure, Search

SHOWN_FAILURES = 20
SHOWN_CAUSES = 3
LOG_SECONDS = 5.0


def progress_lines(console: Console) -> Callable[[Search, Failure | None], None]:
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


def print_search(search: Search, console: Console) -> None:
    if search.faults:
        table = Table("Fault", box=box.SIMPLE_HEAD, pad_edge=False)
        for title in ("Count", "Longest recovery", "In seed"):
            table.add_column(title, justify="right")
        for kind, faults in search.faults.items():
            longest = (f"{faults.longest_recovery_seconds:,.1f} s", str(faults.slowest_seed))
            table.add_row(
                kind, f"{faults.count:,}", *(("never",) if faults.slowest_seed is None else longest)
            )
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
