"""`gpuplane sim`. The simulator is imported inside the commands, so that `--help` is quick."""

import gc
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from gpuplane.cli.streams import Output, OutputOption, ProgressConsole, fail, results
from simulator import input_commands
from simulator.destinations import check_destinations, save
from simulator.scenario import catalog
from simulator.scenario.source import ScenarioError

RUN_EXAMPLES = """Examples:

gpuplane sim run

gpuplane sim run scale-100k --json report.json --html report.html

gpuplane sim run my-fleet.yaml --seed 7 -o json

gpuplane sim run chaos --seeds 100

gpuplane sim run my-fleet.yaml --kubeconfig staging.conf --shard 0/2
"""

UP_EXAMPLES = """Examples:

gpuplane sim up --dir lab

gpuplane sim up my-fleet.yaml --dir /tmp/fleet
"""

MAX_SEEDS = 1_000_000
SEED_SECONDS = 900

app = typer.Typer(
    name="sim",
    help="Run the real controllers, webhooks and agents against a simulated fleet.",
    epilog=RUN_EXAMPLES,
    no_args_is_help=True,
)


ScenarioArgument = Annotated[
    str, typer.Argument(metavar="[NAME|FILE]", help="A shipped scenario, or a YAML file.")
]
SeedOption = Annotated[int | None, typer.Option(help="Replaces the scenario's seed.")]


@app.command(epilog=RUN_EXAMPLES)
def run(
    scenario: ScenarioArgument = catalog.DEFAULT,
    seed: SeedOption = None,
    seeds: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_SEEDS,
            metavar="N",
            help="Run N seeds, from --seed or the scenario's, on all cores. Says how to replay a failure.",
        ),
    ] = None,
    seed_timeout: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=86400,
            metavar="SECONDS",
            help=f"With --seeds: a seed fails if it takes longer in real time. Default: {SEED_SECONDS}.",
        ),
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the report here.")
    ] = None,
    html_file: Annotated[
        Path | None,
        typer.Option("--html", metavar="FILE", help="Also write the report here, as one offline page."),
    ] = None,
    output: OutputOption = Output.TABLE,
    kubeconfig: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Run in real time in this cluster, which has gpuplane installed. The fake nodes are tainted "
            "and labelled, and all is removed afterwards.",
        ),
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="With --kubeconfig: run part I of N, counted from 0.")
    ] = None,
) -> None:
    """Run a scenario, on virtual time or in a real cluster.

    Exits 1 on a violation or a missed expectation, and 2 on bad input.
    """
    _check_seeds(seeds, seed_timeout, html_file, kubeconfig)
    part = (0, 1) if shard is None else _parse_shard(shard, kubeconfig)
    errors = ProgressConsole()
    _stop_on_signals(show_cursor=errors.is_interactive)

    from simulator import display
    from simulator.expect import check_expect, judge
    from simulator.html.page import render
    from simulator.memory import MemoryTender
    from simulator.run import run_plan
    from simulator.scenario.document import Document
    from simulator.scenario.plan import make_plan

    # A plan's objects live to the end. Scan each once, while it is young.
    gc.set_threshold(100_000, 10_000)
    with _bad_input():
        plan = make_plan(Document(catalog.locate(scenario)), seed)
        inputs = [*plan.document.files(), *filter(None, [kubeconfig])]
        check_destinations({"--json": json_file, "--html": html_file}, inputs=inputs)
        check_expect(plan)
        for note in plan.notes:
            errors.print(Text(f"note: {note}"), soft_wrap=True)
        if seeds:
            from simulator.seeds import end_workers
            from simulator.seeds_command import run_search

            _stop_on_signals(show_cursor=False, first=end_workers)
            run_search(plan, scenario, seeds, seed_timeout or SEED_SECONDS, json_file, output)
        if kubeconfig:
            from simulator.live.commands import run_on_cluster
            from simulator.live.share import Shard

            # Unlike a simulated one, a real connection leaves cycles behind.
            gc.set_threshold(100_000, 10, 10)
            report = run_on_cluster(plan, kubeconfig, Shard(*part), errors)
            judge(plan, report)
        else:
            gc.disable()
            with display.live_progress(plan, errors) as show:
                report = run_plan(
                    plan, on_progress=show, history=html_file is not None, memory=MemoryTender()
                )
    gc.freeze()  # Or the interpreter would spend seconds on collecting them as it exits.
    # All that is left is output, which an interruption could only cut in half.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    saved = json_file is None or save("--json", json_file, report.to_json())
    saved &= html_file is None or save("--html", html_file, render(report))
    with results() as console:
        if output is Output.JSON:
            typer.echo(report.to_json(), nl=False)
        else:
            display.print_summary(report, console)
    raise typer.Exit(0 if report.ok and saved else 1)


@app.command(epilog=UP_EXAMPLES)
def up(
    folder: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="For DIR/kubeconfig, and the logs in DIR/cluster.")
    ],
    scenario: ScenarioArgument = catalog.DEFAULT_UP,
    seed: SeedOption = None,
) -> None:
    """Run a real control plane with the chart and a fake GPU fleet, for kubectl, until interrupted.

    It needs no root and no Docker, and listens on loopback only.
    """
    from simulator.live.commands import bring_up
    from simulator.scenario.document import Document
    from simulator.scenario.plan import make_plan

    with _bad_input():
        bring_up(make_plan(Document(catalog.locate(scenario)), seed), folder, ProgressConsole())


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


input_commands.register(app)


def _check_seeds(seeds: int | None, timeout: int | None, html: Path | None, kubeconfig: Path | None) -> None:
    if timeout and not seeds:
        raise typer.BadParameter("it needs --seeds", param_hint="--seed-timeout")
    if seeds and html:
        raise typer.BadParameter("a page shows one run; replay a seed with --seed", param_hint="--html")
    if seeds and kubeconfig:
        raise typer.BadParameter("seeds are searched on virtual time only", param_hint="--kubeconfig")


@contextmanager
def _bad_input() -> Iterator[None]:
    try:
        yield
    except ScenarioError as error:
        fail(error, 2)


def _parse_shard(text: str, kubeconfig: Path | None) -> tuple[int, int]:
    if kubeconfig is None:
        raise typer.BadParameter(
            "it needs --kubeconfig, as shards meet in a real cluster", param_hint="--shard"
        )
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text, re.ASCII)
    if not match or int(match[1]) >= int(match[2]):
        raise typer.BadParameter(
            f"{text!r} is not I/N with I from 0 to N-1, such as 0/4", param_hint="--shard"
        )
    return int(match[1]), int(match[2])


def _stop_on_signals(*, show_cursor: bool, first: Callable[[], None] = lambda: None) -> None:
    """Leave at once. A run holds nothing but memory, and unwinding a fleet's tasks would take seconds."""

    def stop(number: int, _: object) -> None:
        first()
        cursor = b"\x1b[?25h" if show_cursor else b""
        with suppress(OSError):
            os.write(sys.stderr.fileno(), cursor + b"\ninterrupted; no report was written\n")
        os._exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
