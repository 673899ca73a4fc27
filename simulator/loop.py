"""An asyncio event loop whose clock is a SimPy environment.

It has no I/O and no threads. When nothing is ready, time jumps to the next timer, so an idle hour
costs nothing, and the order of events depends on the program alone.
"""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

import simpy

log = logging.getLogger(__name__)

T = TypeVar("T")

STEPS_PER_TICK = 2000


class Deadlock(Exception):
    """Every task waits, and no timer is left that could wake one."""


def run_virtually(main: Coroutine[Any, Any, T], *, tick: Callable[[], None] = lambda: None) -> T:
    """Run `main` to its end on a new loop. `tick` is called now and then, and must schedule nothing."""
    return _VirtualLoop()._drive(main, tick)  # type: ignore[abstract]  # It has no sockets or processes.


class _VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self) -> None:
        self._environment = simpy.Environment()
        self._now = 0.0
        self._ready: deque[asyncio.Handle] = deque()

    def _drive(self, main: Coroutine[Any, Any, T], tick: Callable[[], None]) -> T:
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(finalizer=self._close_generator)
        asyncio._set_running_loop(self)
        try:
            task: asyncio.Task[T] = self.create_task(main)
            ready, steps = self._ready, 0
            while ready or not task.done():
                if not ready:
                    self._advance()
                    continue
                handle = ready.popleft()
                if not handle._cancelled:
                    handle._run()
                steps += 1
                if steps == STEPS_PER_TICK:
                    steps = 0
                    tick()
            return task.result()
        finally:
            asyncio._set_running_loop(None)
            sys.set_asyncgen_hooks(*hooks)

    def _close_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        self.create_task(generator.aclose())

    def _advance(self) -> None:
        try:
            self._environment.step()
        except simpy.core.EmptySchedule:
            raise Deadlock(f"nothing can happen after {self._now:g} virtual seconds") from None
        self._now = self._environment.now

    def _fire(self, event: simpy.Event) -> None:
        self._ready.append(event.value)  # type: ignore[arg-type]

    def time(self) -> float:
        return self._now

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append(handle)
        return handle

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(self._now + delay, callback, args, self, context)
        simpy.Timeout(self._environment, max(delay, 0), handle).callbacks.append(self._fire)
        return handle

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        return self.call_later(when - self._now, callback, *args, context=context)

    def run_in_executor(  # type: ignore[override]
        self, executor: object, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        """Inline, but on a later turn of the loop, so that other tasks run meanwhile as beside a thread."""
        future: asyncio.Future[T] = self.create_future()

        def call() -> None:
            if not future.cancelled():
                try:
                    future.set_result(func(*args))
                except Exception as error:
                    future.set_exception(error)

        self.call_soon(call)
        return future

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        return asyncio.Task(coro, loop=self, **options)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        log.error("%s", context["message"], exc_info=context.get("exception"))

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return asyncio._get_running_loop() is self

    def is_closed(self) -> bool:
        return False

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        """SimPy cannot withdraw an event, so a cancelled timer is skipped when its time comes."""
