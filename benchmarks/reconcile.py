"""What a change to one pool costs in a cluster of 10 pools and in one of 1,000. Exits 1 on a miss."""

import asyncio
import gc
import sys
import time
from contextlib import AsyncExitStack
from statistics import median

from benchmarks.figure import Figure, conclude
from fakes.nvml.machine import Machine, slot_address
from fakes.nvml.models import MODELS
from gpuplane.api import names
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.pool import CLUSTER_GPU_POOL
from gpuplane.controllers.settings import ControllerSettings
from simulator.actors import for_each
from simulator.loop import VirtualLoop
from simulator.world import World

FEW, MANY = 10, 1000
GPUS_PER_POOL = 8
# Few enough that no watch comes up for renewal, which is the fleet's work and not the pool's.
ROUNDS = 200
# Virtual time in which a change runs its course.
STEP_SECONDS = 2.0


class Cluster:
    """Each pool has a node of its own."""

    def __init__(self, pools: int) -> None:
        self._loop = VirtualLoop()  # type: ignore[abstract]
        self._stack = AsyncExitStack()
        self._world = self._loop.run(self._build(pools))

    def close(self) -> None:
        self._loop.run(self._stack.aclose())

    def cpu_seconds(self, round: int) -> float:
        began = time.process_time()
        self._loop.run(self._change(round % FEW, ("Spread", "BinPack")[round // FEW % 2]))
        return time.process_time() - began

    async def _build(self, pools: int) -> World:
        world = self._world = await self._stack.enter_async_context(
            World.running(seed=1, settings=ControllerSettings(qps=10_000))
        )

        async def add(number: int) -> None:
            spec = {"resource": {"unit": "Card"}}
            await world.admin.create(CLUSTER_GPU_POOL, CLUSTER_GPU_POOL.manifest(f"pool-{number}", spec=spec))
            await world.add_node(Machine(f"node-{number}", MODELS["H100-80GB"], GPUS_PER_POOL), {})

        await for_each(range(pools), add)
        await world.settle()
        slots = ((number, slot) for number in range(pools) for slot in range(GPUS_PER_POOL))
        await for_each(slots, lambda place: self._assign(*place, f"pool-{place[0]}"))
        await world.settle()
        return world

    async def _assign(self, node: int, slot: int, pool: str | None) -> None:
        patch = {"metadata": {"annotations": {names.CLUSTER_ASSIGNMENT: pool}}}
        await self._world.admin.patch(
            GPU_DEVICE, names.device_name(f"node-{node}", slot_address(slot)), patch
        )

    async def _change(self, number: int, strategy: str) -> None:
        """The pool's spec changes, and it loses a GPU and gets it back."""
        admin, name = self._world.admin, f"pool-{number}"
        await admin.patch(CLUSTER_GPU_POOL, name, {"spec": {"scheduling": {"strategy": strategy}}})
        for pool, total in ((None, GPUS_PER_POOL - 1), (name, GPUS_PER_POOL)):
            await self._assign(number, 0, pool)
            await asyncio.sleep(STEP_SECONDS)
            if (shown := (await admin.get(CLUSTER_GPU_POOL, name)).status.capacity.total) != total:
                raise RuntimeError(f"{name} has a total of {shown}, not {total}")


def figures() -> list[Figure]:
    print(f"changing one pool of {FEW}, and of {MANY:,}", file=sys.stderr)
    few, many = Cluster(FEW), Cluster(MANY)
    # As the controller's process does not hold the fakes, scanning them is no cost of its own.
    gc.freeze()
    rounds = [(few.cpu_seconds(round), many.cpu_seconds(round)) for round in range(ROUNDS)]
    few.close()
    many.close()
    return [
        Figure(f"One pool's reconcile at {FEW} pools: CPU ms", median(pair[0] for pair in rounds) * 1000),
        Figure(
            f"One pool's reconcile at {MANY:,} pools, against {FEW}",
            median(large / small for small, large in rounds),
            at_most=1.1,
        ),
    ]


if __name__ == "__main__":
    conclude(figures())
