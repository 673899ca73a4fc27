"""Turns a burst of changes into one piece of work."""

import asyncio


class Debouncer:
    """No timer runs while nothing is due, so an idle agent never wakes."""

    def __init__(self, *, quiet: float, at_most: float) -> None:
        self._quiet = quiet
        self._at_most = at_most
        self._first: float | None = None
        self._last = 0.0
        self._waiter: asyncio.Future[None] | None = None

    def poke(self) -> None:
        self._last = asyncio.get_running_loop().time()
        if self._first is None:
            self._first = self._last
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, or_after: float | None = None) -> None:
        """Until pokes have paused for `quiet` seconds or gone on for `at_most`; with none, for `or_after`."""
        loop = asyncio.get_running_loop()
        if self._first is None:
            self._waiter = loop.create_future()
            timer = None if or_after is None else loop.call_later(or_after, self._wake)
            try:
                await self._waiter
            finally:
                if timer:
                    timer.cancel()
        while self._first is not None:
            remaining = min(self._last + self._quiet, self._first + self._at_most) - loop.time()
            if remaining > 0.001:
                await asyncio.sleep(remaining)
            else:
                self._first = None
