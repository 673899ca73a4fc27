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
        current = tuple(self._keys(new)) if new else ()
        for key in self._keys(old) if old else ():
            if key not in current and (bucket := self._buckets.get(key)):
                bucket.pop(name, None)
                if not bucket:
                    del self._buckets[key]
        if new:
            for key in current:
                self._buckets.setdefault(key, {})[name] = new


class Informer(Generic[T]):
    """Lists, then watches; watches again from the last version; lists again only when told `Gone`.

    With `from_server_cache`, lists are answered from the API server's memory, which may be a moment
    behind. That suits a large kind, as a paged list makes the server read all of it from etcd.
    `compact` is given each object before it is kept.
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

    def get(self, name: str, namespace: str = "") -> T | None:
        return self._objects.get(object_key(name, namespace))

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

    def remember(self, written: T) -> T:
        """Take in the answer to our own write, so that no reconcile acts on the state before it."""
        if int(written.metadata.resource_version) > self._version:
            self._store(written)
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
                await self._watch(int(clock.jitter(WATCH_SECONDS)))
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
                        self._store(obj)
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
                    obj = self._decode(raw) if event in ("ADDED", "MODIFIED") else None
                    metadata = (obj or _decode_metadata(raw)).metadata
                    self._version = int(metadata.resource_version)
                    if obj:
                        self._store(obj)
                    elif event == "DELETED":
                        self._forget(metadata.key, self._version)

    def _decode(self, raw: bytes | msgspec.Raw) -> T | None:
        try:
            return self.kind.decode(raw)
        except msgspec.ValidationError as error:
            # One object that we cannot read must not stop the cache for all the others.
            log.error("skipping %s %s: %s", self.kind.name, _decode_metadata(raw).metadata.key, error)
            return None

    def _store(self, new: T) -> None:
        name = new.metadata.key
        old = self._objects.get(name)
        if old and int(old.metadata.resource_version) >= int(new.metadata.resource_version):
            return
        if self._compact:
            self._compact(new)
        self._objects[name] = new
        self._changed(name, old, new)

    def _forget(self, name: str, as_of: int) -> None:
        old = self._objects.get(name)
        if old and int(old.metadata.resource_version) <= as_of:
            del self._objects[name]
            self._changed(name, old, None)

    def _changed(self, name: str, old: T | None, new: T | None) -> None:
        for index in self._indexes:
            index.update(name, old, new)
        for handler in self._handlers:
            handler(old, new)
