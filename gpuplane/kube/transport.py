"""The seam between the client and an API server: requests in, JSON out."""

from collections.abc import AsyncGenerator
from typing import Any, Literal, Protocol

import msgspec

from gpuplane.api.meta import Kind

Verb = Literal["get", "list", "watch", "create", "update", "patch", "delete"]

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"

# An event's type (ADDED, MODIFIED, DELETED or BOOKMARK) and its object's JSON.
RawEvent = tuple[str, bytes | msgspec.Raw]


class Request(msgspec.Struct, frozen=True, gc=False):
    verb: Verb
    kind: Kind[Any]
    namespace: str = ""
    name: str = ""
    subresource: str = ""
    body: bytes = b""
    content_type: str = JSON
    query: dict[str, str] = msgspec.field(default_factory=dict)


class Transport(Protocol):
    """Every method raises `ApiError` for every failure, an ERROR event and a lost connection included."""

    async def send(self, request: Request) -> bytes: ...

    def stream(self, request: Request) -> AsyncGenerator[bytes, None]:
        """Like `send`, with the body in the pieces in which it arrives."""

    def watch(self, request: Request) -> AsyncGenerator[list[RawEvent], None]:
        """Events in the batches in which they arrive, until the server ends the watch."""
