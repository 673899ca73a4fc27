"""One controller replica: it stands by with no cache, and runs the controllers while it leads."""

from gpuplane.api import names
from gpuplane.controllers.bootstrap import Bootstrap
from gpuplane.controllers.cache import Cache
from gpuplane.controllers.context import Context
from gpuplane.controllers.inventory import Inventory
from gpuplane.controllers.pool.membership import Membership
from gpuplane.controllers.pool.planner import Planner
from gpuplane.controllers.pool.status import PoolSummary
from gpuplane.controllers.settings import ControllerSettings
from gpuplane.controllers.usage import Usage
from gpuplane.kube.client import Client
from gpuplane.kube.events import EventRecorder
from gpuplane.kube.leader import LeaderElector
from gpuplane.tasks import TaskScope, run_together


async def run_controller(
    *, client: Client, settings: ControllerSettings, identity: str, namespace: str = names.SYSTEM_NAMESPACE
) -> None:
    """Runs until cancelled, or until it raises `LeadershipLost`."""
    # The Lease is outside the rate limit: a backlog of writes must not cost the leadership.
    elector = LeaderElector(
        client,
        namespace=namespace,
        name=names.LEASE_NAME,
        identity=identity,
        lease_seconds=settings.lease_seconds,
    )
    await elector.run(lambda: _lead(client.limited(settings.qps, settings.burst), settings))


async def _lead(client: Client, settings: ControllerSettings) -> None:
    cache = Cache(client)
    context = Context(client, cache, EventRecorder(client, component="gpuplane-controller"), settings)
    planner = Planner(cache, settings)
    controllers = (
        Inventory(context, planner),
        Bootstrap(context),
        Membership(context, planner),
        PoolSummary(context),
        Usage(context),
    )
    async with TaskScope() as scope:
        for informer in cache.informers:
            scope.spawn(informer.run())
        for informer in cache.informers:
            await informer.wait_synced()
        await run_together(*(controller.queue.run(settings.concurrency) for controller in controllers))
