"""A work queue: each key waits once, is worked on by one worker at a time, and backs off on failure."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Generic, TypeVar

from gpuplane.kube.errors import AlreadyExists, ApiError, Conflict, Invalid, NotFound, Unreachable
from gpuplane.kube.pacing import backoff
from gpuplane.tasks import run_together

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)

# Long enough for a watch to bring the change that caused a conflict.
FIRST_RETRY_SECONDS = 0.1
# Short enough that a cluster recovers soon after an outage ends.
LONGEST_RETRY_SECONDS = 20.0


async def attempt_all(steps: Iterable[Awaitable[object]]) -> None:
    """Take each step even if the server refused an earlier one, then raise the refusal.

    `steps` must be lazy, as those after a lost connection are never started.
    """
    failure: ApiError | None = None
    for step in steps:
        try:
            await step
        except Unreachable:
            raise
        except ApiError as error:
            # One that is worth a retry must not be hidden by one that is not.
            if failure is None or isinstance(failure, Invalid):
                failure = error
    if failure:
        raise failure


class WorkQueue(Generic[K]):
    def __init__(self, name: str, reconcile: Callable[[K], Awaitable[None]]) -> None:
        self.name = name
        self.successes = self.failures = 0
        self._reconcile = reconcile
        self._ready: deque[K] = deque()
        self._dirty: set[K] = set()
        self._active: set[K] = set()
        self._timers: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._failures: dict[K, int] = {}
        self._idle_workers: deque[asyncio.Future[None]] = deque()

    def add(self, key: K, *, after: float = 0) -> None:
        """Work on `key` in at most `after` seconds. Additions until then are merged into one."""
        if key in self._dirty:
            return
        timer = self._timers.get(key)
        if after:
            loop = asyncio.get_running_loop()
            due = loop.time() + after
            if timer and timer[0] <= due:
                return
            self._timers[key] = due, loop.call_at(due, self.add, key)
        else:
            self._timers.pop(key, None)
            self._dirty.add(key)
            if key not in self._active:
                self._push(key)
        if timer:
            timer[1].cancel()

    @property
    def depth(self) -> int:
        """Keys that are due, and wait for a worker."""
        return len(self._dirty)

    async def run(self, workers: int) -> None:
        try:
            await run_together(*(self._work() for _ in range(workers)))
        finally:
            for _, handle in self._timers.values():
                handle.cancel()
            self._timers.clear()

    def _push(self, key: K) -> None:
        self._ready.append(key)
        while self._idle_workers:
            worker = self._idle_workers.popleft()
            if not worker.done():
                worker.set_result(None)
                return

    async def _work(self) -> None:
        while True:
            while not self._ready:
                self._idle_workers.append(asyncio.get_running_loop().create_future())
                await self._idle_workers[-1]
            key = self._ready.popleft()
            self._dirty.remove(key)
            self._active.add(key)
            succeeded = await self._attempt(key)
            self._active.remove(key)
            if key in self._dirty:
                self._push(key)
            if succeeded:
                self.successes += 1
                self._failures.pop(key, None)
            else:
                self.failures += 1
                failures = self._failures[key] = self._failures.get(key, 0) + 1
                self.add(key, after=backoff(failures, first=FIRST_RETRY_SECONDS, most=LONGEST_RETRY_SECONDS))

    async def _attempt(self, key: K) -> bool:
        try:
            await self._reconcile(key)
        except (Conflict, AlreadyExists, NotFound) as error:
            log.debug("%s %s: the cache was behind: %s", self.name, key, error)
        except Invalid as error:
            log.error("%s %s: refused, and not retried until something changes: %s", self.name, key, error)
            return True
        except ApiError as error:
            log.warning("%s %s: %s", self.name, key, error)
        except Exception:
            log.exception("%s %s failed", self.name, key)
        else:
            return True
        return False
