"""`gpuplane loadtest`. What it runs is imported inside the command, so that `--help` is quick."""

import math
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuplane.api import names
from gpuplane.cli.layout import page, print_json, printable
from gpuplane.cli.operating import Session, given, parse_seconds
from gpuplane.cli.streams import Output, OutputOption, fail
from gpuplane.operate.errors import BadInput, Refused, counted
from gpuplane.process.options import TaintKeyOption

if TYPE_CHECKING:
    from simulator.live.programs import Program
    from simulator.loadtest.cases import Suite, Target
    from simulator.loadtest.cluster import Snapshot

EXAMPLES = """Examples:

gpuplane loadtest

gpuplane loadtest --rate 500 --duration 1m --json result.json

gpuplane loadtest --url https://127.0.0.1:9443 --ca-file ca.crt --kubeconfig staging.conf --rate 200

gpuplane loadtest --export load
"""
USERS, SECONDS, POOLS = 10, 30.0, 1000

app = typer.Typer()


def _staging(help: str, metavar: str) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="A webhook of your own")


def _parse_rate(text: str) -> float:
    try:
        if 0.001 <= (rate := float(text)) < math.inf:
            return rate
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not a number of reviews a second, such as 500")


@app.command("loadtest", epilog=EXAMPLES)
def loadtest(
    ctx: typer.Context,
    url: Annotated[str | None, _staging("Default: a webhook on an embedded cluster.", "URL")] = None,
    ca_file: Annotated[
        Path | None, _staging("Default: the caBundle that the API server uses.", "FILE")
    ] = None,
    server_name: Annotated[
        str | None, _staging("The name in its certificate. Default: the URL's, or the Service's.", "NAME")
    ] = None,
    kubeconfig: Annotated[
        Path | None, _staging("Its cluster, which is only read. Default: kubectl's.", "FILE")
    ] = None,
    context: Annotated[str | None, _staging("Default: the current one.", "NAME")] = None,
    users: Annotated[
        int | None, typer.Option(help=f"Connections. Default: {USERS}.", metavar="N", min=1, max=1000)
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(help="Reviews a second, in all. Default: no limit.", metavar="N", parser=_parse_rate),
    ] = None,
    duration: Annotated[
        float | None, typer.Option(help=f"Default: {SECONDS:g}s.", metavar="TIME", parser=parse_seconds)
    ] = None,
    pools: Annotated[
        int | None,
        typer.Option(help=f"In the embedded cluster. Default: {POOLS}.", metavar="N", min=10, max=10_000),
    ] = None,
    seed: Annotated[int, typer.Option(help="Chooses the reviews.", metavar="N", min=0, max=2**63 - 1)] = 0,
    taint_key: TaintKeyOption = names.DEFAULT_TAINT_KEY,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the result here.")
    ] = None,
    export: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Send nothing: write the cases here, and print the commands for Locust's web UI and "
            "workers. The embedded webhook serves until interrupted.",
        ),
    ] = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Load-test the webhooks over TLS, and check every verdict. Exits 1 on a wrong one, or on an error."""
    if url is None:
        flags = {
            "--ca-file": ca_file,
            "--server-name": server_name,
            "--kubeconfig": kubeconfig,
            "--context": context,
        }
        _refuse(flags, "goes with --url")
    else:
        _refuse({"--pools": pools}, "is for the embedded cluster, and does not go with --url")
    if export:
        of_load = {"--users": users, "--rate": rate, "--duration": duration, "--json": json_file}
        _refuse(of_load, "does not go with --export, which leaves the load to your own Locust")

    from simulator.destinations import check_destinations, save
    from simulator.loadtest import display, running
    from simulator.loadtest.launching import embedded_webhook
    from simulator.loadtest.result import summarise
    from simulator.loadtest.tally import Load

    session = Session.of(ctx, kubeconfig, context)
    with _ending_cleanly() as stack:
        check_destinations({"--json": json_file}, inputs=[file for file in (ca_file, kubeconfig) if file])
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuplane-loadtest-")))
        if url is None:
            session.note(f"Starting the webhook on an embedded cluster of {pools or POOLS:,} pools")
            embedded = embedded_webhook(folder, pools=pools or POOLS, taint_key=taint_key)
            server, target, snapshot, _ = stack.enter_context(embedded)
        else:
            server = None
            target, snapshot = _find(session, url, ca_file, given("--server-name", server_name))
        suite = _build(session, target, snapshot, seed=seed, taint_key=taint_key)
        if export:
            _hand_over(session, suite, export, output, server)
            return
        pid = server.process.pid if server else None
        load = Load("cases.json", "tally.json", users or USERS, rate, duration or SECONDS, pid)
        session.note(
            f"Sending reviews over {counted(len(snapshot.pools), 'pool')} to {target.url} "
            f"for {load.seconds:g} s, from {counted(load.users, 'user')}"
        )
        tally = running.send(suite, load, folder=folder, server=server)
    result = summarise(tally, load, url=target.url, pools=len(snapshot.pools), seed=seed)
    saved = json_file is None or save("--json", json_file, result.to_json())
    with page() as out:
        if output is Output.JSON:
            typer.echo(result.to_json(), nl=False)
        else:
            display.show(result, out)
    raise typer.Exit(0 if result.ok and saved else 1)


def _refuse(flags: Mapping[str, object], why: str) -> None:
    for flag, value in flags.items():
        if value is not None:
            fail(f"{flag} {why}", 2)


@contextmanager
def _ending_cleanly() -> Iterator[ExitStack]:
    """Whatever ends the block, the processes and files on the stack go first."""
    from simulator.live.programs import ProgramFailed
    from simulator.scenario.source import ScenarioError

    signals = [
        n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN
    ]

    def stop(number: int, _frame: object) -> None:
        for each in signals:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    before = [signal.signal(number, stop) for number in signals]
    try:
        with ExitStack() as stack:
            yield stack
    except (BadInput, ScenarioError) as error:
        fail(printable(str(error)), 2)
    except (Refused, ProgramFailed, OSError) as error:
        fail("\n".join(map(printable, str(error).splitlines())), 1)
    finally:
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)


def _find(session: Session, url: str, ca_file: Path | None, server_name: str) -> "tuple[Target, Snapshot]":
    from gpuplane.admission.lookup import LIVE_QPS
    from simulator.loadtest import staging

    endpoint = staging.parse_url(url)
    authority = staging.read_authority(ca_file) if ca_file else ""
    snapshot, registration = session.run(lambda fleet: staging.survey(fleet.client))
    target = staging.verified_target(endpoint, registration, authority=authority, server_name=server_name)
    if target.server_name != endpoint.host:
        session.note(f"The certificate is verified as that of {target.server_name}")
    session.note(
        f"Nothing is written. Denials make each replica ask the API server, up to {LIVE_QPS} times a second"
    )
    return target, snapshot


def _build(session: Session, target: "Target", snapshot: "Snapshot", *, seed: int, taint_key: str) -> "Suite":
    from simulator.loadtest.cases import Suite
    from simulator.loadtest.mix import build_cases, left_out

    cases = build_cases(snapshot, seed=seed, taint_key=taint_key)
    if missing := left_out(cases):
        session.note(
            f"Left out, as this cluster's pools and namespaces cannot show them: {'; '.join(missing)}"
        )
    return Suite(target, cases)


def _hand_over(
    session: Session, suite: "Suite", folder: Path, output: Output, server: "Program | None"
) -> None:
    from simulator.loadtest.running import export

    exported = export(suite, folder)
    with page() as out:
        if output is Output.JSON:
            print_json(exported)
        else:
            for title, command in exported.commands():
                out.line(title)
                out.line(f"  {command}")
    if server:
        session.note(f"The webhook serves at {exported.url} until Ctrl-C")
        server.process.wait()
        server.check()
