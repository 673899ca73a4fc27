"""From an annotation to Assigned, on a settled cluster."""

import asyncio
import random
import statistics
import time

from benchmarks.cluster.fleet import Fleet, device_names
from benchmarks.figure import Figure
from gpuplane.api.device import DeviceState
from gpuplane.tasks import run_together
from simulator.actors import for_each

SAMPLES = 300
GAP_SECONDS = 0.25
SETTLE_SECONDS = 5


async def measure(fleet: Fleet) -> list[Figure]:
    """Each GPU joins a random pool, so its agent must fetch that pool, and may have to set up MIG."""
    rng = random.Random(1)
    candidates = [device for node in fleet.staying for device in device_names(node)]
    devices = rng.sample(candidates, min(SAMPLES, len(candidates)))
    seconds: list[float] = []

    async def release(device: str) -> None:
        await fleet.assign(device, None)
        await fleet.reaches(device, DeviceState.READY)

    async def join(index: int, device: str) -> None:
        await asyncio.sleep(index * GAP_SECONDS)
        began = time.perf_counter()
        await fleet.assign(device, rng.choice(fleet.plan.pools).ref)
        await fleet.reaches(device, DeviceState.ASSIGNED)
        seconds.append(time.perf_counter() - began)

    await for_each(devices, release)
    await asyncio.sleep(SETTLE_SECONDS)
    await run_together(*(join(*numbered) for numbered in enumerate(devices)))
    percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
    return [
        Figure("Annotation to Assigned: median, s", percentiles[49]),
        Figure("Annotation to Assigned: p99, s", percentiles[98], at_most=2),
    ]
