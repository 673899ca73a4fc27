"""The demo's surroundings: checks, its folder, the driver, and the clearing up however it ends."""

import asyncio
import fcntl
import logging
import os
import shutil
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import grpc
import typer

from agent.storage import requirements
from agent.storage.csi.client import connect
from agent.storage.demo.caller import Caller, Claim
from agent.storage.demo.tour import tour
from agent.storage.host import Host, HostError, to_the_end
from agent.storage.lun import file as file_group
from agent.storage.lun.errors import LunError
from agent.storage.node.options import Allocation, NodeOptions
from agent.storage.process import OnFile, Site, serve_controller, serve_node
from agent.storage.qsd.growth import Growth
from agent.storage.qsd.images import MIB
from gpuplane.cli.streams import fail, results
from gpuplane.process.run import Failure
from gpuplane.process.status import StartError, Status
from gpuplane.tasks import TaskScope

FOLDER = "gpuplane-csi-demo"
_LOCK = "demo.lock"
_LUN = "lun"
_NODE = "demo"
_CAPACITY = 1024 * MIB
# More than the tour writes to a layer, so that it outruns nothing where the kernel cannot pause a writer.
_GROWTH = Growth(128 * MIB)
_DISK_NEEDED = 256 * MIB
_CLOSE_SECONDS = 30
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def run_demo(parent: Path) -> int:
    """The exit status."""
    # The driver logs each error that it also answers with.
    logging.disable(logging.WARNING)
    try:
        return asyncio.run(_until_signalled(parent.resolve()))
    except StartError as error:
        fail(error, 2)
    except grpc.aio.AioRpcError as error:
        fail(error.details(), 1)
    except (Failure, HostError, LunError, OSError) as error:
        fail(error, 1)


async def _until_signalled(parent: Path) -> int:
    demo = asyncio.create_task(_demo(parent))
    received: list[int] = []

    def interrupt(number: int) -> None:
        # A second one would cut the clearing up short.
        if not received:
            demo.cancel()
        received.append(number)

    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    try:
        await demo
    except asyncio.CancelledError:
        return 128 + received[0]
    return 0


async def _demo(parent: Path) -> None:
    if problem := await requirements.missing_programs(Host(), requirements.NODE):
        raise Failure(problem)
    if (parent / FOLDER / _LUN).exists():
        async with _trial(parent):
            _say("Removing what an earlier demo has left.")
    async with _trial(parent) as caller:
        _say(f"Started the driver on an LVM volume group in {parent / FOLDER / _LUN}.")
        await tour(caller, _say)
    _say("All verified. The volumes and the file are removed.")


@asynccontextmanager
async def _trial(parent: Path) -> AsyncIterator[Caller]:
    with _own_folder(parent) as folder:
        try:
            async with _driver(folder) as caller:
                try:
                    yield caller
                finally:
                    await to_the_end(_close_volumes(caller))
        finally:
            await to_the_end(_remove_folder(folder))


def _say(line: str) -> None:
    with results() as console:
        console.out(line, highlight=False)


@contextmanager
def _own_folder(parent: Path) -> Iterator[Path]:
    folder = parent / FOLDER
    try:
        parent.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(parent).free) < _DISK_NEEDED:
            raise StartError(f"{parent} has {free // MIB} MiB free, and the demo needs {_DISK_NEEDED // MIB}")
        folder.mkdir(mode=0o700, exist_ok=True)
        foreign = folder.is_symlink() or folder.stat().st_uid != os.geteuid()
        if foreign or (any(folder.iterdir()) and not (folder / _LOCK).exists()):
            raise StartError(f"{folder} exists, and is not the demo's: give another --dir")
        lock = (folder / _LOCK).open("w")
    except OSError as error:
        raise StartError(f"{error.filename}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartError(f"another demo is running in {parent}") from None
        yield folder


@asynccontextmanager
async def _driver(folder: Path) -> AsyncIterator[Caller]:
    place, state = OnFile(folder / _LUN, _CAPACITY), folder / "state"
    options = NodeOptions(_NODE, state, allocation=Allocation.THIN, growth=_GROWTH)
    descriptor = os.open(folder, os.O_PATH)
    # A socket's path must be short, however deep the folder lies.
    sockets = [Path(f"/proc/self/fd/{descriptor}/{name}.sock") for name in ("controller", "node")]
    try:
        for socket in sockets:
            socket.unlink(missing_ok=True)
        async with TaskScope() as scope:
            scope.spawn(serve_controller(Status(), Site(sockets[0], place, state), _GROWTH))
            scope.spawn(serve_node(Status(), Site(sockets[1], place, state), options))
            while not all(socket.exists() for socket in sockets):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            async with connect(sockets[0]) as controller, connect(sockets[1]) as node:
                yield Caller(controller, node, _NODE, folder / "mounts")
    finally:
        os.close(descriptor)


async def _close_volumes(caller: Caller) -> None:
    clock = asyncio.get_running_loop().time
    for claim in map(Claim, await caller.volumes()):
        deadline = clock() + _CLOSE_SECONDS
        while True:
            try:
                await caller.close(claim)
                break
            except grpc.aio.AioRpcError as error:
                # The interrupted call may still be running, and Ctrl-C also hits a program as it starts.
                if clock() > deadline:
                    typer.echo(f"error: {error.details()}", err=True)
                    break
            await asyncio.sleep(0.1)


async def _remove_folder(folder: Path) -> None:
    if any((folder / "mounts").glob("*")):
        raise Failure(f"a volume is still in use under {folder}. Run the demo again to remove it")
    await file_group.detach(folder / _LUN)
    await asyncio.to_thread(shutil.rmtree, folder)
