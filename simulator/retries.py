"""How the people of a run get through an outage of the API server or the webhook."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import count
from typing import Any, TypeVar

from gpuplane.api.meta import Kind
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError
from gpuplane.kube.pacing import backoff
from gpuplane.tasks import TaskScope

T = TypeVar("T")

# As Kubernetes' Job controller backs off after a failed request.
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 60.0
# A task that takes longer than this no longer holds up the next.
STUCK_SECONDS = 1.0


def is_passing(error: ApiError) -> bool:
    """No answer, throttling, or a failure of the server or of a webhook behind it."""
    return error.code in (0, 429) or error.code >= 500


async def persist(request: Callable[[], Awaitable[T]], *, patience: float) -> T:
    """Raises the last error once `patience` seconds have passed."""
    loop = asyncio.get_running_loop()
    deadline, failures = loop.time() + patience, count(1)
    while True:
        try:
            return await request()
        except ApiError as error:
            if not is_passing(error) or loop.time() >= deadline:
                raise
            pause = backoff(next(failures), first=FIRST_PAUSE_SECONDS, most=LONGEST_PAUSE_SECONDS)
            pause = max(pause, error.retry_after or 0)
        await asyncio.sleep(pause)


async def create_once(
    client: Client, kind: Kind[Any], manifest: Mapping[str, Any], *, patience: float
) -> None:
    tries = count()

    async def create() -> None:
        again = next(tries) > 0
        try:
            await client.create(kind, manifest)
        except ApiError as error:
            # An earlier try may have landed with its answer lost. Admission comes before storage, so the
            # refusal of the twin need not be AlreadyExists.
            name, namespace = manifest["metadata"]["name"], manifest["metadata"].get("namespace", "")
            if not again or is_passing(error) or await client.find(kind, name, namespace) is None:
                raise

    await persist(create, patience=patience)


async def on_schedule(
    items: Iterable[tuple[float, T]], act: Callable[[T], Awaitable[object]], *, at_once: int
) -> None:
    """Acts on each item at its time on the loop's clock, in order. Stuck ones do not count to `at_once`."""
    loop = asyncio.get_running_loop()
    room = asyncio.Semaphore(at_once)
    unfinished, finished = 0, asyncio.Event()

    async def run(item: T) -> None:
        nonlocal unfinished
        stuck = False

        def step_aside() -> None:
            nonlocal stuck
            stuck = True
            room.release()

        timer = loop.call_later(STUCK_SECONDS, step_aside)
        try:
            await act(item)
        finally:
            timer.cancel()
        if not stuck:
            room.release()
        unfinished -= 1
        finished.set()

    async with TaskScope() as scope:
        for due, item in items:
            if due > loop.time():
                await asyncio.sleep(due - loop.time())
            await room.acquire()
            unfinished += 1
            scope.spawn(run(item))
        while unfinished:
            finished.clear()
            await finished.wait()
