"""The time that things take on their way, so that requests overlap and caches trail as on a network."""

import asyncio
from typing import Any


class Lag:
    """Waits that begin within `together` seconds of each other end at once, on one timer.

    Besides the timers, that saves time by running like work back to back.
    """

    def __init__(self, seconds: float, *, together: float = 0) -> None:
        self._seconds = seconds
        self._together = together
        self._loop: asyncio.AbstractEventLoop | None = None
        self._open_until = 0.0
        self._waiters: list[asyncio.Future[Any]] = []

    def passed(self) -> asyncio.Future[None]:
        waiter = asyncio.get_running_loop().create_future()
        self.release(waiter)
        return waiter

    def release(self, waiter: asyncio.Future[None]) -> None:
        """Complete it after the lag, unless something else has by then."""
        loop = waiter.get_loop()
        if (now := loop.time()) > self._open_until or loop is not self._loop or not self._waiters:
            self._loop, self._open_until, self._waiters = loop, now + self._together, []
            loop.call_later(self._seconds, _complete, self._waiters)
        self._waiters.append(waiter)


def _complete(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
    waiters.clear()
