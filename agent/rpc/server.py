"""A gRPC server on a Unix socket."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import grpc

from agent.rpc import methods

# How long a stopping server waits for callers to read what they were sent.
GRACE_SECONDS = 1.0


@asynccontextmanager
async def serving(
    socket: Path, behaviours: Mapping[methods.Method, Callable[..., Any]]
) -> AsyncIterator[None]:
    """Raises `OSError` if the socket cannot be bound."""
    server = grpc.aio.server(handlers=methods.handlers(behaviours))
    try:
        server.add_insecure_port(methods.address(socket))
    except RuntimeError as error:
        raise OSError(f"cannot listen on {socket}") from error
    try:
        await server.start()
        yield
    finally:
        await _stop(server)


async def _stop(server: grpc.aio.Server) -> None:
    """To the end, even if cancelled meanwhile: a server that is left half stopped keeps its socket."""
    stopping = asyncio.ensure_future(server.stop(GRACE_SECONDS))
    try:
        await asyncio.shield(stopping)
    finally:
        await stopping
