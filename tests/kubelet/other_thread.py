"""An event loop in another thread, and ways to use what lives on it."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from functools import partial
from types import SimpleNamespace


class OtherThread:
    def __init__(self, loop):
        self._loop = loop

    @classmethod
    @asynccontextmanager
    async def running(cls):
        here = asyncio.get_running_loop()
        started = here.create_future()

        async def main():
            stop = asyncio.Event()
            here.call_soon_threadsafe(started.set_result, (asyncio.get_running_loop(), stop))
            await stop.wait()

        ended = here.run_in_executor(None, asyncio.run, main())
        loop, stop = await started
        try:
            yield cls(loop)
        finally:
            loop.call_soon_threadsafe(stop.set)
            await ended

    def call(self, coroutine):
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    @asynccontextmanager
    async def hosting(self, context):
        """Enters and leaves `context` there, in one task."""
        leave = asyncio.Event()

        async def values():
            async with context as value:
                yield value
                await leave.wait()

        async with aclosing(self._iterate(values)) as stream:
            value = await anext(stream)
            try:
                yield value
            finally:
                self._loop.call_soon_threadsafe(leave.set)
                await anext(stream, None)

    def transport(self, inner):
        return SimpleNamespace(
            send=lambda request: self.call(inner.send(request)),
            watch=partial(self._iterate, inner.watch),
            stream=partial(self._iterate, inner.stream),
        )

    async def _iterate(self, generate, *arguments):
        here, items, end = asyncio.get_running_loop(), asyncio.Queue(), object()

        async def pump():
            async with aclosing(generate(*arguments)) as source:
                async for item in source:
                    here.call_soon_threadsafe(items.put_nowait, item)

        pumping = self.call(pump())
        pumping.add_done_callback(lambda _: items.put_nowait(end))
        try:
            while (item := await items.get()) is not end:
                yield item
            await pumping
        finally:
            pumping.cancel()
