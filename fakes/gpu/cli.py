"""`gpuplane checkpoint fake-gpu` and `sample-job`."""

import math
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from agent.checkpoint.errors import failing_as
from agent.checkpoint.manifest import Gpu
from agent.checkpoint.reporting import reported
from fakes.gpu import job, server
from fakes.gpu.wire import VARIABLE, socket_path
from gpuplane.cli.streams import fail

_MOST_MIB = 2**24
_DEFAULT = job.Plan()

gpu_app = typer.Typer()
job_app = typer.Typer()


@gpu_app.command("fake-gpu", epilog="Example:\n\ngpuplane checkpoint fake-gpu --gpus 2 &")
def fake_gpu(
    gpus: Annotated[int, typer.Option(min=1, max=64, help="How many.")] = 2,
    memory_mib: Annotated[int, typer.Option(min=1, max=_MOST_MIB, help="Of each.")] = 16384,
    model: Annotated[str, typer.Option(help="A job moves only between GPUs of one model.")] = "Fake GPU",
    name: Annotated[str, typer.Option(help="The GPUs are NAME-0, NAME-1 and so on.")] = "fake",
) -> None:
    """Run fake GPUs, until interrupted.

    They listen at $GPUPLANE_FAKE_GPU, by default /run/gpuplane/fake-gpu.sock.
    """
    cards = [Gpu(f"{name}-{number}", model, memory_mib * job.MIB) for number in range(gpus)]
    path = socket_path()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: sys.exit(0))
    greeting = f"ready: {', '.join(card.id for card in cards)} at {path}"
    with reported(), failing_as(f"could not listen at {path}"):
        server.serve(path, cards, lambda: typer.echo(greeting, err=True))


@job_app.command("sample-job", epilog="Example:\n\ngpuplane checkpoint sample-job --gpus 2 >> job.log &")
def sample_job(
    host_mib: Annotated[int, typer.Option(min=1, max=_MOST_MIB, help="Of each process.")] = _DEFAULT.host,
    device_mib: Annotated[
        int, typer.Option(min=1, max=_MOST_MIB, help="Of each process, on each GPU.")
    ] = _DEFAULT.device,
    sparse_mib: Annotated[
        int, typer.Option(min=0, max=_MOST_MIB, help="One more buffer, of which a MiB in each GiB is used.")
    ] = _DEFAULT.sparse,
    gpus: Annotated[int, typer.Option(min=1, max=64, help="How many each process uses.")] = _DEFAULT.gpus,
    processes: Annotated[int, typer.Option(min=1, max=64, help="In its tree.")] = _DEFAULT.processes,
    steps: Annotated[int, typer.Option(min=1, help="How many to compute.")] = _DEFAULT.steps,
    pace: Annotated[
        float, typer.Option(min=0, max=3600, help="Seconds to rest after each step.")
    ] = _DEFAULT.pace,
    seed: Annotated[int, typer.Option(help="Of its data.")] = _DEFAULT.seed,
    hold: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Wait before the last step while this file exists.")
    ] = None,
) -> None:
    """Compute on host memory and the fake GPU's, and print a hash of both.

    A run that is saved and restored prints the same result as one that is not.
    """
    if math.isnan(pace):
        fail("--pace is not a number", 2)
    plan = job.Plan(
        host_mib, device_mib, sparse_mib, gpus, processes, steps, pace, seed, hold and hold.absolute()
    )
    os.environ[VARIABLE] = str(socket_path())
    # So that it can be restored where this directory is missing.
    os.chdir("/")
    with reported():
        job.run(plan)
