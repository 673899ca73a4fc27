"""An asyncio event loop whose clock is a SimPy environment.

It has no I/O and no threads. When nothing is ready, time jumps to the next timer, so an idle hour
costs nothing, and the order of events depends on the program alone.
"""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextvars import Context, copy_context
from functools import partial
from typing import Any, ClassVar, TypeVar

import msgspec
import simpy
from simpy.events import NORMAL, URGENT

log = logging.getLogger(__name__)

T = TypeVar("T")

STEPS_PER_TICK = 2000
# A timer that is due in a later stretch of this length waits outside SimPy's heap until then. A fleet has
# 50,000 for its watches, and most others are deadlines that get cancelled; all would slow every push and pop.
STRETCH_SECONDS = 4.0


class Deadlock(Exception):
    """Every task waits, and no timer is left that could wake one."""


def run_virtually(main: Coroutine[Any, Any, T], *, tick: Callable[[], None] = lambda: None) -> T:
    """Run `main` to its end on a new loop. `tick` is called now and then, and must schedule nothing."""
    return VirtualLoop().run(main, tick)  # type: ignore[abstract]  # It has no sockets or processes.


class _Call(msgspec.Struct):
    """In place of `asyncio.Handle`, which takes several times as long to make and run."""

    callback: Callable[..., object] | None
    args: tuple[Any, ...]
    context: Context
    # With these two it passes for a SimPy event, which spares making one for each timer.
    callbacks: tuple[Callable[["_Call"], None]] | None = None
    _ok: ClassVar[bool] = True

    def cancel(self) -> None:
        """SimPy cannot withdraw an event, so a cancelled timer is skipped when its time comes."""
        self.callback, self.args = None, ()


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self) -> None:
        self._environment = simpy.Environment()
        self._schedule: Callable[[Any, Any, float], None] = self._environment.schedule
        self._now = 0.0
        self._ready: deque[_Call] = deque()
        self._when_due = (self._ready.append,)
        self._distant: dict[float, list[tuple[float, _Call]]] = {}
        # asyncio calls both for every future, and these cost a fraction of a method.
        self.create_future = partial(asyncio.Future, loop=self)  # type: ignore[method-assign]
        self.get_debug = bool  # type: ignore[method-assign]

    def run(self, main: Coroutine[Any, Any, T], tick: Callable[[], None] = lambda: None) -> T:
        """Until `main` ends. Time then stands still for the other tasks, and the next call carries on."""
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(finalizer=self._close_generator)
        asyncio._set_running_loop(self)
        try:
            task: asyncio.Task[T] = self.create_task(main)
            try:
                self._run_until_done(task, tick)
            except Deadlock:
                # Or it would be destroyed at some later moment, and complain then.
                task.cancel()
                self._run_until_done(task, tick)
                raise
            return task.result()
        finally:
            asyncio._set_running_loop(None)
            sys.set_asyncgen_hooks(*hooks)

    def _run_until_done(self, task: asyncio.Task[Any], tick: Callable[[], None]) -> None:
        ready, environment, steps = self._ready, self._environment, 0
        while True:
            while ready:
                call = ready.popleft()
                if call.callback:
                    call.context.run(call.callback, *call.args)
                steps += 1
                if steps == STEPS_PER_TICK:
                    steps = 0
                    tick()
            if task.done():
                return
            try:
                environment.step()
            except simpy.core.EmptySchedule:
                raise Deadlock(f"nothing can happen after {self._now:g} virtual seconds") from None
            self._now = environment.now

    def _close_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        if self.is_running():
            self.create_task(generator.aclose())

    def time(self) -> float:
        return self._now

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> _Call:
        call = _Call(callback, args, copy_context() if context is None else context)
        self._ready.append(call)
        return call

    # For code that cannot know that there is no other thread.
    call_soon_threadsafe = call_soon  # type: ignore[assignment]

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> _Call:
        call = _Call(callback, args, copy_context() if context is None else context, self._when_due)
        when = self._now + delay
        start = when - when % STRETCH_SECONDS
        # A near timer joins the distant ones of its stretch, or it could overtake one that is due with it.
        if delay <= 0 or (delay < STRETCH_SECONDS and start not in self._distant):
            self._schedule(call, NORMAL, delay if delay > 0 else 0)
            return call
        if start not in self._distant:
            self._distant[start] = []
            opening = _Call(self._open_stretch, (start,), call.context, self._when_due)
            self._schedule(opening, URGENT, max(0, start - self._now))
        self._distant[start].append((when, call))
        return call

    def _open_stretch(self, start: float) -> None:
        for when, call in self._distant.pop(start):
            if call.callback:
                self._schedule(call, NORMAL, max(0, when - self._now))

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> _Call:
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

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        return asyncio.Task(coro, loop=self, **options)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        log.error("%s", context["message"], exc_info=context.get("exception"))

    def is_running(self) -> bool:
        return asyncio._get_running_loop() is self

    def is_closed(self) -> bool:
        return False
