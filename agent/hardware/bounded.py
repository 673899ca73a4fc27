"""The hardware as the event loop sees it: each call runs on a thread, and none is waited for without end."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from agent.hardware.interface import GpuHardware, Kernel, Partition, Survey
from agent.obstacle import Obstacle, not_responding, unforeseen
from gpuplane.api.device import Hardware
from gpuplane.api.node_state import Problem

log = logging.getLogger(__name__)

T = TypeVar("T")

# Above the slowest call that usually ends: starting a node's GPUs, or resetting one.
CALL_SECONDS = 60.0
# Each keeps a thread. With this many, it is the driver that hangs and not a GPU.
MOST_HUNG_CALLS = 3


class BoundedHardware:
    """A call that is given up on keeps its thread. The hardware leaves that GPU alone until it returns."""

    def __init__(self, hardware: GpuHardware, *, call_seconds: float = CALL_SECONDS) -> None:
        self._hardware = hardware
        self._seconds = call_seconds
        self._running: list[asyncio.Future[Any]] = []

    async def kernel(self) -> Kernel:
        return await asyncio.to_thread(self._hardware.kernel)

    async def survey(self, boot_id: str, known: Sequence[Hardware]) -> Survey:
        while True:
            hung = len(self._running)
            try:
                return await self._call("the driver", partial(self._hardware.survey, boot_id, known))
            except Obstacle as obstacle:
                # One that hung on a GPU is tried again, and then goes round it.
                if len(self._running) <= hung:
                    return Survey((await self.kernel()).boot_id, driver_problem=obstacle.problem)

    async def partition(self, uuid: str, mig_profile: str) -> tuple[Partition, ...]:
        return await self._call("the GPU", partial(self._hardware.partition, uuid, mig_profile))

    async def mig_devices(self, uuid: str) -> Collection[str]:
        return await self._call("the GPU", partial(self._hardware.mig_devices, uuid))

    async def restore(self, uuid: str, *, mig_enabled: bool) -> None:
        await self._call("the GPU", partial(self._hardware.restore, uuid, mig_enabled=mig_enabled))

    async def close(self) -> Problem | None:
        """Why it could not, if so. The library is never pulled from under a running call."""
        if self._running:
            return not_responding("the driver").problem
        try:
            await self._call("the driver", self._hardware.close)
        except Obstacle as obstacle:
            return obstacle.problem
        return None

    async def close_within(self, seconds: float) -> None:
        """For an agent that stops. What is left then goes with its process."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for running in list(self._running):
                    with suppress(Exception):
                        await asyncio.shield(running)
                await self.close()

    async def _call(self, subject: str, call: Callable[[], T]) -> T:
        if len(self._running) >= MOST_HUNG_CALLS:
            raise not_responding("the driver")
        loop = asyncio.get_running_loop()
        running, waiter = loop.run_in_executor(None, call), loop.create_future()
        self._running.append(running)

        def wake(_: object = None) -> None:
            if running.done():
                self._finished(running)
            if not waiter.done():
                waiter.set_result(None)

        running.add_done_callback(wake)
        timer = loop.call_later(self._seconds, wake)
        try:
            await waiter
            if not running.done():
                raise TimeoutError
            return running.result()
        except TimeoutError:
            raise not_responding(subject) from None
        except Obstacle:
            raise
        except Exception as error:
            log.exception("a call to %s failed", subject)
            raise unforeseen(error) from error
        finally:
            timer.cancel()
            if running.done():
                self._finished(running)

    def _finished(self, running: asyncio.Future[Any]) -> None:
        if running in self._running:
            self._running.remove(running)
            if not running.cancelled():
                running.exception()  # Nobody may be waiting for it any more.
