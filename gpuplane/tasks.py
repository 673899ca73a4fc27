"""Structured concurrency with a fixed order.

`asyncio.TaskGroup` keeps its tasks in a set, so it cancels them in an order that depends on memory
addresses. A replay from a seed needs the same order each time.
"""

import asyncio
from collections.abc import Coroutine
from types import TracebackType
from typing import Any, Self

Work = Coroutine[Any, Any, object]


class TaskScope:
    """Tasks that end with the `async with` block. The first one to fail ends the block with its error."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[object], None] = {}
        self._body: asyncio.Task[object] | None = None
        self._failure: BaseException | None = None
        self._emptied: asyncio.Future[None] | None = None

    async def __aenter__(self) -> Self:
        self._body = asyncio.current_task()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        body, self._body = self._body, None
        # `_finished` cancelled the body to get here; a further request came from outside.
        cancelled = body.uncancel() > 0 if body and self._failure else False
        for task in self._tasks:
            task.cancel()
        while self._tasks:
            self._emptied = asyncio.get_running_loop().create_future()
            try:
                await self._emptied
            except asyncio.CancelledError:
                cancelled = True
        if cancelled:
            raise asyncio.CancelledError
        if self._failure:
            raise self._failure

    def spawn(self, work: Work) -> asyncio.Task[object]:
        task = asyncio.get_running_loop().create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._finished)
        if self._body is None:
            task.cancel()
        return task

    def _finished(self, task: asyncio.Task[object]) -> None:
        del self._tasks[task]
        error = None if task.cancelled() else task.exception()
        if error and not self._failure:
            self._failure = error
            if self._body:
                self._body.cancel()
        if not self._tasks and self._emptied and not self._emptied.done():
            self._emptied.set_result(None)


async def run_together(*works: Work) -> None:
    """Wait for all of them. A failure or a cancellation stops the rest."""
    async with TaskScope() as scope:
        for task in [scope.spawn(work) for work in works]:
            await task


async def forever() -> None:
    await asyncio.get_running_loop().create_future()
