"""`gpuplane uninstall`."""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplane.cli.operating import parse_seconds
from gpuplane.cli.streams import Output, OutputOption, ProgressConsole, fail, results

if TYPE_CHECKING:
    from gpuplane.uninstall.removal import Outcome

EXAMPLES = """Examples:

gpuplane uninstall --dry-run

gpuplane uninstall --context lab --timeout 1h > undo.sh && helm uninstall gpuplane -n gpuplane-system
"""

app = typer.Typer()


def _script(outcome: "Outcome", server: str, kubectl: Sequence[str], *, dry_run: bool) -> Iterator[str]:
    """For people to read, and for a shell to run."""
    from gpuplane.uninstall.release import commands, pool_commands
    from gpuplane.uninstall.removal import abridged

    notes = [f"Found: {outcome.found}."]
    if dry_run:
        notes += ["This is a dry run: nothing was changed.", *abridged(outcome.blockers)]
    elif not outcome.finished:
        notes += [f"Left: {outcome.remaining}.", *abridged(outcome.blockers)]
    elif outcome.mig_modes_checked:
        notes.append("No GPU is in a pool, and no MIG change or taint is left. The chart can be removed.")
        if offered := outcome.remaining.gpus_offered:
            notes.append(f"GPUs whose agent has not confirmed that it withdrew them: {offered:,}.")
    if not outcome.mig_modes_checked:
        notes.append(
            "This cluster has no gpuplane CRDs. If it once had, a GPU may still be in the MIG mode of its "
            "pool: check with nvidia-smi."
        )
    if outcome.running_pods:
        notes.append(
            f"These Pods keep their GPUs until they end: {', '.join(abridged(outcome.running_pods))}"
        )
    if outcome.undo or outcome.released_pools:
        notes.append(
            f"With gpuplane installed, and kubectl set to {server}, these commands undo the release:"
        )
    # An agent's message may have several lines, and none may become a command.
    yield from (f"# {line}" for note in notes for line in note.splitlines())
    yield from pool_commands(outcome.released_pools, kubectl)
    yield from commands(outcome.undo, kubectl)


@app.command("uninstall", epilog=EXAMPLES)
def uninstall(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what is to do, and change nothing.")
    ] = False,
    kubeconfig: Annotated[
        Path | None, typer.Option(help="Credentials. Default: those that kubectl uses.", metavar="FILE")
    ] = None,
    context: Annotated[str | None, typer.Option(help="Default: the current one.", metavar="NAME")] = None,
    timeout: Annotated[
        float, typer.Option(help="Stop after this long.", metavar="DURATION", parser=parse_seconds)
    ] = "30m",  # type: ignore[assignment]  # It goes through the parser.
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even on a terminal.")] = False,
    output: OutputOption = Output.TABLE,
) -> None:
    """Release every GPU, wait for its MIG mode to be restored, and remove gpuplane's taints and finalizers.

    Run it before `helm uninstall`. It ends no Pod, and prints the commands that undo it.

    Of DRA pools, it removes the DeviceClasses and ResourceSlices, and waits for the Pods to end.

    It exits 1 if it is not finished, and can be run again.
    """
    import msgspec

    from gpuplane.kube.credentials import like_kubectl
    from gpuplane.kube.errors import ApiError
    from gpuplane.kube.identity import CredentialsError
    from gpuplane.uninstall import removal

    console = ProgressConsole()

    def progress(line: str) -> None:
        console.out(line, highlight=False)

    async def run() -> "Outcome":
        async with credentials.connect() as client:
            return await removal.uninstall(client, dry_run=dry_run, timeout=timeout, progress=progress)

    try:
        credentials = like_kubectl(kubeconfig, context)
        if not (dry_run or yes) and sys.stdin and sys.stdin.isatty():
            typer.confirm(f"Take every GPU at {credentials.server} out of its pool?", abort=True, err=True)
        progress(f"The cluster is {credentials.server}")
        outcome = asyncio.run(run())
    except CredentialsError as error:
        fail(str(error), 2)
    except ApiError as error:
        fail(f"cannot read the cluster at {credentials.server}: {error}", 1)
    except TimeoutError:
        fail(f"the cluster at {credentials.server} was not read within --timeout; nothing was changed", 1)

    flags = {"--kubeconfig": kubeconfig and kubeconfig.absolute(), "--context": context}
    kubectl = ["kubectl", *(f"{flag}={value}" for flag, value in flags.items() if value)]
    with results():
        if output is Output.JSON:
            typer.echo(msgspec.json.format(msgspec.json.encode(outcome)))
        else:
            typer.echo("\n".join(_script(outcome, credentials.server, kubectl, dry_run=dry_run)))
    if not (dry_run or outcome.finished):
        for line in removal.abridged(outcome.blockers):
            progress(line)
        fail(f"not finished; keep the chart, and run this again. Left: {outcome.remaining}", 1)
