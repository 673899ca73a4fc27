"""The controller and the node driver as processes: checks at the start, the socket, probes and metrics."""

import asyncio
import fcntl
import logging
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from agent.storage import requirements
from agent.storage.catalog.keeper import Keeper
from agent.storage.csi import controller
from agent.storage.csi.identity import Identity
from agent.storage.csi.server import serving
from agent.storage.host import Host, HostError
from agent.storage.lun.errors import LunError, Unusable
from agent.storage.lun.opening import Lun, open_file, open_shared
from agent.storage.metrics import LunMetrics, node_metrics
from agent.storage.node import service
from agent.storage.node.options import NodeOptions
from agent.storage.qsd.growth import Growth
from gpuplane.process.logs import set_up_logs
from gpuplane.process.options import Address, LogFormat, LogLevel
from gpuplane.process.run import Failure, run_work
from gpuplane.process.status import StartError, Status
from gpuplane.tasks import Work

log = logging.getLogger(__name__)

CHECK_SECONDS = 5.0
# A LUN whose paths are down keeps a read waiting, and fails none.
SILENT_SECONDS = 30.0


@dataclass(frozen=True)
class OnLun:
    group: str
    devices: tuple[Path, ...]
    require_watchdog: bool

    async def open(self, host: Host, state: Path) -> Lun:
        return await open_shared(
            host, self.group, state=state, devices=self.devices, require_watchdog=self.require_watchdog
        )


@dataclass(frozen=True)
class OnFile:
    file: Path
    capacity: int

    async def open(self, host: Host, state: Path) -> Lun:
        return await open_file(host, self.file, state=state, capacity=self.capacity)


@dataclass(frozen=True)
class Site:
    socket: Path
    place: OnLun | OnFile
    state: Path
    enter_host: bool = False


def run(
    main: Callable[[Status], Work], metrics_address: Address | None, level: LogLevel, format: LogFormat
) -> NoReturn:
    set_up_logs(level, format)
    log.info("gpuplane %s starts", version("gpuplane"))
    # Not uvloop, which forks the whole process for each program and fails on one that ends at once.
    run_work(main, metrics_address, new_loop=asyncio.new_event_loop)


async def serve_controller(status: Status, site: Site, growth: Growth) -> None:
    async with AsyncExitStack() as stack:
        with _starting():
            host, lun = await _open(site, requirements.CONTROLLER)
            running = controller.running(host, lun, state=site.state, growth=growth)
            served = await stack.enter_async_context(running)
            await stack.enter_async_context(serving(site.socket, Identity(Keeper(lun.store)), served))
        metrics = LunMetrics(lun)
        status.before_scrape(metrics.refresh)
        status.collect(metrics.collect)
        await _watch_the_lun(status, site, lun)


async def serve_node(status: Status, site: Site, options: NodeOptions) -> None:
    async with AsyncExitStack() as stack:
        with _starting():
            stack.enter_context(_only_node_driver(site.state))
            host, lun = await _open(site, requirements.NODE)
            served = await stack.enter_async_context(service.running(host, lun, options))
            await stack.enter_async_context(serving(site.socket, Identity(Keeper(lun.store)), served))
        status.collect(lambda: node_metrics(served.volumes()))
        await _watch_the_lun(status, site, lun)


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except Unusable as error:
        raise StartError(str(error)) from None
    except OSError as error:
        raise StartError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None
    except (LunError, HostError) as error:
        raise Failure(str(error)) from None


async def _open(site: Site, programs: Iterable[str]) -> tuple[Host, Lun]:
    _claim_socket(site.socket)
    site.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    host = Host(namespaces_of=1 if site.enter_host else None)
    if site.enter_host:
        await _check_entry(host, site.state)
    if problem := await requirements.missing_programs(host, programs):
        raise StartError(problem)
    return host, await site.place.open(host, site.state)


async def _check_entry(host: Host, state: Path) -> None:
    remedy = (
        "--enter-host needs a privileged Pod with hostPID, and --state-dir mounted at the node's own path"
    )
    try:
        theirs = await host.run("stat", "-L", "-c", "%d %i", state)
    except HostError as error:
        raise StartError(f"{remedy}: {error}") from None
    ours = state.stat()  # noqa: ASYNC240
    if theirs.split() != [str(ours.st_dev), str(ours.st_ino)]:
        raise StartError(f"{remedy}: the node has another folder at {state}")


def _claim_socket(path: Path) -> None:
    """gRPC would take the socket from a driver that is still serving it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.exists() and not path.is_socket():
        raise StartError(f"{path} exists, and is not a socket")
    with socket.socket(socket.AF_UNIX) as caller:
        caller.setblocking(False)
        if caller.connect_ex(str(path)) == 0:
            raise StartError(f"another process is serving {path}")


@contextmanager
def _only_node_driver(state: Path) -> Iterator[None]:
    """Two would give orders to the same storage daemons."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (state / "node-driver.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartError(f"another node driver is running on {state}") from None
        yield


async def _watch_the_lun(status: Status, site: Site, lun: Lun) -> NoReturn:
    """Ready for as long as the catalog can be read."""
    keeper, loop = Keeper(lun.store), asyncio.get_running_loop()
    problem: str | None = None
    answered = loop.time()

    def unready() -> str | None:
        silence = loop.time() - answered
        return f"the LUN has not answered for {silence:.0f} s" if silence > SILENT_SECONDS else problem

    status.ready_unless(unready)
    log.info("serving CSI on %s", site.socket)
    while True:
        try:
            await keeper.read()
            problem = None
        except (LunError, OSError) as error:
            problem = f"cannot read the catalog: {error}"
        answered = loop.time()
        await asyncio.sleep(CHECK_SECONDS)
