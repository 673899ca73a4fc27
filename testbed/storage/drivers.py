"""Real `gpuplane csi` processes on a LUN in a file, restarted and called again as Kubernetes would."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
import psutil

from agent.storage.csi.client import connect
from agent.storage.demo.caller import Caller
from gpuplane.tasks import TaskScope
from testbed.storage.mortal import Fuse

CALL_SECONDS = 120
# The driver is away, or says to try again. Kubernetes repeats every call, but no other answer is right here.
_TRANSIENT = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED


class Launcher:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def start(self, fuse: Fuse, log: Path, arguments: Sequence[str]) -> int:
        assert self._process.stdout
        print(json.dumps([str(fuse.file), str(log), arguments]), file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())


@contextmanager
def launcher(programs: Path) -> Iterator[Launcher]:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GPUPLANE_")}
    with subprocess.Popen(
        [sys.executable, "-m", "testbed.storage.mortal"],
        cwd=Path(__file__).parents[2],
        env=environment | {"PATH": f"{programs}:{os.environ['PATH']}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield Launcher(process)


class Driver:
    def __init__(self, launcher: Launcher, folder: Path, name: str, arguments: Sequence[str]) -> None:
        self.name = name
        self.fuse = Fuse(folder / f"{name}.fuse")
        self.log = folder / f"{name}.log"
        self._launcher = launcher
        self._socket = folder / f"{name}.sock"
        self.arguments = [*arguments, f"--socket={self._socket}", "--log-format=text"]

    async def keep_running(self) -> None:
        """Fails if it ends of anything but its fuse."""
        while True:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(self._launcher.start(self.fuse, self.log, self.arguments))
                try:
                    while process.is_running():  # noqa: ASYNC110 - it is not our child
                        await asyncio.sleep(0.03)
                finally:
                    # Or the error would take the place of a cancellation, and be suppressed.
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            if not self.fuse.replace():
                raise RuntimeError(f"{self.name} has ended:\n{self.log.read_text()[-3000:]}")

    async def __call__(self, method: str, /, **fields: Any) -> Any:
        deadline = asyncio.get_running_loop().time() + CALL_SECONDS
        while True:
            try:
                async with connect(self._socket, CALL_SECONDS) as call:
                    return await call(method, **fields)
            except grpc.aio.AioRpcError as error:
                if error.code() not in _TRANSIENT or asyncio.get_running_loop().time() > deadline:
                    raise
            await asyncio.sleep(0.05)


class Drivers:
    """A controller, and a driver for each node. The controller is on the first node."""

    def __init__(
        self, launcher: Launcher, file: Path, nodes: Sequence[str], both: Sequence[str], node: Sequence[str]
    ) -> None:
        """`both` are flags of every process, and `node` those of the nodes alone."""
        folder = file.parent

        def driver(name: str, host: str, *arguments: str) -> Driver:
            place = f"--file={file}", f"--state-dir={folder / host}"
            return Driver(launcher, folder, name, ["csi", *arguments, *place, *both])

        self.controller = driver("controller", nodes[0], "controller")
        self.nodes = [driver(name, name, "node", f"--node-name={name}", *node) for name in nodes]
        self.all = [self.controller, *self.nodes]
        self.callers = [Caller(self.controller, n, n.name, folder / f"{n.name}-pods") for n in self.nodes]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with TaskScope() as scope:
            for driver in self.all:
                scope.spawn(driver.keep_running())
            for driver in self.all:
                await driver("probe")
            yield
