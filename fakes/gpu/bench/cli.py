"""`gpuplane checkpoint bench`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agent.checkpoint.errors import BadInput
from agent.checkpoint.reporting import reported, unwinding_on_signals
from gpuplane.cli.layout import Column, Page, page, print_json
from gpuplane.cli.streams import Output, OutputOption, ProgressConsole

if TYPE_CHECKING:
    from fakes.gpu.bench.measuring import Figures, Report

EXAMPLES = """Examples:

sudo gpuplane checkpoint bench

sudo gpuplane checkpoint bench --size-mib 4096 --dir /mnt/nvme -o json
"""
TARGET = 1.15

app = typer.Typer()


@app.command("bench", epilog=EXAMPLES)
def bench(
    size_mib: Annotated[
        int, typer.Option(min=1, max=2**20, help="Of host memory, and again of device memory.")
    ] = 1024,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Pairs of restores from each place.")] = 7,
    directory: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="On the disk to measure. Nothing is left in it.")
    ] = Path("/var/tmp"),
    criu: Annotated[
        Path | None,
        typer.Option(metavar="PROGRAM", envvar="GPUPLANE_CRIU", help="If it is not the `criu` on PATH."),
    ] = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Time parallel and sequential restores on a fake GPU, from the page cache and from disk."""
    from agent.checkpoint.criu import find_program
    from fakes.gpu.bench.measuring import measure
    from fakes.gpu.bench.rig import Rig

    console = ProgressConsole()
    with reported(), unwinding_on_signals():
        if not directory.is_dir():
            raise BadInput(f"--dir: {directory} is not a directory")
        program = find_program(criu)
        _require_room(directory, size_mib)
        with (
            tempfile.TemporaryDirectory(prefix="gpuplane-bench-", dir=directory.absolute()) as folder,
            # A socket's path must be short, which --dir need not be.
            tempfile.TemporaryDirectory(prefix="gpuplane-gpu-", dir="/run") as short,
            Rig(Path(folder), program, Path(short, "gpu.sock")) as rig,
        ):
            report = measure(rig, size_mib, rounds, console.out)
    if output is Output.JSON:
        print_json(report)
    else:
        with page() as out:
            _show(report, out)


def _require_room(directory: Path, mib: int) -> None:
    import psutil

    # The job's two memories, their files in the page cache, and some to spare.
    if 5 * mib > (available := psutil.virtual_memory().available >> 20):
        raise BadInput(f"--size-mib {mib} needs {5 * mib:,} MiB of memory, and {available:,} are available")
    if 2 * mib > (free := psutil.disk_usage(str(directory)).free >> 20):
        raise BadInput(f"--size-mib {mib} needs {2 * mib:,} MiB in {directory}, and {free:,} are free")


def _show(report: "Report", out: Page) -> None:
    out.line(
        f"Fake GPU, {report.host_bytes >> 20:,} MiB each of host and device memory, {report.cores} cores. "
        f"Medians of {len(report.cache.rounds)} rounds, in seconds."
    )
    out.line()
    columns: list[Column[tuple[str, Figures, float]]] = [
        Column("FROM", lambda row: row[0]),
        Column("SEQUENTIAL", lambda row: f"{row[1].sequential_seconds:.3f}", right=True),
        Column("PARALLEL", lambda row: f"{row[1].parallel_seconds:.3f}", right=True),
        Column("HOST", lambda row: f"{row[1].host_seconds:.3f}", right=True),
        Column("DEVICE", lambda row: f"{row[1].device_seconds:.3f}", right=True),
        Column(
            "TO SLOWER HALF",
            lambda row: f"{row[1].parallel_to_slower_half:.2f}x",
            lambda row: "green" if row[1].parallel_to_slower_half <= TARGET else "red",
            right=True,
        ),
        Column("SAVED", lambda row: f"{row[1].saved_percent:.1f}%", right=True),
        Column("ON AMD", lambda row: f"{row[2]}%", right=True),
    ]
    out.table(columns, [("page cache", report.cache, 34.3), ("disk", report.disk, 7.6)])
    out.line()
    out.prose(
        f"The target is {TARGET}x the slower half alone. SAVED is the fake GPU's; ON AMD is what has been "
        "published for CRIU's own parallel restore on real AMD hardware. Python's start-up adds "
        f"{report.cache.startup_seconds:.2f} s to each command."
    )
    peaks = (
        f"{each.peak_memory_bytes / 2**20:.1f} MiB for a checkpoint of {each.checkpoint_bytes >> 20:,} MiB"
        for each in report.coordinator
    )
    out.prose(f"The coordinator's peak memory: {', and '.join(peaks)}.")
