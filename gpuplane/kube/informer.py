"""A cache of one kind that follows the API server, with indexes and change handlers."""

import asyncio
import logging
from collections.abc import Callable, Hashable, Iterable, KeysView, ValuesView
from contextlib import aclosing
from typing import Any, Generic, TypeVar

import msgspec

from gpuplane.api.meta import Kind, Object, object_key
from gpuplane.kube.client import EVERYTHING, Client, Scope
from gpuplane.kube.errors import ApiError, Gone
from gpuplane.kube.pacing import backoff

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Object)
K = TypeVar("K", bound=Hashable)

# Called with (None, new) for an addition and (old, None) for a deletion.
Handler = Callable[[T | None, T | None], None]

# Jittered up to double. Long, because a fleet has several watches per node, and the transport's
# idle deadline finds dead connections.
WATCH_SECONDS = 1800


class _Identity(msgspec.Struct, rename="camel", gc=False):
    """Less than `ObjectMeta`, whose timestamp is null in a bookmark before Kubernetes 1.34."""

    resource_version: str
    name: str = ""
    namespace: str = ""

    @property
    def key(self) -> str:
        return object_key(self.name, self.namespace)


class _Stub(msgspec.Struct, gc=False):
    metadata: _Identity


_decode_metadata = msgspec.json.Decoder(_Stub).decode


class Index(Generic[K, T]):
    """Objects by a value worked out from each. Iteration follows insertion, never hashes."""

    def __init__(self, keys: Callable[[T], Iterable[K]]) -> None:
        self._keys = keys
        self._buckets: dict[K, dict[str, T]] = {}

    def __getitem__(self, key: K) -> list[T]:
        bucket = self._buckets.get(key)
        return list(bucket.values()) if bucket else []

    def keys(self) -> KeysView[K]:
        return self._buckets.keys()

    def update(self, name: str, old: T | None, new: T | None) -> None:
        buckets = self._buckets
        current = tuple(self._keys(new)) if new else ()
        for key in self._keys(old) if old else ():
            if key not in current and (bucket := buckets.get(key)):
                bucket.pop(name, None)
                if not bucket:
                    del buckets[key]
        if new:
            for key in current:
                if key in buckets:
                    buckets[key][name] = new
                else:
                    buckets[key] = {name: new}


class Informer(Generic[T]):
    """Lists, then watches; watches again from the last version; lists again only when told `Gone`.

    With `from_server_cache`, lists are answered from the API server's memory, which may be a moment
    behind. That suits a large kind, as a paged list makes the server read all of it from etcd.
    `compact` is given each listed or watched object before it is kept.
    """

    def __init__(
        self,
        client: Client,
        kind: Kind[T],
        scope: Scope = EVERYTHING,
        *,
        from_server_cache: bool = False,
        compact: Callable[[T], None] | None = None,
    ) -> None:
        self.kind = kind
        self.synced = False
        self._client = client
        self._scope = scope
        self._from_server_cache = from_server_cache
        self._compact = compact
        self._objects: dict[str, T] = {}
        self._indexes: list[Index[Any, T]] = []
        self._handlers: list[Handler[T]] = []
        self._on_synced: list[Callable[[], None]] = []
        self._version = 0
        self._last_written = 0

    def get(self, name: str, namespace: str = "") -> T | None:
        return self._objects.get(object_key(name, namespace) if namespace else name)

    def values(self) -> ValuesView[T]:
        return self._objects.values()

    def index(self, keys: Callable[[T], Iterable[K]]) -> Index[K, T]:
        index = Index(keys)
        for name, obj in self._objects.items():
            index.update(name, None, obj)
        self._indexes.append(index)
        return index

    def on_change(self, handler: Handler[T]) -> None:
        """Handlers run in the order added, after the indexes are up to date, and must not block."""
        for obj in self._objects.values():
            handler(None, obj)
        self._handlers.append(handler)

    def on_synced(self, callback: Callable[[], None]) -> None:
        if self.synced:
            callback()
        else:
            self._on_synced.append(callback)

    async def wait_synced(self) -> None:
        synced = asyncio.Event()
        self.on_synced(synced.set)
        await synced.wait()

    def remember(self, written: T, *, unheard_by: Handler[T] | None = None) -> T:
        """Take in the answer to our own write, so that no reconcile acts on the state before it.

        `unheard_by` is the writer's own handler, if the write leaves it nothing more to do.
        """
        if (version := int(written.metadata.resource_version)) > self._version:
            self._last_written = version
            self._store(written, version, unheard_by)
        return written

    async def run(self) -> None:
        clock = self._client.clock
        loop = asyncio.get_running_loop()
        must_list = True
        failures = 0
        while True:
            started = loop.time()
            as_told = 0.0
            try:
                if must_list:
                    await self._list()
                    must_list = False
                seconds = int(clock.jitter(WATCH_SECONDS))
                await self._watch(seconds)
                if loop.time() - started > seconds - 1:
                    failures = 1
                    continue  # It ran its time, which is jittered already.
            except Gone:
                must_list = True
            except ApiError as error:
                log.warning("watching %s: %s", self.kind.plural, error)
                as_told = error.retry_after or 0.0
            # Any attempt that ends quickly counts as a failure, even a clean one, or we could spin.
            failures = 1 if loop.time() - started > 60 else failures + 1
            await asyncio.sleep(clock.jitter(max(as_told, backoff(failures, first=0.25, most=15))))

    async def _list(self) -> None:
        missing = dict.fromkeys(self._objects)
        if self._from_server_cache:
            pages = self._client.cached_pages(self.kind, self._scope, not_older_than=str(self._version))
        else:
            pages = self._client.pages(self.kind, self._scope)
        async with aclosing(pages):
            async for page in pages:
                for raw in page.items or ():
                    if obj := self._decode(raw):
                        missing.pop(obj.metadata.key, None)
                        self._take(obj)
        version = int(page.metadata.resource_version)
        for name in missing:
            self._forget(name, version)
        self._version = version
        self.synced = True
        while self._on_synced:
            self._on_synced.pop(0)()

    async def _watch(self, seconds: int) -> None:
        stream = self._client.watch(self.kind, self._scope, after=str(self._version), seconds=seconds)
        async with aclosing(stream):
            async for events in stream:
                for event, raw in events:
                    stores = event == "MODIFIED" or event == "ADDED"
                    # Most of a writer's events are the echoes of its writes, which it has already.
                    if not stores or self._version < self._last_written:
                        seen = _decode_metadata(raw).metadata
                        self._version = version = int(seen.resource_version)
                        if event == "DELETED":
                            self._forget(seen.key, version)
                        if not stores:
                            continue
                        held = self._objects.get(seen.key)
                        if held and int(held.metadata.resource_version) >= version:
                            continue
                    if obj := self._decode(raw):
                        self._version = self._take(obj)
                    else:
                        self._version = int(_decode_metadata(raw).metadata.resource_version)

    def _decode(self, raw: bytes | msgspec.Raw) -> T | None:
        try:
            return self.kind.decode(raw)
        except msgspec.ValidationError as error:
            # One object that we cannot read must not stop the cache for all the others.
            log.error("skipping %s %s: %s", self.kind.name, _decode_metadata(raw).metadata.key, error)
            return None

    def _take(self, read: T) -> int:
        if self._compact:
            self._compact(read)
        self._store(read, version := int(read.metadata.resource_version))
        return version

    def _store(self, new: T, version: int, unheard_by: Handler[T] | None = None) -> None:
        metadata = new.metadata
        name = metadata.key if metadata.namespace else metadata.name
        old = self._objects.get(name)
        if old is None or int(old.metadata.resource_version) < version:
            self._objects[name] = new
            self._changed(name, old, new, unheard_by)

    def _forget(self, name: str, as_of: int) -> None:
        old = self._objects.get(name)
        if old and int(old.metadata.resource_version) <= as_of:
            del self._objects[name]
            self._changed(name, old, None)

    def _changed(self, name: str, old: T | None, new: T | None, unheard_by: Handler[T] | None = None) -> None:
        for index in self._indexes:
            index.update(name, old, new)
        for handler in self._handlers:
            if unheard_by is None or handler != unheard_by:
                handler(old, new)
