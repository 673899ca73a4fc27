"""`gpuplane checkpoint`. Each command imports its own code, since start-up counts in a restore."""

import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated

import typer

from agent.checkpoint.errors import BadInput
from agent.checkpoint.reporting import reported, unwinding_on_signals
from gpuplane.cli.layout import page, print_json, printable
from gpuplane.cli.streams import Output, OutputOption, fail

EXAMPLES = """Examples:

sudo gpuplane checkpoint save 4242 /var/lib/checkpoints/train

sudo gpuplane checkpoint inspect /var/lib/checkpoints/train

sudo gpuplane checkpoint restore /var/lib/checkpoints/train

sudo gpuplane checkpoint bench
"""
SAVE_EXAMPLES = """Examples:

sudo gpuplane checkpoint save 4242 /var/lib/checkpoints/train

sudo gpuplane checkpoint save 4242 /var/lib/checkpoints/train-hour-3 --leave-running
"""
RESTORE_EXAMPLES = """Examples:

sudo gpuplane checkpoint restore /var/lib/checkpoints/train --log train.log

sudo gpuplane checkpoint restore /var/lib/checkpoints/train --gpu OLD-UUID=NEW-UUID

sudo gpuplane checkpoint restore /var/lib/checkpoints/train --sequential -o json
"""
INSPECT_EXAMPLES = """Examples:

sudo gpuplane checkpoint inspect /var/lib/checkpoints/train

sudo gpuplane checkpoint inspect /var/lib/checkpoints/train --quick -o json
"""

MAX_PID = 2**22
MAX_TIMEOUT = 24 * 3600

app = typer.Typer(
    name="checkpoint",
    help="Save a running GPU job to a directory, and resume it here or on another machine. It needs root.",
    epilog=EXAMPLES,
    no_args_is_help=True,
)


def _parse_path(text: str) -> Path:
    # To `Path` it is the working directory, but it is more likely a variable that was not set.
    if not text:
        raise typer.BadParameter("the path is empty")
    return Path(text)


SourceArgument = Annotated[Path, typer.Argument(metavar="DIR", parser=_parse_path, help="The checkpoint.")]
CriuOption = Annotated[
    Path | None,
    typer.Option(
        "--criu",
        metavar="PROGRAM",
        envvar="GPUPLANE_CRIU",
        parser=_parse_path,
        help="CRIU 4.0 or later, if it is not the `criu` on PATH.",
    ),
]
GpuOption = Annotated[
    list[str] | None,
    typer.Option(
        "--gpu",
        metavar="OLD=NEW",
        help="Move what was on one GPU to another; repeatable. Otherwise each keeps its GPU if this machine "
        "has it, or gets one of the same model.",
    ),
]


def _moves(texts: list[str] | None) -> dict[str, str]:
    moves: dict[str, str] = {}
    for text in texts or ():
        old, _, new = text.partition("=")
        if not (old and new):
            raise BadInput(f"--gpu {text!r} is not OLD=NEW; `gpuplane checkpoint inspect` shows the old ids")
        if old in moves:
            raise BadInput(f"--gpu names {old} twice")
        moves[old] = new
    return moves


@app.command("save", epilog=SAVE_EXAMPLES)
def save(
    pid: Annotated[
        int, typer.Argument(metavar="PID", min=1, max=MAX_PID, help="The process at the top of the job.")
    ],
    destination: Annotated[
        Path, typer.Argument(metavar="DIR", parser=_parse_path, help="A new or empty directory.")
    ],
    leave_running: Annotated[
        bool, typer.Option("--leave-running", help="Let the job carry on afterwards.")
    ] = False,
    engine: Annotated[
        str | None,
        typer.Option("--engine", metavar="NAME", help="Such as nvidia or amd. By default the job tells."),
    ] = None,
    timeout: Annotated[
        int,
        typer.Option(
            "--timeout", metavar="SECONDS", min=1, max=MAX_TIMEOUT, help="For the job to come to a halt."
        ),
    ] = 30,
    criu: CriuOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Save a process, its descendants and their GPU memory, and then end them.

    If the save fails, the job carries on.
    """
    from agent.checkpoint import inspection
    from agent.checkpoint import save as saving

    with reported(), unwinding_on_signals():
        manifest = saving.save(
            pid, destination, criu=criu, engine=engine, leave_running=leave_running, timeout=timeout
        )
    summary = inspection.summarise(destination.absolute(), manifest)
    if output is Output.JSON:
        print_json(summary)
        return
    with page() as out:
        ending = "carries on" if leave_running else "has ended"
        out.line(f"Saved {inspection.contents(summary)} to {summary.path}. The job {ending}.")


@app.command("restore", epilog=RESTORE_EXAMPLES)
def restore(
    source: SourceArgument,
    gpus: GpuOption = None,
    sequential: Annotated[
        bool, typer.Option("--sequential", help="Restore device and host memory one after the other.")
    ] = False,
    log: Annotated[
        Path | None,
        typer.Option(
            "--log",
            metavar="FILE",
            parser=_parse_path,
            help="Append here what the job wrote to a terminal or a pipe. By default, to standard error.",
        ),
    ] = None,
    criu: CriuOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Resume a saved job in the background, and print its process id.

    If the restore fails, nothing of the job is left running, and the checkpoint is unchanged.
    """
    from agent.checkpoint import restore as restoring

    with reported(), unwinding_on_signals():
        restored = restoring.restore(source, criu=criu, sequential=sequential, gpus=_moves(gpus), log=log)
    if output is Output.JSON:
        print_json(restored)
        return
    with page() as out:
        out.line(f"Restored process {restored.pid} in {restored.seconds:.2f} s.")
        for old, new in restored.placement.items():
            if old != new:
                out.line(f"Moved from {old} to {new}.")
        for note in restored.notes:
            out.prose(f"{note}.", first="Note: ")


@app.command("inspect", epilog=INSPECT_EXAMPLES)
def inspect(
    source: SourceArgument,
    quick: Annotated[
        bool, typer.Option("--quick", help="Check owners, modes and sizes, but read no memory for checksums.")
    ] = False,
    gpus: GpuOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Show what a checkpoint holds, and whether it fits this machine. Exit 1 if it is damaged. Read-only."""
    from agent.checkpoint import inspection

    with reported():
        report = inspection.inspect(source, quick=quick, gpus=_moves(gpus))
    if output is Output.JSON:
        print_json(report)
    else:
        with page() as out:
            inspection.show(report, out)
    if report.damage:
        fail(printable(report.damage), 1)


def _add_other_commands() -> None:
    """Those that need the fake GPU. They are entry points, and are not loaded for the three above."""
    if sys.argv[2:3] not in (["save"], ["restore"], ["inspect"]):
        for command in sorted(entry_points(group="gpuplane.checkpoint_commands"), key=lambda c: c.name):
            app.add_typer(command.load())


_add_other_commands()
