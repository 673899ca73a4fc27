"""Serves CSI on a Unix socket, with the rules that hold for every call."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from grpc import StatusCode

from agent.rpc import server
from agent.storage import errors
from agent.storage.csi.methods import METHODS
from agent.storage.host import HostError
from agent.storage.lun import errors as lun

log = logging.getLogger(__name__)

# The first that fits.
_CODES: tuple[tuple[type[Exception], StatusCode], ...] = (
    (errors.Invalid, StatusCode.INVALID_ARGUMENT),
    (errors.NotFound, StatusCode.NOT_FOUND),
    (errors.AlreadyExists, StatusCode.ALREADY_EXISTS),
    (errors.WrongState, StatusCode.FAILED_PRECONDITION),
    (errors.Pending, StatusCode.ABORTED),
    (errors.Exhausted, StatusCode.RESOURCE_EXHAUSTED),
    (errors.OutOfRange, StatusCode.OUT_OF_RANGE),
    (errors.Unavailable, StatusCode.UNAVAILABLE),
    (lun.NoSpace, StatusCode.RESOURCE_EXHAUSTED),
    (lun.RecordFull, StatusCode.RESOURCE_EXHAUSTED),
    (lun.HeldElsewhere, StatusCode.ABORTED),
    (lun.StillOpen, StatusCode.FAILED_PRECONDITION),
    (lun.Unusable, StatusCode.FAILED_PRECONDITION),
    (lun.LunError, StatusCode.INTERNAL),
    (HostError, StatusCode.INTERNAL),
    (TimeoutError, StatusCode.DEADLINE_EXCEEDED),
    (OSError, StatusCode.INTERNAL),
)

# For each call that changes something, the field that says what. One call at a time may work on each.
_SUBJECTS = {
    "create_volume": "name",
    "create_snapshot": "name",
    "delete_snapshot": "snapshot_id",
    "delete_volume": "volume_id",
    "controller_publish_volume": "volume_id",
    "controller_unpublish_volume": "volume_id",
    "controller_expand_volume": "volume_id",
    "node_stage_volume": "volume_id",
    "node_unstage_volume": "volume_id",
    "node_publish_volume": "volume_id",
    "node_unpublish_volume": "volume_id",
    "node_expand_volume": "volume_id",
}

# A status travels in HTTP/2 trailers, percent-encoded, and callers drop those of more than 8 KiB.
_MAX_MESSAGE_BYTES = 2000

_Behaviour = Callable[[Any], Awaitable[Any]]


@asynccontextmanager
async def serving(socket: Path, *services: object) -> AsyncIterator[None]:
    """A service has `async def create_volume(self, request)` and the like; the rest is UNIMPLEMENTED.

    A call that changes something runs to its end even if its caller gives up, so it needs a deadline of its
    own. Until then, another for the same volume is ABORTED.
    """
    calls = _Calls()
    behaviours = {
        method: partial(calls.answer, name, getattr(service, name))
        for service in services
        for name, method in METHODS.items()
        if hasattr(service, name)
    }
    try:
        async with server.serving(socket, behaviours):
            yield
    finally:
        await calls.cancel()


class _Calls:
    def __init__(self) -> None:
        self._running: dict[tuple[str, str], asyncio.Task[Any]] = {}

    async def answer(
        self, name: str, behaviour: _Behaviour, request: Any, context: grpc.aio.ServicerContext[Any, Any]
    ) -> Any:
        try:
            return await self._run(name, behaviour, request)
        except Exception as error:
            text = (str(error) or type(error).__name__).encode(errors="replace")[:_MAX_MESSAGE_BYTES]
            await context.abort(_code_of(error) or StatusCode.INTERNAL, text.decode(errors="ignore"))

    async def cancel(self) -> None:
        tasks = list(self._running.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, name: str, behaviour: _Behaviour, request: Any) -> Any:
        field = _SUBJECTS.get(name)
        if field is None or not (subject := getattr(request, field)):
            return await _logged(name, behaviour, request)
        # Volumes and snapshots have names of their own, and a node does not wait for the controller.
        key = name if field == "name" else METHODS[name].service, subject
        if key in self._running and not self._running[key].done():
            raise errors.Pending(f"another call for {subject!r} is still running")
        task = self._running[key] = asyncio.create_task(_logged(name, behaviour, request))
        task.add_done_callback(partial(self._ended, key))
        answer = await asyncio.shield(task)
        log.info("%s %r: done", METHODS[name].name, subject)
        return answer

    def _ended(self, key: tuple[str, str], task: asyncio.Task[Any]) -> None:
        if self._running.get(key) is task:
            del self._running[key]
        if not task.cancelled():
            # It has been logged, and its caller may be gone.
            task.exception()


async def _logged(name: str, behaviour: _Behaviour, request: Any) -> Any:
    try:
        return await behaviour(request)
    except Exception as error:
        log.warning("%s: %s", METHODS[name].name, error, exc_info=_code_of(error) is None)
        raise


def _code_of(error: Exception) -> StatusCode | None:
    return next((code for kind, code in _CODES if isinstance(error, kind)), None)
