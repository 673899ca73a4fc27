"""`gpuplane sim schema` and `gpuplane sim convert`. Imports are inside them, so that `--help` is quick."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from gpuplane.cli.streams import fail, results
from simulator.scenario.source import ScenarioError

SCHEMA_FILE = Path(__file__).with_name("scenario") / "scenario.schema.json"
# Each node renews its watches for as long as a run lasts.
SLOW_NODE_DAYS = 10_000

CONVERT_EXAMPLES = """Examples:

gpuplane sim convert alibaba openb_pod_list_default.csv --dir replay

gpuplane sim convert alibaba openb_pod_list_default.csv --dir tight --gpus 48
"""

_convert = typer.Typer(
    help="Turn a public job trace into a scenario.", epilog=CONVERT_EXAMPLES, no_args_is_help=True
)


def register(app: typer.Typer) -> None:
    app.command(epilog="Example: gpuplane sim schema > scenario.schema.json")(schema)
    app.add_typer(_convert, name="convert")


def schema() -> None:
    """Print the JSON Schema of scenario files, for editors and linters."""
    with results():
        typer.echo(SCHEMA_FILE.read_bytes(), nl=False)


@_convert.command(epilog=CONVERT_EXAMPLES)
def alibaba(
    pods: Annotated[Path, typer.Argument(metavar="PODS.csv", help="One of the trace's Pod lists.")],
    folder: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="For DIR/scenario.yaml and DIR/jobs.csv.")
    ],
    gpus: Annotated[
        int | None,
        typer.Option(
            min=1, max=400_000, metavar="N", help="The fleet's size. By default, room for all jobs."
        ),
    ] = None,
    nodes: Annotated[
        Path | None,
        typer.Option(
            metavar="NODES.csv", help="Take the fleet from the trace's node list; --gpus shrinks it."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the two files if they exist.")] = False,
) -> None:
    """Convert Alibaba's cluster-trace-gpu-v2023 (Weng et al., USENIX ATC 2023), with GPUs as whole cards."""
    from simulator.convert import replay
    from simulator.convert.alibaba import CREDIT, read_jobs, read_nodes

    try:
        jobs, others = read_jobs(pods)
        if nodes:
            fleet = read_nodes(nodes)
            if gpus and gpus > replay.gpus_in(fleet):
                raise ScenarioError(f"--gpus {gpus}: {nodes} has only {replay.gpus_in(fleet):,} GPUs")
            fleet = replay.scaled_down(fleet, gpus) if gpus else fleet
        else:
            fleet = replay.fleet_of(gpus, jobs) if gpus else replay.roomy_fleet(jobs)
        scenario = folder / "scenario.yaml"
        files = {
            folder / replay.TRACE_FILE: replay.trace_text(jobs),
            scenario: replay.scenario_text(fleet, description=f"{len(jobs):,} GPU jobs from {CREDIT}"),
        }
        _write(files, force=force, inputs=[pods, *filter(None, [nodes])])
    except ScenarioError as error:
        fail(error, 2)
    days = max(map(replay.end_of, jobs)) / 86400
    widest = max(shape.gpus for shape in fleet)
    with results():
        typer.echo(
            f"{len(jobs):,} GPU jobs over {days:.0f} days; {others:,} Pods without a GPU are left out."
        )
        typer.echo(f"If none waits, at most {replay.peak_demand(jobs):,} GPUs are in use at once.")
        typer.echo(f"The fleet has {replay.gpus_in(fleet):,} GPUs on {fleet.total():,} nodes.")
        if too_wide := sum(job.units > widest for job in jobs):
            typer.echo(f"Jobs that cannot run, as they need more GPUs than its largest node: {too_wide:,}.")
        if fleet.total() * days > SLOW_NODE_DAYS:
            typer.echo("So many nodes over so many days take long to replay; --gpus makes the fleet smaller.")
        argument = f"./{scenario}" if str(scenario).startswith("-") else str(scenario)
        typer.echo(f"Replay it with: gpuplane sim run {shlex.quote(argument)}")


def _write(files: dict[Path, str], *, force: bool, inputs: list[Path]) -> None:
    try:
        for path in files:
            if path.parent.exists() and not path.parent.is_dir():
                raise ScenarioError(f"--dir {path.parent}: is a file; give a folder")
            if path.exists() and any(path.samefile(source) for source in inputs):
                raise ScenarioError(f"{path} is the file to convert; give another --dir")
            if not force and (path.exists() or path.is_symlink()):
                raise ScenarioError(f"{path} exists; give another --dir, or --force to replace it")
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ScenarioError(f"{path}: cannot be written: {error.strerror}") from None
