"""The fake GPU's process. It holds the memory, and lends it by descriptor to jobs and to the engine."""

import fcntl
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agent.checkpoint.manifest import Gpu
from fakes.gpu.driver import Driver, Memory
from fakes.gpu.wire import GpuError, Message, receive, send


def serve(path: Path, gpus: list[Gpu], ready: Callable[[], None]) -> None:
    """Until it is interrupted."""
    driver = Driver(gpus)
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        path.with_name(f"{path.name}.lock").open("a") as lock,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GpuError(f"a fake GPU is already running at {path}") from None
        if path.is_socket():
            path.unlink()
        listener.bind(str(path))
        try:
            # Whoever can connect can read every job's device memory.
            path.chmod(0o600)
            listener.listen()
            ready()
            while True:
                channel, _ = listener.accept()
                threading.Thread(target=_Session(driver, channel).run, daemon=True).start()
        finally:
            path.unlink(missing_ok=True)


class _Session:
    """One connection. Each `on_` method is an operation, and runs under the driver's lock."""

    def __init__(self, driver: Driver, channel: socket.socket) -> None:
        self._driver, self._channel = driver, channel
        credentials = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        self._peer: int = struct.unpack("3i", credentials)[0]
        # A restore's memory, by saved process id and handle, until it is bound.
        self._unbound: dict[tuple[int, int], Memory] = {}
        self._obeyed: int | None = None

    def run(self) -> None:
        try:
            with self._channel, suppress(ConnectionError):
                while request := receive(self._channel):
                    self._answer(request)
        finally:
            self._close()

    def _answer(self, request: Message) -> None:
        with self._driver.changed:
            try:
                answer = getattr(self, f"on_{request.pop('operation')}")(**request) or {}
            except (GpuError, OSError) as error:
                answer = {"error": str(error)}
            descriptor = answer.pop("fd", None)
            send(self._channel, answer, descriptor)

    def _close(self) -> None:
        with self._driver.changed:
            for memory in self._unbound.values():
                self._driver.free(memory)
            # Parked only now, since CRIU cannot dump a process that still has this connection.
            if self._obeyed is not None:
                with suppress(GpuError):
                    self._driver.context(self._peer).obeyed = self._obeyed
                self._driver.changed.notify_all()

    def on_status(self) -> Message:
        return self._driver.status()

    # A job's operations.

    def on_open(self) -> None:
        self._driver.open_context(self._peer)

    def on_allocate(self, gpu: int, size: int) -> Message:
        if not 0 <= gpu < len(self._driver.gpus):
            raise GpuError(
                f"there is no GPU {gpu}: the fake GPU has {len(self._driver.gpus)}, counted from 0"
            )
        buffers = self._driver.context(self._peer).buffers
        handle = max(buffers, default=0) + 1
        buffers[handle] = self._driver.allocate(self._driver.gpus[gpu].id, size)
        return {"handle": handle}

    def on_map(self, handle: int) -> Message:
        return self.on_export(self._peer, handle)

    def on_orders(self) -> Message:
        context = self._driver.context(self._peer)
        return {"parked": context.parked, "number": context.ordered}

    def on_obeyed(self, number: int) -> None:
        context = self._driver.context(self._peer)
        if context.parked:
            self._obeyed = number
        else:
            context.obeyed = number
            self._driver.changed.notify_all()

    # The engine's operations.

    def on_park(self, pids: list[int], timeout: float) -> None:
        self._driver.order_and_wait(pids, timeout, parked=True)

    def on_buffers(self, pid: int) -> Message:
        buffers = self._driver.context(pid).buffers
        return {"buffers": [[memory.gpu, handle, memory.size] for handle, memory in buffers.items()]}

    def on_export(self, pid: int, handle: int) -> Message:
        return {"fd": self._driver.context(pid).buffers[handle].descriptor}

    def on_unpark(self, pids: list[int]) -> None:
        for pid in self._driver.users():
            if pid in pids and self._driver.context(pid).parked:
                self._driver.order(pid, parked=False)

    def on_create(self, pid: int, handle: int, gpu: str, size: int) -> Message:
        memory = self._unbound[pid, handle] = self._driver.allocate(gpu, size)
        return {"fd": memory.descriptor}

    def on_bind(self, saved: int, pid: int) -> None:
        context = self._driver.open_context(pid)
        context.parked = True
        for owner, handle in list(self._unbound):
            if owner == saved:
                context.buffers[handle] = self._unbound.pop((owner, handle))

    def on_start(self, pids: list[int], timeout: float) -> None:
        self._driver.order_and_wait(pids, timeout, parked=False)
