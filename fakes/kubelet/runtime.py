"""Runs a Pod: each container occupies the GPUs that it was given, for as long as the Pod says."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from agent.engines.injection import VISIBLE_DEVICES
from agent.engines.plugin import AllocationRefused
from fakes.kubelet.claims import Holding
from fakes.kubelet.devices import Booking, DeviceManager, Grant
from fakes.nvml.machine import FakeGpu, Machine, Process
from gpuplane.api.core import Container, Pod
from gpuplane.api.pod_requests import whole_units
from gpuplane.tasks import forever

# Annotations on a Pod: how long its containers run (absent: for ever), and each ordinary init container.
RUN_SECONDS = "sim.gpu.deckhouse.io/run-seconds"
INIT_SECONDS = "sim.gpu.deckhouse.io/init-seconds"


class StartError(Exception):
    pass


# From a CDI name to the UUID of the GPU or MIG device that its spec gives, or "" if it gives none.
# None: no spec has that name.
ResolveCdi = Callable[[str], str | None]


def resolve_by_name(machine: Machine, name: str) -> str | None:
    """For a node without spec files: `vendor/class=driver`, `=<UUID>` or `=<UUID>_m<start>_<profile>`."""
    uuid, mig, place = name.partition("=")[2].partition("_m")
    if not mig:
        return "" if uuid == "driver" else uuid
    gpu = machine.find(uuid)
    for device in gpu.mig_devices() if isinstance(gpu, FakeGpu) else ():
        if place == f"{device.parent.start}_{device.parent.profile.name.replace('+', '_')}":
            return device.uuid
    return None


class RunningPod:
    def __init__(
        self,
        pod: Pod,
        machine: Machine,
        devices: DeviceManager,
        *,
        on_start: Callable[[], None],
        resolve_cdi: ResolveCdi,
        holding: Holding | None = None,
    ) -> None:
        self._holding = holding
        self._resolve_cdi = resolve_cdi
        self._pod = pod
        self._machine = machine
        self._devices = devices
        self._on_start = on_start
        # By container, from device plugins.
        self._grants: list[list[Grant]] = []
        # All that its containers were started with.
        self.given: list[Grant] = []
        # How many of the grants belong to containers that are running.
        self._in_use = 0
        self._started_at = 0.0

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Devices are allocated for all containers before any starts, and are kept until the Pod ends."""
        metadata, spec = self._pod.metadata, self._pod.spec
        booking = self._devices.bookings[metadata.uid] = Booking(metadata.namespace, metadata.name, [])
        try:
            self._grants = [
                *(
                    self._allocate(booking, c, init=c.restart_policy != "Always")
                    for c in spec.init_containers
                ),
                *(self._allocate(booking, c, init=False) for c in spec.containers),
            ]
            yield
        finally:
            del self._devices.bookings[metadata.uid]

    async def start(self, running: ExitStack) -> None:
        """Run the init containers in turn, and leave the sidecars and app containers in `running`."""
        spec = self._pod.spec
        for index, container in enumerate((*spec.init_containers, *spec.containers)):
            init = index < len(spec.init_containers) and container.restart_policy != "Always"
            claimed = self._holding.grants(container.name, init=init) if self._holding else []
            if init:
                with self._container(self._grants[index], claimed):
                    await self._run_for(self._seconds(INIT_SECONDS) or 0)
            else:
                running.enter_context(self._container(self._grants[index], claimed))
        self._started_at = asyncio.get_running_loop().time()

    async def finish(self) -> None:
        """Containers run on however long their kubelet takes to say that they have started."""
        seconds = self._seconds(RUN_SECONDS)
        ran = asyncio.get_running_loop().time() - self._started_at
        await self._run_for(seconds and max(0, seconds - ran))

    def _seconds(self, annotation: str) -> float | None:
        text = self._pod.metadata.annotations.get(annotation)
        if text is None:
            return None
        with suppress(ValueError):
            if (seconds := float(text)) >= 0:
                return seconds
        raise StartError(f"{annotation} must be a number of seconds, not {text!r}")

    async def _run_for(self, seconds: float | None) -> None:
        """A restarted kubelet spares only running containers: for the others it needs their plugin at once.

        A real plugin that is back within a moment sometimes wins that race. Here it never does.
        """
        if self._in_use == sum(map(len, self._grants)):
            await (forever() if seconds is None else asyncio.sleep(seconds))
            return
        restarted, uid = asyncio.Event(), self._pod.metadata.uid
        self._devices.readmissions[uid] = restarted.set
        try:
            async with asyncio.timeout(seconds):
                await restarted.wait()
        except TimeoutError:
            return
        finally:
            del self._devices.readmissions[uid]
        raise AllocationRefused("the kubelet has restarted, and has no healthy devices yet")

    def _allocate(self, booking: Booking, container: Container, *, init: bool) -> list[Grant]:
        """Like that of 1.34, it does so for a resource that a claim serves too."""
        return [
            self._devices.allocate(booking, resource, whole_units(quantity), init=init)
            for resource, quantity in (container.resources.limits or {}).items()
            if self._devices.manages(resource) and whole_units(quantity)
        ]

    def _visible(self, grant: Grant) -> list[str]:
        """Like a real runtime, it looks CDI names up as the container starts, and not when they are given."""
        if not grant.cdi_devices:
            return grant.envs.get(VISIBLE_DEVICES, "").split(",")
        uuids = []
        for name in grant.cdi_devices:
            if (uuid := self._resolve_cdi(name)) is None:
                raise StartError(f"unresolvable CDI device {name}")
            uuids.append(uuid)
        return list(filter(None, dict.fromkeys(uuids)))

    @contextmanager
    def _container(self, grants: list[Grant], claimed: list[Grant]) -> Iterator[None]:
        with ExitStack() as stack:
            for grant in (*grants, *claimed):
                self.given.append(grant)
                mounts = tuple((mount.container_path, mount.host_path) for mount in grant.mounts)
                process = Process(
                    self._pod.metadata.key, grant.resource, grant.ids, tuple(grant.envs.items()), mounts
                )
                for uuid in self._visible(grant):
                    device = self._machine.find(uuid)
                    if device is None:
                        raise StartError(f"unknown device {uuid!r}")
                    if isinstance(device, FakeGpu) and device.mig_enabled:
                        raise StartError(f"{uuid} is in MIG mode, and cannot be used whole")
                    device.processes.append(process)
                    stack.callback(_end, device.processes, process)
            self._on_start()
            self._in_use += len(grants)
            try:
                yield
            finally:
                self._in_use -= len(grants)


def _end(processes: list[Process], process: Process) -> None:
    if process in processes:  # A reboot ends them all.
        processes.remove(process)
