"""What `sim up` and `sim run --kubeconfig` show, and how they end."""

import asyncio
import logging
import shlex
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import typer
from rich.console import Console
from rich.text import Text

from gpuplane.cli.streams import fail, results
from gpuplane.controllers.settings import ControllerSettings
from gpuplane.kube import credentials
from gpuplane.kube.errors import ApiError
from gpuplane.kube.identity import CredentialsError
from gpuplane.tasks import Work
from simulator import display
from simulator.live.binaries import KUBERNETES, Unavailable, cache_folder
from simulator.live.control_plane import control_plane
from simulator.live.guest import Unwelcome
from simulator.live.play import Unsettled
from simulator.live.programs import ProgramFailed
from simulator.live.realtime import most_nodes, run_in_real_time, stop_signals
from simulator.live.share import Shard, share_of
from simulator.live.up import LocalCluster
from simulator.live.visit import visit
from simulator.live.workspace import BadFolder, Workspace, workspace
from simulator.report import Report
from simulator.run import Progress
from simulator.scenario.fault_format import Expect
from simulator.scenario.plan import Plan


def _speaker(console: Console) -> Callable[[str], None]:
    return lambda text: console.print(Text(text), soft_wrap=True)


class _ToConsole(logging.Handler):
    """Each kind of warning once: a fleet's nodes all say the same thing at the same time."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._say = say
        self._said: set[object] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.msg not in self._said:
            self._said.add(record.msg)
            self._say(f"warning: {record.getMessage()}")


def _refuse_faults(plan: Plan, command: str) -> None:
    if plan.document.scenario.faults:
        raise plan.document.error(
            "faults", f"they are injected on virtual time only, and not with {command}; remove them in a copy"
        )


def run_on_cluster(plan: Plan, kubeconfig: Path, shard: Shard, console: Console) -> Report:
    say = _speaker(console)
    _refuse_faults(plan, "--kubeconfig")
    try:
        access = credentials.from_kubeconfig(kubeconfig)
    except CredentialsError as error:
        fail(error, 2)
    if shard.of > len(plan.nodes):
        fail(f"--shard: {shard.of} shards are more than the fleet's {len(plan.nodes)} nodes", 2)
    share = share_of(plan, shard)
    if len(share.plan.nodes) > (most := most_nodes()):
        fail(f"the limit on open files allows {most:,} nodes; raise it, or split the fleet with --shard", 2)
    say(f"checking {access.server}")
    if plan.document.scenario.settings != ControllerSettings():
        say("the scenario's `settings` do not apply: the cluster's controller has its own")
    logging.getLogger().addHandler(_ToConsole(say))
    try:
        with display.live_progress(share.plan, console, "time") as show:
            outcome = run_in_real_time(visit(access, share, show=show, say=say))
    except Unwelcome as error:
        fail(error, 1)
    if outcome.report is None:
        say("interrupted; no report was written")
        raise typer.Exit(128 + outcome.signal)
    return outcome.report


def bring_up(plan: Plan, root: Path, console: Console) -> None:
    say = _speaker(console)
    _refuse_faults(plan, "`sim up`")
    if plan.document.scenario.expect != Expect():
        raise plan.document.error(
            "expect", "`sim up` runs until it is stopped and gives no verdict; use `sim run`"
        )
    for note in plan.notes:
        say(f"note: {note}")
    if len(plan.nodes) > (most := most_nodes()):
        fail(f"the limit on open files allows {most:,} nodes; raise it, or use a smaller fleet", 2)
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            folder = stack.enter_context(workspace(root))
            say(f"starting Kubernetes {KUBERNETES}, which is fetched once into {cache_folder()}")
            logging.basicConfig(
                handlers=[logging.FileHandler(folder.cluster / "fleet.log"), _ToConsole(say)],
                level=logging.INFO,
                format="%(asctime)s %(levelname)s %(name)s: %(message)s",
            )
            plane = stack.enter_context(control_plane(folder.cluster))
            cluster = LocalCluster(plane, plan, say=say)
            bars = stack.enter_context(ExitStack())
            draw = bars.enter_context(display.live_progress(plan, console, "time"))
            published = False

            def show(now: Progress) -> None:
                if not published:
                    draw(now)

            def on_ready() -> None:
                nonlocal published
                published = True
                bars.close()
                folder.publish(plane.kubeconfig, plane.binaries)
                _announce(plan, folder, say)

            run_in_real_time(_until_signal(cluster.run(show=show, on_ready=on_ready)))
    except BadFolder as error:
        fail(error, 2)
    except (Unavailable, ProgramFailed, Unsettled, ApiError) as error:
        fail(error, 1)
    say("stopped")


async def _until_signal(work: Work) -> None:
    task = asyncio.create_task(work)
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task


def _announce(plan: Plan, folder: Workspace, say: Callable[[str], None]) -> None:
    gpus = sum(node.gpus for node in plan.nodes)
    say(f"up, with {gpus:,} fake GPUs on {len(plan.nodes):,} nodes. Logs are in {folder.cluster}")
    say("Ctrl-C stops it. In another terminal:")
    with results():
        typer.echo(f"export KUBECONFIG={shlex.quote(str(folder.kubeconfig))}")
        typer.echo(f'export PATH={shlex.quote(str(folder.tools))}:"$PATH"')
        typer.echo("kubectl get gpu --all-namespaces")
