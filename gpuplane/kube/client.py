"""The one Kubernetes client. It speaks in types; its transport decides which server answers."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from gpuplane.api.meta import Kind, ObjectMeta
from gpuplane.clock import Clock
from gpuplane.kube.errors import ApiError, NotFound
from gpuplane.kube.lists import Page, decode_page, split_list
from gpuplane.kube.pacing import TokenBucket
from gpuplane.kube.transport import JSON_PATCH, MERGE_PATCH, RawEvent, Request, Transport

T = TypeVar("T")

PAGE_SIZE = 500
# After this many answers of "too many requests", the caller's own back-off takes over.
MAX_THROTTLED = 5

_encode = msgspec.json.Encoder().encode


class Scope(NamedTuple):
    """Which objects of a kind. The selectors are in the API's own syntax."""

    namespace: str = ""
    labels: str = ""
    fields: str = ""

    def query(self, **more: str) -> dict[str, str]:
        query = {"labelSelector": self.labels, "fieldSelector": self.fields, **more}
        return {key: value for key, value in query.items() if value}


EVERYTHING = Scope()


class Client:
    def __init__(self, transport: Transport, *, clock: Clock, limit: TokenBucket | None = None) -> None:
        self.clock = clock
        self._transport = transport
        self._limit = limit

    def limited(self, qps: float, burst: int) -> "Client":
        """A client on the same transport with a budget of its own."""
        return Client(self._transport, clock=self.clock, limit=TokenBucket(qps, burst))

    async def get(self, kind: Kind[T], name: str, namespace: str = "") -> T:
        return kind.decode(await self._send(Request("get", kind, namespace, name)))

    async def find(self, kind: Kind[T], name: str, namespace: str = "") -> T | None:
        try:
            return await self.get(kind, name, namespace)
        except NotFound:
            return None

    async def create(self, kind: Kind[T], manifest: Mapping[str, Any], *, dry_run: bool = False) -> T:
        metadata = manifest["metadata"]
        request = Request(
            "create",
            kind,
            metadata.get("namespace", ""),
            metadata.get("name", ""),
            body=_encode(manifest),
            query={"dryRun": "All"} if dry_run else {},
        )
        return kind.decode(await self._send(request))

    async def update(self, kind: Kind[T], manifest: Mapping[str, Any], *, subresource: str = "") -> T:
        metadata = manifest["metadata"]
        namespace = metadata.get("namespace", "")
        request = Request("update", kind, namespace, metadata["name"], subresource, _encode(manifest))
        return kind.decode(await self._send(request))

    async def patch(
        self,
        kind: Kind[T],
        name: str,
        patch: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        namespace: str = "",
        subresource: str = "",
    ) -> T:
        """A mapping is a merge patch, and a list is a JSON patch."""
        style = JSON_PATCH if isinstance(patch, list | tuple) else MERGE_PATCH
        request = Request("patch", kind, namespace, name, subresource, _encode(patch), style)
        return kind.decode(await self._send(request))

    async def patch_unchanged(
        self, kind: Kind[T], seen: ObjectMeta, patch: Mapping[str, Any], *, subresource: str = ""
    ) -> T:
        """A merge patch that raises `Conflict` if the object changed after it was `seen`."""
        metadata = {**patch.get("metadata", {}), "resourceVersion": seen.resource_version}
        return await self.patch(
            kind,
            seen.name,
            {**patch, "metadata": metadata},
            namespace=seen.namespace,
            subresource=subresource,
        )

    async def delete(
        self, kind: Kind[Any], name: str, namespace: str = "", *, uid: str = "", now: bool = False
    ) -> None:
        """`uid` spares a newer object of the same name; `now` skips a Pod's grace period."""
        options: dict[str, Any] = {"preconditions": {"uid": uid}} if uid else {}
        if now:
            options["gracePeriodSeconds"] = 0
        await self._send(Request("delete", kind, namespace, name, body=_encode(options)))

    async def delete_unchanged(self, kind: Kind[Any], seen: ObjectMeta) -> None:
        """Raises `Conflict` if the object changed after it was `seen`."""
        options = {"preconditions": {"resourceVersion": seen.resource_version}}
        await self._send(Request("delete", kind, seen.namespace, seen.name, body=_encode(options)))

    async def post(self, kind: Kind[Any], target: ObjectMeta, subresource: str, body: object) -> bytes:
        """An action on an object, such as a Pod's `binding`."""
        return await self._send(
            Request("create", kind, target.namespace, target.name, subresource, _encode(body))
        )

    async def pages(
        self, kind: Kind[Any], scope: Scope = EVERYTHING, *, size: int = PAGE_SIZE
    ) -> AsyncGenerator[Page, None]:
        """The current state, read from etcd."""
        query = scope.query(limit=str(size))
        while True:
            page = decode_page(await self._send(Request("list", kind, scope.namespace, query=query)))
            yield page
            if not page.metadata.next_page:
                return
            query = {**query, "continue": page.metadata.next_page}

    def cached_pages(
        self, kind: Kind[Any], scope: Scope = EVERYTHING, *, not_older_than: str
    ) -> AsyncGenerator[Page, None]:
        """The server's cache: one answer, cut up as it arrives. Only the last page has the version."""
        request = Request("list", kind, scope.namespace, query=scope.query(resourceVersion=not_older_than))
        return split_list(self._transport.stream(request))

    async def list(self, kind: Kind[T], scope: Scope = EVERYTHING) -> Sequence[T]:
        return [kind.decode(item) async for page in self.pages(kind, scope) for item in page.items or ()]

    def watch(
        self, kind: Kind[Any], scope: Scope = EVERYTHING, *, after: str, seconds: int
    ) -> AsyncGenerator[Sequence[RawEvent], None]:
        """Changes after a resource version, with bookmarks, for at most `seconds`."""
        query = scope.query(resourceVersion=after, timeoutSeconds=str(seconds), allowWatchBookmarks="true")
        return self._transport.watch(Request("watch", kind, scope.namespace, query=query))

    async def _send(self, request: Request) -> bytes:
        throttled = 0
        while True:
            if self._limit and (wait := self._limit.reserve()):
                await asyncio.sleep(wait)
            try:
                return await self._transport.send(request)
            except ApiError as error:
                if error.code != 429 or throttled == MAX_THROTTLED:
                    raise
                throttled += 1
                await asyncio.sleep(1.0 if error.retry_after is None else error.retry_after)
