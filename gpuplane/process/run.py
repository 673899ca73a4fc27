"""The life of a process: credentials, logs, probes, its work, and a graceful stop."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, NoReturn

import typer
import uvloop
from prometheus_client import Counter, disable_created_metrics

from gpuplane.kube import credentials
from gpuplane.kube.client import Client
from gpuplane.kube.identity import CredentialsError
from gpuplane.kube.transport import Request
from gpuplane.process.logs import log_loop_error, set_up_logs
from gpuplane.process.options import Address, LogFormat, LogLevel
from gpuplane.process.signals import STOP_SIGNALS, stoppable_at_once
from gpuplane.process.status import StartError, Status, serving
from gpuplane.tasks import Work

log = logging.getLogger(__name__)

# Less than the 30 s after which a kubelet kills a Pod.
STOP_SECONDS = 25.0


class Failure(Exception):
    """An end that is no bug, and so is logged without a traceback."""


class Process(NamedTuple):
    client: Client
    status: Status


@stoppable_at_once()
def run_process(
    main: Callable[[Process], Work],
    *,
    kubeconfig: Path | None,
    metrics_address: Address | None,
    log_level: LogLevel,
    log_format: LogFormat,
    stop_seconds: float = STOP_SECONDS,
) -> NoReturn:
    """`run_work`, with a client of the API server. Exits 2 on bad credentials."""
    try:
        access = credentials.for_process(kubeconfig)
    except CredentialsError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None
    set_up_logs(log_level, log_format)
    log.info("gpuplane %s starts, with the API server at %s", version("gpuplane"), access.server)
    run_work(partial(_connected, main, access), metrics_address, stop_seconds)


def run_work(
    main: Callable[[Status], Work],
    metrics_address: Address | None,
    stop_seconds: float = STOP_SECONDS,
    new_loop: Callable[[], asyncio.AbstractEventLoop] = uvloop.new_event_loop,
) -> NoReturn:
    """SIGTERM or SIGINT cancels `main`, which gets `stop_seconds` to wind up. A second signal ends it now.

    Exits 0 after a stop, 2 on a `StartError`, and 1 on any other failure.
    """
    loop = new_loop()
    loop.set_exception_handler(log_loop_error)
    asyncio.set_event_loop(loop)
    task = loop.create_task(_serve(main, metrics_address))
    # Not `task.cancelling()`, which a timeout or a failure inside the task sets too.
    stopping = False

    def stop() -> None:
        nonlocal stopping
        if stopping:
            _leave("stopped by a second signal")
        stopping = True
        log.info("stopping")
        task.cancel()
        loop.call_later(stop_seconds, _leave, f"did not wind up within {stop_seconds:g} s")

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, stop)
    status = 0
    try:
        loop.run_until_complete(task)
    except asyncio.CancelledError:
        log.info("stopped")
    except (StartError, Failure) as error:
        log.error("%s", error)
        status = 2 if isinstance(error, StartError) else 1
    except Exception:
        log.exception("failed")
        status = 1
    # Not through the interpreter's exit, which would wait for a thread that is stuck in a driver.
    os._exit(status)


def _leave(why: str) -> NoReturn:
    log.error(why)
    os._exit(1)


async def _serve(main: Callable[[Status], Work], metrics_address: Address | None) -> None:
    disable_created_metrics()
    status = Status()
    async with AsyncExitStack() as stack:
        if metrics_address:
            await stack.enter_async_context(serving(status.handle, metrics_address))
        await main(status)


async def _connected(
    main: Callable[[Process], Work], access: credentials.Credentials, status: Status
) -> None:
    requests = Counter(
        "gpuplane_api_requests",
        "Requests to the API server, by HTTP status; 0 is no answer.",
        ["verb", "resource", "code"],
        registry=status.registry,
    )

    def count(request: Request, code: int) -> None:
        requests.labels(request.verb, request.kind.plural, code).inc()

    async with access.connect(count) as client:
        await main(Process(client, status))
