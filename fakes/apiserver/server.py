"""The in-memory API server, and the transport that connects a client to it."""

import random
from collections.abc import AsyncGenerator, Awaitable, Callable

import msgspec

from fakes.apiserver import dra
from fakes.apiserver.admission import Admission, User
from fakes.apiserver.lag import Lag
from fakes.apiserver.reads import Reads
from fakes.apiserver.storage import Storage
from fakes.apiserver.table import Table, Watcher
from fakes.apiserver.traffic import Traffic
from fakes.apiserver.writes import Writes, stored_record
from gpuplane.api.core import NAMESPACE
from gpuplane.clock import Clock
from gpuplane.kube.errors import ApiError, Unreachable, api_error
from gpuplane.kube.transport import RawEvent, Request

LATENCY_SECONDS = 0.002


class ApiServer:
    """It knows nothing of gpuplane: CRDs, policies and webhooks are created in it as in a real one."""

    def __init__(self, *, clock: Clock, rng: random.Random) -> None:
        self.storage = Storage(clock, on_admission_change=lambda: self.admission.reload())
        namespaces = self.storage.tables["namespaces"]
        self.admission: Admission = Admission(
            stored=self.storage.objects,
            namespace_labels=lambda name: (
                record.attributes if (record := namespaces.records.get(name)) else {}
            ),
        )
        # Told of each write as it arrives, whether or not it then succeeds.
        self.on_write: Callable[[User, Request], None] | None = None
        # By user name.
        self.traffic: dict[str, Traffic] = {}
        self.latency = Lag(LATENCY_SECONDS)
        self._reads = Reads(self.storage)
        self._writes = Writes(self.storage, self.admission, clock=clock, rng=rng)
        self.storage.put(namespaces, NAMESPACE.manifest("default", metadata={"uid": "default"}), None)

    def connect(self, user: User) -> "MemoryTransport":
        return MemoryTransport(self, user)

    def support_dra(self, support: dra.DraSupport) -> None:
        """As after a restart with other flags, but that open watches stay."""
        self._writes.dra_support = support
        self.storage.unserved = dra.GROUP if support is dra.DraSupport.NO_API else None

    def compact(self) -> None:
        """Forget all history, so that a watch that resumes from before now is Gone."""
        for table in self.storage.tables.values():
            table.compact(self.storage.version)

    def read(self, request: Request) -> bytes:
        table = self._table(request)
        return (
            stored_record(table, request).raw if request.verb == "get" else self._reads.page(table, request)
        )

    def write(self, user: User, request: Request) -> Awaitable[bytes]:
        table, verb = self._table(request), request.verb
        if self.on_write:
            self.on_write(user, request)
        if verb == "delete":
            return self._writes.delete(user, table, request)
        if verb != "create":
            return self._writes.change(user, table, request)
        if request.subresource == "binding" and table.resource.kind == "Pod":
            return self._writes.bind(table, request)
        return self._writes.create(user, table, request)

    def watch(
        self, request: Request, open_watchers: dict[Watcher, None], traffic: Traffic
    ) -> AsyncGenerator[list[RawEvent], None]:
        return self._reads.watch(self._table(request), request, open_watchers=open_watchers, traffic=traffic)

    def _table(self, request: Request) -> Table:
        table = self.storage.tables.get(request.kind.plural)
        if (
            table is None
            or table.resource.api_version != request.kind.api_version
            or table.resource.group == self.storage.unserved
        ):
            raise api_error(404, "NotFound", "the server could not find the requested resource")
        return table


class MemoryTransport:
    def __init__(self, server: ApiServer, user: User) -> None:
        self._server = server
        self._user = user
        self._connected = True
        self._failures: list[ApiError] = []
        self._watchers: dict[Watcher, None] = {}
        self._traffic = server.traffic.setdefault(user.name, Traffic())
        self._listed: tuple[int, ...] = ()

    def fail_next(self, error: ApiError) -> None:
        self._failures.append(error)

    def disconnect(self) -> None:
        self._connected = False
        while self._watchers:
            self._watchers.popitem()[0].wake()

    def reconnect(self) -> None:
        self._connected = True

    async def send(self, request: Request) -> bytes:
        await self._server.latency.passed()
        if self._failures or not self._connected:
            self._check_connection()
        if request.verb == "get":
            self._traffic.reads += 1
        elif request.verb == "list":
            self._count_list(request)
        else:
            self._traffic.writes += 1
            try:
                return await self._server.write(self._user, request)
            except msgspec.DecodeError as error:
                raise api_error(400, "BadRequest", str(error)) from error
        return self._server.read(request)

    async def stream(self, request: Request) -> AsyncGenerator[bytes, None]:
        yield await self.send(request)

    def watch(self, request: Request) -> AsyncGenerator[list[RawEvent], None]:
        self._check_connection()
        self._traffic.watches += 1
        return self._server.watch(request, self._watchers, self._traffic)

    def _count_list(self, request: Request) -> None:
        query = request.query
        if "continue" in query:
            return
        self._traffic.lists += 1
        # Only the hash is kept, as a fleet has some 50,000 of these.
        listed = hash(
            (request.kind.plural, request.namespace, query.get("labelSelector"), query.get("fieldSelector"))
        )
        if listed in self._listed:
            self._traffic.relists += 1
        else:
            self._listed += (listed,)

    def _check_connection(self) -> None:
        if not self._connected:
            raise Unreachable("the API server cannot be reached")
        if self._failures:
            raise self._failures.pop(0)
