"""An agent process that serves eight GPUs, and has nothing to do."""

import asyncio
import random
import tempfile
import time
from pathlib import Path

from benchmarks.cluster.threads import in_thread
from benchmarks.cluster.usage import cpu_seconds, peak_bytes
from benchmarks.figure import MIB, Figure
from fakes.kubelet.devices import DeviceManager
from fakes.kubelet.grpc_front import GrpcFront
from fakes.nvml.machine import slot_address
from gpuplane.api import names
from gpuplane.api.core import NODE
from gpuplane.api.device import GPU_DEVICE, DeviceState
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import CLUSTER_GPU_POOL
from gpuplane.kube.client import Client
from gpuplane.tasks import TaskScope
from simulator.live.installation import Installation
from testbed.waiting import eventually

NAME = "idle"
GPUS = 8
IDLE_SECONDS = 60
# As the chart has it probed and scraped.
PROBE_SECONDS = 10
SCRAPE_SECONDS = 30


async def measure(installation: Installation, client: Client) -> list[Figure]:
    await client.create(NODE, NODE.manifest(NAME))
    await client.create(
        CLUSTER_GPU_POOL, CLUSTER_GPU_POOL.manifest(NAME, spec={"resource": {"unit": "Card"}})
    )
    devices = [names.device_name(NAME, slot_address(slot)) for slot in range(GPUS)]

    async def all_are(state: DeviceState) -> bool:
        return [device.status.state for device in await client.list(GPU_DEVICE)] == [state] * GPUS

    with tempfile.TemporaryDirectory() as kubelet_dir:
        async with (
            TaskScope() as scope,
            GrpcFront(DeviceManager(scope, rng=random.Random(1), on_change=lambda: None), Path(kubelet_dir)),
        ):
            agent = installation.start_agent(
                NAME, "--hardware", f"fake:H100-80GB:{GPUS}", "--kubelet-dir", kubelet_dir
            )
            await eventually(lambda: all_are(DeviceState.READY))
            for name in devices:
                await client.patch(
                    GPU_DEVICE, name, {"metadata": {"annotations": {names.CLUSTER_ASSIGNMENT: NAME}}}
                )
            await eventually(lambda: all_are(DeviceState.ASSIGNED))
            pid = agent.program.process.pid
            before, began = cpu_seconds(pid), time.perf_counter()
            for second in range(0, IDLE_SECONDS, PROBE_SECONDS):
                await asyncio.sleep(PROBE_SECONDS)
                for path in ("/healthz", "/readyz", *(() if second % SCRAPE_SECONDS else ("/metrics",))):
                    assert (await in_thread(agent.get, path))[0] == 200
            share, peak = (cpu_seconds(pid) - before) / (time.perf_counter() - began), peak_bytes(pid)
            agent.program.kill()
    await client.delete(NODE, NAME)
    await client.delete(GPU_NODE_STATE, NAME)
    await client.delete(CLUSTER_GPU_POOL, NAME)
    for name in devices:
        await client.delete(GPU_DEVICE, name)
    return [
        Figure("Idle agent: peak MiB", peak / MIB, at_most=80),
        Figure("Idle agent: % of a core", share * 100, at_most=0.5),
    ]
