"""This machine's end of the verifying writer, `scribe`."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from testbed.guests.pair import Guest, GuestDown
from testbed.waiting import eventually

_SCRIBE = ("python", "-S", "-m", "testbed.guests.scribe")
# Longer than any pause that the driver may cause, on a loaded machine.
_PATIENCE = 240


class Writer:
    """One history of writes, which may go on in either guest. Two can share a volume in lanes 0 and 1."""

    def __init__(self, exchange: Path, lane: int = 0) -> None:
        self.journal = exchange / f"journal-{secrets.token_hex(4)}"
        self.journal.touch()
        self._lane = lane
        self._running: asyncio.Task[str] | None = None

    def flushed(self) -> int:
        return self.journal.read_bytes().count(b"\n")

    def gaps(self, since: int) -> list[float]:
        """The seconds between flushes, from the last one before `flushed` was `since`."""
        times = map(float, self.journal.read_bytes().split(b"\n")[since - 1 : -1])
        return [later - earlier for earlier, later in itertools.pairwise(times)]

    @asynccontextmanager
    async def writing(self, guest: Guest, device: Path, *, doomed: bool = False) -> AsyncIterator[None]:
        """Fails at any I/O error or wrong block. Only if it is `doomed` may its guest die meanwhile."""
        stop = self.journal.with_suffix(".stop")
        stop.unlink(missing_ok=True)
        self._running = asyncio.create_task(guest.run(*_SCRIBE, "write", device, self.journal, self._lane))
        try:
            await self.advance()
            yield
            stop.touch()
            with suppress(*([GuestDown] if doomed else [])):
                async with asyncio.timeout(_PATIENCE):
                    await self._running
        finally:
            self._running.cancel()
            await asyncio.wait([self._running])

    async def advance(self, writes: int = 10) -> None:
        """Return once that many more are flushed."""
        running, goal = self._running, self.flushed() + writes
        assert running
        await eventually(lambda: running.done() or self.flushed() >= goal, within=_PATIENCE)
        if running.done():
            raise AssertionError(f"the writer has ended: {running.result()}")

    async def check(self, guest: Guest, device: Path) -> None:
        """Fails unless each flushed write is there."""
        assert self.flushed()
        await guest.run(*_SCRIBE, "check", device, self.journal, self._lane)
