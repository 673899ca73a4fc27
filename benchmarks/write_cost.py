"""What one write costs a real API server and its etcd."""

import asyncio
import time
from typing import Any, NamedTuple

import psutil
from msgspec.structs import replace

from agent.hardware.nvml import NvmlHardware
from fakes.nvml.library import FakeNvml
from fakes.nvml.machine import Machine
from fakes.nvml.models import MODELS
from gpuplane.api import names
from gpuplane.api.conditions import Finding, set_condition
from gpuplane.api.device import ASSIGNED, GPU_DEVICE, HEALTHY, DeviceStatus
from gpuplane.api.meta import Object
from gpuplane.api.pool import PoolRef
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.tasks import run_together
from simulator.live.control_plane import ControlPlane, control_plane
from testbed.waiting import install_crds

WARM_UP_DEVICES = 200
DEVICES = 2000
WRITES_PER_DEVICE = 5
PARALLEL = 16

_DEVICE = GPU_DEVICE.view(Object)


class WriteCost(NamedTuple):
    cpu_seconds: float
    wall_seconds: float


def measure() -> WriteCost:
    """A lower bound: the server has no watchers, webhooks or policies, and few objects."""
    with control_plane() as plane:
        return asyncio.run(_measure(plane))


async def _measure(plane: ControlPlane) -> WriteCost:
    transport = plane.transport()
    client = Client(transport, clock=Clock())
    processes = [psutil.Process(program.process.pid) for program in plane.programs.values()]

    def cpu() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    try:
        await install_crds(client)
        await _write_devices(client, range(WARM_UP_DEVICES))
        cpu_before, began = cpu(), time.perf_counter()
        await _write_devices(client, range(WARM_UP_DEVICES, WARM_UP_DEVICES + DEVICES))
        writes = DEVICES * WRITES_PER_DEVICE
        return WriteCost((cpu() - cpu_before) / writes, (time.perf_counter() - began) / writes)
    finally:
        await transport.close()


async def _write_devices(client: Client, numbers: range) -> None:
    """The five writes that take a GPUDevice to Assigned: the control plane's four, and the annotation."""
    ready, pending, assigned = _statuses(client.clock)
    remaining = iter(numbers)

    async def put(seen: Object, status: DeviceStatus) -> Object:
        metadata = {"resourceVersion": seen.metadata.resource_version}
        manifest = _DEVICE.manifest(seen.metadata.name, metadata=metadata, status=status)
        return await client.update(_DEVICE, manifest, subresource="status")

    async def worker() -> None:
        for number in remaining:
            name = f"device-{number}"
            labels: dict[str, Any] = {"labels": {names.NODE_LABEL: f"node-{number // 8}"}}
            await put(await client.create(_DEVICE, _DEVICE.manifest(name, metadata=labels)), ready)
            seen = await client.patch(
                _DEVICE, name, {"metadata": {"annotations": {names.ASSIGNMENT: "pool"}}}
            )
            await put(await put(seen, pending), assigned)

    await run_together(*(worker() for _ in range(PARALLEL)))


def _statuses(clock: Clock) -> list[DeviceStatus]:
    machine = Machine("node", MODELS["H100-80GB"], 1)
    hardware = NvmlHardware(FakeNvml(machine), machine).survey().gpus[0].hardware
    healthy = set_condition((), HEALTHY, Finding(True, "Validated"), 1, clock)
    inventory_id = names.inventory_id(machine.name, hardware.pci.address)
    ready = DeviceStatus(machine.name, inventory_id, managed=True, hardware=hardware, conditions=healthy)
    ref = PoolRef("pool", "tenant")
    members = (
        replace(
            ready,
            pool_ref=ref,
            last_pool_ref=ref,
            conditions=set_condition(healthy, ASSIGNED, finding, 1, clock),
        )
        for finding in (Finding(False, "AwaitingAgent"), Finding(True, "Offered"))
    )
    return [status.with_state() for status in (ready, *members)]
