"""One controller replica: it stands by with no cache, and runs the controllers while it leads."""

import logging
from collections.abc import Callable
from typing import Any, Protocol

from gpuplane.api import names
from gpuplane.controllers.bootstrap import Bootstrap
from gpuplane.controllers.cache import Cache
from gpuplane.controllers.context import Context
from gpuplane.controllers.dra.controllers import DraControllers
from gpuplane.controllers.inventory import Inventory
from gpuplane.controllers.pool.membership import Membership
from gpuplane.controllers.pool.planner import Planner
from gpuplane.controllers.pool.status import PoolSummary
from gpuplane.controllers.settings import ControllerSettings
from gpuplane.controllers.usage import Usage
from gpuplane.kube.client import Client
from gpuplane.kube.events import EventRecorder
from gpuplane.kube.leader import LeaderElector
from gpuplane.kube.queue import WorkQueue
from gpuplane.tasks import TaskScope, run_together

log = logging.getLogger(__name__)


class BackendControllers(Protocol):
    """The reconcilers that one backend brings."""

    queues: list[WorkQueue[Any]]

    async def run(self) -> None:
        """Whatever else it does while this replica leads. The cache is in sync by then."""


BACKEND_CONTROLLERS: tuple[Callable[[Context], BackendControllers], ...] = (DraControllers,)


class Leadership:
    """All that a replica has only while it leads."""

    def __init__(self, client: Client, settings: ControllerSettings) -> None:
        self.cache = cache = Cache(client)
        context = Context(client, cache, EventRecorder(client, component="gpuplane-controller"), settings)
        planner = Planner(cache, settings)
        self._backends = [backend(context) for backend in BACKEND_CONTROLLERS]
        self.queues: list[WorkQueue[Any]] = [
            Inventory(context, planner).queue,
            Bootstrap(context).queue,
            Membership(context, planner).queue,
            PoolSummary(context).queue,
            Usage(context).queue,
            *(queue for backend in self._backends for queue in backend.queues),
        ]
        self._workers = settings.concurrency

    def unsynced(self) -> list[str]:
        return [informer.kind.plural for informer in self.cache.informers if not informer.synced]

    async def run(self) -> None:
        async with TaskScope() as scope:
            for informer in self.cache.informers:
                scope.spawn(informer.run())
            for informer in self.cache.informers:
                await informer.wait_synced()
            log.info("the cache holds %d devices; reconciling", len(self.cache.devices.values()))
            for backend in self._backends:
                scope.spawn(backend.run())
            await run_together(*(queue.run(self._workers) for queue in self.queues))


class Replica:
    def __init__(
        self, *, client: Client, settings: ControllerSettings, identity: str, namespace: str
    ) -> None:
        self.leadership: Leadership | None = None
        self._client = client
        self._settings = settings
        # The Lease is outside the rate limit: a backlog of writes must not cost the leadership.
        self._elector = LeaderElector(
            client,
            namespace=namespace,
            name=names.LEASE_NAME,
            identity=identity,
            lease_seconds=settings.lease_seconds,
        )

    def trouble(self) -> str | None:
        """Why it is not ready. A standby is ready if it could take over."""
        if self.leadership and (kinds := self.leadership.unsynced()):
            return f"leading, and still listing {', '.join(kinds)}"
        return self._elector.trouble

    async def run(self) -> None:
        """Until cancelled, or until it raises `LeadershipLost`."""
        await self._elector.run(self._lead)

    async def _lead(self) -> None:
        settings = self._settings
        self.leadership = Leadership(self._client.limited(settings.qps, settings.burst), settings)
        try:
            await self.leadership.run()
        finally:
            self.leadership = None


async def run_controller(
    *, client: Client, settings: ControllerSettings, identity: str, namespace: str = names.SYSTEM_NAMESPACE
) -> None:
    await Replica(client=client, settings=settings, identity=identity, namespace=namespace).run()
