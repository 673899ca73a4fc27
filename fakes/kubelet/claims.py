"""The kubelet's DRA manager. To an agent it is a `DraLink` that calls its plugin directly."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from agent.engines.dra.link import ClaimRef, ClaimRefused, DraPlugin, PreparedDevice
from fakes.dra.kinds import CLAIM, ClaimingPod, PodClaimStatus
from fakes.kubelet.devices import REREGISTER_SECONDS, DeviceManager, Grant
from gpuplane.api import dra
from gpuplane.api.pod_requests import whole_units
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.errors import ApiError, NotFound
from gpuplane.tasks import TaskScope

# The real one waits for the Pod's next periodic sync, which is up to half as long again.
PREPARE_RETRY_SECONDS = 60.0
UNPREPARE_RETRY_SECONDS = 10.0
# How long the slices of a plugin that has gone stay.
WIPE_SECONDS = 30.0
# The reason of the real one's Event.
NOT_PREPARED = "FailedPrepareDynamicResources"


@dataclass(slots=True)
class Holding:
    """A Pod's claim, from the Pod's admission until the plugin has let it go."""

    pod: ClaimingPod
    status: PodClaimStatus
    admitted_at: float
    # Set from the first call of the plugin, whatever it answers.
    claim: ClaimRef | None = None
    # Its ids, once the kubelet has read the claim.
    allocated: Sequence[str] = ()
    prepared: Sequence[PreparedDevice] = ()
    prepared_at: float = 0
    # Deleted by force, or ended by someone else.
    abandoned: bool = False
    released: asyncio.Event = field(default_factory=asyncio.Event)

    def units(self) -> Counter[str]:
        """By resource."""
        spec, units = self.pod.spec, Counter[str]()
        limits = {c.name: c.resources.limits or {} for c in (*spec.init_containers, *spec.containers)}
        for mapping in self.status.request_mappings:
            units[mapping.resource_name] += whole_units(limits[mapping.container_name][mapping.resource_name])
        return units

    def grants(self, container: str, *, init: bool) -> list[Grant]:
        """An id is the pool of slices and the device, joined by a slash."""
        return [
            Grant(
                mapping.resource_name,
                tuple(f"{device.pool}/{device.device}" for device in devices),
                {},
                init,
                tuple(name for device in devices for name in device.cdi_devices),
            )
            for mapping in self.status.request_mappings
            if mapping.container_name == container
            and (devices := [device for device in self.prepared if device.request == mapping.request_name])
        ]


class ClaimManager:
    def __init__(self, node: str, devices: DeviceManager, *, client: Client, scope: TaskScope) -> None:
        # By Pod UID.
        self.holdings: dict[str, Holding] = {}
        # The agent's record, which outlasts a reboot.
        self.saved: bytes | None = None
        self.plugin: DraPlugin | None = None
        self.registered = False
        # Told +1 as it begins to wait out a delay after which it may write, and -1 at the end.
        self.on_delay: Callable[[int], None] | None = None
        self._node = node
        self._devices = devices
        self._client = client
        self._scope = scope
        # Only while it is stopped.
        self._restarted: asyncio.Event | None = None
        # Only then can there be slices. The many nodes without DRA are spared the look.
        self.had_plugin = False
        self._wiping: asyncio.Task[object] | None = None
        self._registering: asyncio.Task[object] | None = None

    async def open(self, plugin: DraPlugin) -> None:
        self.plugin, self.registered, self.had_plugin = plugin, False, True
        if not (self._restarted or self._registering):
            self._registering = self._scope.spawn(self._register(wipe=False))

    async def close(self, plugin: DraPlugin) -> None:
        if self.plugin is plugin:
            self.plugin, self.registered = None, False
            if not (self._restarted or self._wiping):
                self._wiping = self._scope.spawn(self._wipe_in_time())

    async def pods(self) -> Collection[str]:
        self._require_answer()
        admitted = [f"{booking.namespace}/{booking.pod}" for booking in self._devices.admitted()]
        return {*admitted, *(holding.pod.metadata.key for holding in self._listed())}

    async def lists_claims(self) -> bool:
        self._require_answer()
        return any(
            holding.grants(container.name, init=False)
            for holding in self._listed()
            for container in holding.pod.spec.containers
        )

    async def load(self) -> bytes | None:
        return self.saved

    async def save(self, content: bytes) -> None:
        self.saved = content

    def stop(self) -> None:
        self._restarted = self._restarted or asyncio.Event()
        for task in filter(None, (self._wiping, self._registering)):
            task.cancel()
        self._wiping = self._registering = None
        if self.plugin and self.registered:
            self.registered = False
            self.plugin.set_registered(False)

    def start(self) -> None:
        """It deletes the node's slices. Pods that have started are not prepared again."""
        if self._restarted:
            self._restarted.set()
            self._restarted = None
        if self.had_plugin:
            self._registering = self._scope.spawn(self._register(wipe=True))

    def admit(self, pod: ClaimingPod) -> Holding | None:
        if status := pod.status.extended_resource_claim_status:
            self.holdings[pod.metadata.uid] = Holding(pod, status, asyncio.get_running_loop().time())
        return self.holdings.get(pod.metadata.uid)

    async def prepare(self, holding: Holding, *, on_failure: Callable[[str], Awaitable[None]]) -> None:
        """Tries for ever. `on_failure` is told of each new cause."""
        last = ""
        while True:
            try:
                holding.prepared = await self._prepare_once(holding)
                holding.prepared_at = asyncio.get_running_loop().time()
                return
            except (ClaimRefused, ApiError) as error:
                cause = str(error)
            if cause != last:
                await on_failure(last := cause)
            await self._delay(PREPARE_RETRY_SECONDS)

    def release(self, holding: Holding) -> None:
        """Once its containers have ended."""
        self._scope.spawn(self._unprepare(holding))

    def abandon(self, uid: str) -> None:
        if holding := self.holdings.get(uid):
            holding.abandoned = True

    async def wait_released(self, uid: str) -> None:
        """Until then a Pod neither ends nor goes, as its devices would be given to the next."""
        if holding := self.holdings.get(uid):
            await holding.released.wait()

    def _listed(self) -> list[Holding]:
        return [holding for holding in self.holdings.values() if not holding.abandoned]

    def _require_answer(self) -> None:
        if not self._devices.answering:
            raise ConnectionRefusedError("the PodResources socket does not answer")

    def _registered_plugin(self) -> DraPlugin:
        if not (self.plugin and self.registered):
            raise ClaimRefused(f"DRA driver {dra.DRIVER} is not registered")
        return self.plugin

    async def _prepare_once(self, holding: Holding) -> Sequence[PreparedDevice]:
        pod = holding.pod.metadata
        claim = await self._client.get(CLAIM, holding.status.resource_claim_name, pod.namespace)
        if not any(user.uid == pod.uid for user in claim.status.reserved_for):
            raise ClaimRefused(f"the Pod is not allowed to use ResourceClaim {claim.metadata.name}")
        holding.allocated = [f"{device.pool}/{device.device}" for device in claim.devices]
        plugin = self._registered_plugin()
        holding.claim = ClaimRef(pod.namespace, claim.metadata.name, claim.metadata.uid)
        with self._waiting():
            prepared = await plugin.prepare(holding.claim)
        if self._registered_plugin() is not plugin:
            raise ClaimRefused("the connection to the DRA driver broke")
        return prepared

    async def _unprepare(self, holding: Holding) -> None:
        while holding.claim:
            try:
                await self._registered_plugin().unprepare(holding.claim)
                break
            except ClaimRefused:
                await self._delay(UNPREPARE_RETRY_SECONDS)
        del self.holdings[holding.pod.metadata.uid]
        holding.released.set()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        tell = self.on_delay or (lambda _: None)
        tell(+1)
        try:
            yield
        finally:
            tell(-1)

    async def _delay(self, seconds: float) -> None:
        with self._waiting():
            await asyncio.sleep(seconds)
        while self._restarted:
            await self._restarted.wait()

    async def _register(self, *, wipe: bool) -> None:
        if wipe:
            self._wiping = self._scope.spawn(self._wipe(""))
            await asyncio.sleep(REREGISTER_SECONDS)
        self._registering = None
        if self.plugin:
            if self._wiping and not wipe:
                self._wiping.cancel()
                self._wiping = None
            self.registered = True
            self.plugin.set_registered(True)

    async def _wipe_in_time(self) -> None:
        await self._delay(WIPE_SECONDS)
        await self._wipe(f",spec.driver={dra.DRIVER}")

    async def _wipe(self, more_fields: str) -> None:
        scope = Scope(fields=f"spec.nodeName={self._node}{more_fields}")
        while True:
            try:
                for piece in await self._client.list(dra.RESOURCE_SLICE, scope):
                    with suppress(NotFound):
                        await self._client.delete(dra.RESOURCE_SLICE, piece.metadata.name)
                break
            except ApiError:
                await self._delay(REREGISTER_SECONDS)
        self._wiping = None
