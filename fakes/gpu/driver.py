"""The fake GPUs' state: buffers, each a memfd, and the processes that own them."""

import os
import select
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from agent.checkpoint.manifest import Gpu
from fakes.gpu.wire import DOORBELL, GpuError, Message


class Memory(NamedTuple):
    gpu: str
    size: int
    descriptor: int


@dataclass
class Context:
    """A process's share of the GPUs."""

    pidfd: int
    buffers: dict[int, Memory] = field(default_factory=dict)
    parked: bool = False
    # Orders are numbered, and the process says which it has carried out.
    ordered: int = 0
    obeyed: int = 0

    @property
    def ended(self) -> bool:
        return bool(self.wait_for_end(0))

    def wait_for_end(self, milliseconds: int | None = None) -> bool:
        watch = select.poll()
        watch.register(self.pidfd, select.POLLIN)
        return bool(watch.poll(milliseconds))


class Driver:
    """Callers hold `changed`."""

    def __init__(self, gpus: list[Gpu]) -> None:
        self.gpus = gpus
        self.changed = threading.Condition()
        self._contexts: dict[int, Context] = {}
        self._used = dict.fromkeys((gpu.id for gpu in gpus), 0)

    def allocate(self, gpu: str, size: int) -> Memory:
        self.sweep()
        [capacity] = [each.memory_bytes for each in self.gpus if each.id == gpu]
        if size > (free := capacity - self._used[gpu]):
            raise GpuError(f"{gpu} is out of memory: {size:,} bytes are wanted and {free:,} are free")
        descriptor = os.memfd_create("fake-gpu")
        os.ftruncate(descriptor, size)
        self._used[gpu] += size
        return Memory(gpu, size, descriptor)

    def free(self, memory: Memory) -> None:
        os.close(memory.descriptor)
        self._used[memory.gpu] -= memory.size

    def open_context(self, pid: int) -> Context:
        self.sweep()
        if pid in self._contexts:
            raise GpuError(f"process {pid} already has a context")
        context = self._contexts[pid] = Context(os.pidfd_open(pid))
        threading.Thread(target=self._outlive, args=[context], daemon=True).start()
        return context

    def context(self, pid: int) -> Context:
        if pid not in self._contexts:
            raise GpuError(f"process {pid} has no context on this fake GPU")
        return self._contexts[pid]

    def users(self) -> list[int]:
        self.sweep()
        return list(self._contexts)

    def order(self, pid: int, *, parked: bool) -> None:
        context = self.context(pid)
        context.parked = parked
        context.ordered += 1
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(context.pidfd, DOORBELL)

    def order_and_wait(self, pids: list[int], timeout: float, *, parked: bool) -> None:
        contexts = {pid: self.context(pid) for pid in pids}
        for pid in pids:
            self.order(pid, parked=parked)

        def late() -> list[int]:
            return [pid for pid, context in contexts.items() if context.obeyed != context.ordered]

        def settled() -> bool:
            if ended := [pid for pid in late() if pid not in self._contexts]:
                raise GpuError(f"process {ended[0]} has ended")
            return not late()

        if not self.changed.wait_for(settled, timeout):
            raise GpuError(f"process {late()[0]} did not answer the fake GPU within {timeout:g} s")

    def status(self) -> Message:
        users = self.users()
        return {
            "gpus": [[gpu.id, gpu.model, gpu.memory_bytes] for gpu in self.gpus],
            "used": dict(self._used),
            "users": users,
            "parked": [pid for pid in users if self._contexts[pid].parked],
        }

    def sweep(self) -> None:
        """Also before each answer that depends on it, so that none lags behind a process's end."""
        for pid, context in list(self._contexts.items()):
            if context.ended:
                del self._contexts[pid]
                for memory in context.buffers.values():
                    self.free(memory)
                self.changed.notify_all()

    def _outlive(self, context: Context) -> None:
        context.wait_for_end()
        with self.changed:
            self.sweep()
            os.close(context.pidfd)
