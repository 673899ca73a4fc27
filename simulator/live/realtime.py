"""The event loop of a fleet in real time."""

import asyncio
import resource
import signal
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import uvloop

from gpuplane.process.logs import log_loop_error

T = TypeVar("T")

# A kubelet's watch, an agent's two, one for a pool, and one that is idle between requests.
CONNECTIONS_PER_NODE = 5
TICK_SECONDS = 0.1


class _Inline(ThreadPoolExecutor):
    """The fake NVML never blocks, and the checker must not see a machine half changed by a thread."""

    def submit(self, call: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(call(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future


def run_in_real_time(work: Coroutine[Any, Any, T]) -> T:
    loop = uvloop.new_event_loop()
    loop.set_default_executor(_Inline())
    loop.set_exception_handler(log_loop_error)
    try:
        return loop.run_until_complete(work)
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


def stop_signals() -> list[signal.Signals]:
    """A hang-up too, but not under nohup."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def most_nodes() -> int:
    """Raises the limit on open files as far as it goes, for child processes too."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 1 << 20 if hard == resource.RLIM_INFINITY else hard
    while True:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return max(0, limit - 200) // CONNECTIONS_PER_NODE
        except ValueError:  # macOS has a ceiling below the limit that it states.
            limit //= 2


class LagMeter:
    """How late the loop's timers run, which is how far the fakes are behind the time that they pretend."""

    def __init__(self) -> None:
        # The loop's clock counts no finer than this.
        self.worst = 0.001

    async def run(self, on_tick: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            due = loop.time() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self.worst = max(self.worst, loop.time() - due)
            on_tick()
