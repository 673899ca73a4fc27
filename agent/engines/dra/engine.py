"""The DRA engine. On a node that has never had a DRA pool, it costs one look for its record."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from agent.engines.dra.allocations import Allocations
from agent.engines.dra.claims import WAIT_SECONDS, Claims
from agent.engines.dra.link import ClaimRef, ClaimRefused, DraLink, PreparedDevice
from agent.engines.dra.namesakes import Namesakes
from agent.engines.dra.publisher import Publisher
from agent.engines.dra.record import Found, Record
from agent.engines.dra.slices import Chunks, Slice, chunks_of, units_in
from agent.engines.dra.stock import Stock, Withdrawal
from agent.engines.dra.units import Unit, units_of
from agent.engines.interface import KUBELET_UNAVAILABLE, Holder, Serving
from agent.engines.plugin import Checkpoint
from agent.hardware.interface import Gpu
from agent.health.monitor import Monitor
from agent.obstacle import Obstacle
from gpuplane.api.node_state import Problem
from gpuplane.api.pool import Backend, PoolResource
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError, NotFound
from gpuplane.kube.pacing import backoff
from gpuplane.tasks import TaskScope

DRA_UNAVAILABLE = "DRAUnavailable"
MAY_BE_STARTING = "any Pod that is being scheduled"

# From when a unit has left the slices until a Pod that got it just before is bound and known to the kubelet.
GRACE_SECONDS = 5.0
# The longest that a pass waits for a lost record to be made anew.
RECOVERY_SECONDS = 2.0

_FIND_KUBELET = "check that it runs, and that --kubelet-dir is its root directory"


class DraEngine:
    def __init__(
        self,
        link: DraLink,
        client: Client,
        node: str,
        monitor: Monitor,
        *,
        checkpoint: Callable[[], Awaitable[Checkpoint]],
        scope: TaskScope,
        on_offered: Callable[[], None],
        on_release: Callable[[], None],
    ) -> None:
        """`on_release` is called when a GPU that takes no Pods may have lost a holder."""
        self._link = link
        self._client = client
        self._node = node
        self._scope = scope
        self._on_offered = on_offered
        self._on_release = on_release
        self._record = Record(link)
        self._stock = Stock(partial(_still_works, monitor))
        self._monitor = monitor
        allocations = Allocations(client, node, self._boot_id)
        self._claims = Claims(
            link, self._record, self._stock, allocations, boot_id=self._boot_id, on_conflict=self._sweep
        )
        self._namesakes = Namesakes(checkpoint, scope=scope, on_change=self._publish)
        self._found: Found | None = None
        # Whether the kubelet has said that it has no claim of ours either.
        self._known_unused = False
        # While claims may be missing from the record: why they have not been found yet.
        self._doubt: Problem | None = None
        self._recovered = asyncio.Event()
        self._publisher: Publisher | None = None
        self._sweeping: asyncio.Task[object] | None = None
        self._servings: tuple[Serving, ...] = ()
        self._chunks: dict[str, Chunks] = {}
        self._offered: dict[str, Serving] = {}
        self._registered = False
        self._trouble = ""

    async def require_usable(self, gpu: Gpu, resource: PoolResource) -> None:
        """Any GPU is. What the cluster or the kubelet lacks is a `hindrance`."""

    async def offer(self, servings: Sequence[Serving]) -> None:
        self.narrow(servings)
        await self._load()
        if self._servings:
            await self._namesakes.check()
            await self._open()

    def narrow(self, servings: Sequence[Serving]) -> None:
        if tuple(servings) == self._servings:
            return
        self._servings = tuple(servings)
        self._offered = {s.gpu_uuid: s for s in servings if self.has_offered(s)}
        units = units_of(self._node, servings)
        self._namesakes.follow([serving.resource_name for serving in servings])
        withdrawal, publisher = self._stock.update(units), self._publisher
        if withdrawal and publisher and publisher.may_have_listed:
            self._scope.spawn(self._see_out(withdrawal, publisher))
        else:
            self._stock.land(withdrawal)
        self._publish()
        self._claims.wake()

    def has_offered(self, serving: Serving) -> bool:
        """It stays so while a kubelet restarts, which is not worth a write for every GPU."""
        return self._offered.get(serving.gpu_uuid) == serving

    def hindrance(self, serving: Serving) -> Problem | None:
        if self._publisher and (error := self._publisher.trouble):
            return _api_problem("publish ResourceSlices", error)
        if self._trouble:
            return Problem(
                KUBELET_UNAVAILABLE,
                f"the kubelet takes no DRA plugin ({self._trouble}); check that it runs and is 1.34 or "
                "later, and that the agent has its plugins_registry directory",
            )
        return self._namesakes.problem(serving.resource_name)

    def serves(self, resource: str) -> bool:
        return resource in self._namesakes.resources

    async def holders(self) -> list[Holder]:
        await self._load()
        if self._publisher is None:
            await self._look_for_strays()
        if self._publisher is None:
            return []
        if doubt := await self._doubt_after(RECOVERY_SECONDS):
            raise Obstacle(doubt.reason, doubt.message)
        self._sweep()
        self._stock.forget_unless({grant.key for _, grant in self._record.grants()})
        named = [(grant.key, name) for entry, grant in self._claims.held() for name in entry.holders]
        held = {key for key, _ in named}
        named += [(key, MAY_BE_STARTING) for key in self._stock.in_flight() if key not in held]
        places = ((key.place, name) for key, name in named)
        return list(
            dict.fromkeys(Holder(p.gpu_uuid, p.pool_tag, name, p.start, Backend.DRA) for p, name in places)
        )

    async def close(self) -> None:
        if self._publisher:
            self._publisher.stop()
            await self._link.close(self)

    async def prepare(self, claim: ClaimRef) -> Sequence[PreparedDevice]:
        if doubt := await self._doubt_after(WAIT_SECONDS / 3):
            raise ClaimRefused(doubt.message)
        return await self._claims.prepare(claim)

    async def unprepare(self, claim: ClaimRef) -> None:
        entry = self._record.entries.get(claim.uid)
        await self._claims.unprepare(claim)
        served = self._stock.served
        if entry and not all(grant.key in served and served[grant.key].offered for grant in entry.grants):
            self._on_release()

    def set_registered(self, registered: bool, trouble: str = "") -> None:
        changed = trouble != self._trouble
        self._registered, self._trouble = registered, trouble
        self._publish()
        if changed:
            self._on_offered()

    def _boot_id(self) -> str:
        return self._monitor.survey.boot_id

    async def _load(self) -> None:
        if self._found is None:
            self._found = await self._record.load()
            if self._found is not Found.NOTHING:
                await self._open(lost=self._found is Found.DAMAGED)

    async def _look_for_strays(self) -> None:
        """With no record, only the kubelet can tell a node that never used DRA from one that lost it."""
        if not self._known_unused:
            try:
                self._known_unused = not await self._link.lists_claims()
            except OSError as error:
                raise Obstacle(KUBELET_UNAVAILABLE, _kubelet_problem(error).message) from error
            if not self._known_unused:
                await self._open(lost=True)

    async def _open(self, *, lost: bool = False) -> None:
        """For good: a kubelet lets no Pod end without the plugin, even one whose claim was refused."""
        if self._publisher is None:
            self._publisher = Publisher(
                self._client,
                self._node,
                scope=self._scope,
                boot_id=self._boot_id,
                on_found=self._inherit,
                on_round=self._on_round,
            )
            self._publish()
            if lost:
                self._doubt = Problem(DRA_UNAVAILABLE, "the agent is making its record of claims anew; wait")
            if self._found is not Found.INTACT:
                self._scope.spawn(self._recover())
            await self._link.open(self)

    def _publish(self) -> None:
        """A Pod that came before the kubelet has the plugin would wait a minute for its next try."""
        if self._publisher:
            free, served = self._namesakes.resources, self._stock.served.items()
            self._chunks = chunks_of({key: unit for key, unit in served if free[unit.serving.resource_name]})
            self._publisher.want(self._chunks, may_add=self._registered)

    def _on_round(self) -> None:
        if self._publisher and self._registered:
            stored = {pool for pool in self._chunks if self._publisher.has_stored(pool)}
            served = self._stock.served.items()
            self._offered |= {
                unit.serving.gpu_uuid: unit.serving for key, unit in served if key.pool in stored
            }
        self._on_offered()

    async def _doubt_after(self, seconds: float) -> Problem | None:
        """Why it is not known what an earlier agent left, if it is not known by then."""
        looked = self._publisher.looked if self._publisher and not self._known_unused else None
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if self._doubt:
                    await self._recovered.wait()
                if looked:
                    await looked.wait()
        if looked and not looked.is_set() and not self._doubt:
            return Problem(
                DRA_UNAVAILABLE, "the API server has not listed the node's ResourceSlices yet; wait"
            )
        return self._doubt

    def _inherit(self, slices: Iterable[Slice]) -> None:
        """Not once it has been said that nothing holds any GPU: another pool may have one by now."""
        if self._publisher and not self._known_unused and (units := units_in(slices, self._boot_id())):
            self._scope.spawn(self._see_out(self._stock.inherit(units), self._publisher))

    async def _recover(self) -> None:
        failures = 0
        while problem := await self._adopt(None):
            self._doubt = self._doubt and problem
            failures += 1
            await self._pause(failures)
        self._doubt = None
        self._recovered.set()

    async def _see_out(self, withdrawal: Withdrawal, publisher: Publisher) -> None:
        """Then only the claims that exist hold its units, such as that of a Pod that waits for a volume."""
        await publisher.unlisted(withdrawal)
        await asyncio.sleep(GRACE_SECONDS)
        failures = 0
        while withdrawal and await self._adopt(withdrawal):
            failures += 1
            await self._pause(failures)
        self._stock.land(withdrawal)
        if withdrawal:
            self._on_release()

    async def _adopt(self, only: Withdrawal | None) -> Problem | None:
        try:
            await self._claims.adopt(only)
        except ApiError as error:
            return _api_problem("read ResourceClaims", error)
        except OSError as error:
            return _kubelet_problem(error)
        return None

    async def _pause(self, failures: int) -> None:
        await asyncio.sleep(self._client.clock.jitter(backoff(failures, first=0.25, most=10)))

    def _sweep(self) -> None:
        async def sweep() -> None:
            if await self._claims.sweep():
                self._on_release()

        if self._record.entries and (self._sweeping is None or self._sweeping.done()):
            self._sweeping = self._scope.spawn(sweep())


def _still_works(monitor: Monitor, unit: Unit) -> bool:
    survey, uuid = monitor.survey, unit.serving.gpu_uuid
    gpu = next((gpu for gpu in survey.gpus if gpu.hardware.uuid == uuid), None)
    if gpu is None or not gpu.answers or survey.toolkit_problem or monitor.release.halts_pods:
        return False
    health = monitor.ledger.health(gpu, unit.partition.profile)
    return not health.failure and unit.partition.start not in health.failed_starts


def _api_problem(action: str, error: ApiError) -> Problem:
    if isinstance(error, NotFound):
        remedy = "DRA needs a cluster that serves resource.k8s.io/v1, as 1.34 does; or use another backend"
    elif error.code in (401, 403):
        remedy = "give it the role of this release's chart"
    else:
        remedy = "it keeps trying"
    return Problem(DRA_UNAVAILABLE, f"the agent cannot {action} ({error.message[:500]}); {remedy}")


def _kubelet_problem(error: OSError) -> Problem:
    return Problem(
        KUBELET_UNAVAILABLE, f"the kubelet does not say which GPUs are held ({error}); {_FIND_KUBELET}"
    )
