"""One cluster, measured as it fills and once it is full. Exits 1 on a miss."""

import argparse
import asyncio
import gc
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Iterable

import psutil

from benchmarks.cluster import failover, idle_agent, latency, leader_cache, watches
from benchmarks.cluster.fleet import Fleet, plan_for
from benchmarks.cluster.threads import in_thread
from benchmarks.cluster.usage import cpu_seconds, peak_bytes
from benchmarks.figure import GIB, MIB, Figure, conclude
from gpuplane.api.device import DeviceState
from gpuplane.api.pool import GPU_POOL
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.tasks import TaskScope
from simulator.live.control_plane import WITHOUT_CONTROLLERS, control_plane
from simulator.live.installation import Installation, LocalPod
from simulator.live.realtime import most_nodes, run_in_real_time
from testbed.waiting import eventually

# Whole agents that stay while the fleet fills. Each makes every later write to a device dearer.
STAYING_AGENTS = 1000
# An agent's watches are a connection each: three, and one more on a node with two pools.
CONNECTIONS_PER_AGENT = 3.1
# For requests in flight, and the agents' idle connections.
SPARE_CONNECTIONS = 1500
# What an agent's watches take in this process and in the API server together, and what the rest needs.
BYTES_PER_AGENT = 1.5 * MIB
BYTES_PER_GPU = 100_000


def most_agents(gpus: int) -> int:
    most_nodes()
    by_files = (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_CONNECTIONS) / CONNECTIONS_PER_AGENT
    by_memory = (psutil.virtual_memory().available - gpus * BYTES_PER_GPU) / BYTES_PER_AGENT
    return max(1, int(min(gpus / 8, by_files, by_memory)))


class Benchmark:
    def __init__(self, installation: Installation, gpus: int, agents: int) -> None:
        self.figures: list[Figure] = []
        self._installation = installation
        self._gpus, self._agents = gpus, agents
        self._restarts = 0
        self._controller, self._webhook = installation.start_controller(), installation.start_webhook()
        self._controller.wait_ready()
        installation.wait_admitting()

    async def run(self) -> None:
        installation, plane = self._installation, self._installation.plane
        transport = plane.transport()
        client = Client(transport, clock=Clock())
        try:
            self._note(await idle_agent.measure(installation, client))
            async with TaskScope() as scope:
                fleet = Fleet(installation, client, plan_for(self._gpus, plane.folder), scope)
                await self._fill(fleet, client, scope)
                # The collector's pauses over this many agents would count as the cluster's.
                gc.freeze()
                self._note(await latency.measure(fleet))
                self._note(await failover.measure(installation, client, fleet, self._controller))
                self._note([Figure("This process, with the agents: peak GiB", peak_bytes(os.getpid()) / GIB)])
        finally:
            await transport.close()

    async def _fill(self, fleet: Fleet, client: Client, lasting: TaskScope) -> None:
        began = time.perf_counter()

        async def show_progress() -> None:
            while True:
                await asyncio.sleep(30)
                if self._controller.program.process.poll() is not None:
                    _say(f"the controller ended, and starts again:\n{self._controller.program.tail()}")
                    self._restarts += 1
                    self._controller.start()
                free = psutil.virtual_memory().available / GIB
                _say(
                    f"{time.perf_counter() - began:.0f} s: {fleet.states[DeviceState.ASSIGNED]:,} assigned, "
                    f"{len(fleet.staying):,} agents stay, {free:.1f} GiB free"
                )

        async def pools_are_true() -> bool:
            shown = [pool.status.capacity for pool in await client.list(GPU_POOL)]
            return sum(capacity.used for capacity in shown) == len(fleet.plan.pods)

        async with TaskScope() as scope:
            scope.spawn(show_progress())
            await fleet.converge(agents=min(STAYING_AGENTS, self._agents))
            minutes = (time.perf_counter() - began) / 60
            self._note(
                [
                    Figure("GPUs assigned", fleet.states[DeviceState.ASSIGNED], at_least=self._gpus),
                    Figure("Minutes from nothing until then", minutes),
                    Figure("Agents that stay", len(fleet.staying)),
                    Figure("Controller until then: cores", _cpu(self._controller) / 60 / minutes),
                ]
            )
            others = fleet.plan.nodes[: self._agents - len(fleet.staying)]
            await watches.open_watches(client, fleet, others, lasting)
            await fleet.create_pods()
            await eventually(pools_are_true, within=600)
        self._note([Figure("Restarts of the controller", self._restarts, at_most=0), *self._usage()])
        self._note(
            [
                Figure("Agents whose watches are open", self._agents),
                Figure("Watches open at the API server", await in_thread(self._open_watches)),
            ]
        )

    def _open_watches(self) -> float:
        metrics = self._installation.plane.run("kubectl", "get", "--raw", "/metrics").splitlines()
        watches = (m for m in metrics if m.startswith("apiserver_longrunning_requests") and '"WATCH"' in m)
        return sum(float(line.split()[-1]) for line in watches)

    def _usage(self) -> Iterable[Figure]:
        for name in ("kube-apiserver", "etcd", "controller", "webhook"):
            pid = self._installation.plane.programs[name].process.pid
            yield Figure(f"{name}, with the Pods too: CPU, s", cpu_seconds(pid))
            yield Figure(f"{name}: peak MiB", peak_bytes(pid) / MIB)

    def _note(self, figures: Iterable[Figure]) -> None:
        for figure in figures:
            _say(f"{figure.title}: {figure.value:,.2f}")
            self.figures.append(figure)


def _cpu(pod: LocalPod) -> float:
    return cpu_seconds(pod.program.process.pid)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=100_000, help="a multiple of 1,000")
    parser.add_argument("--agents", type=int, help="how many watch at the end; default: all that fit")
    parser.add_argument(
        "--keep", action="store_true", help="afterwards, keep the API server until interrupted"
    )
    options = parser.parse_args()
    if options.gpus < 1000 or options.gpus % 1000:
        parser.error("--gpus must be a multiple of 1,000")
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    gc.set_threshold(100_000, 10, 100)
    most = most_agents(options.gpus)
    with control_plane(flags=WITHOUT_CONTROLLERS) as plane:
        _say(f"the logs are in {plane.folder}")
        benchmark = Benchmark(Installation(plane), options.gpus, options.agents or most)
        try:
            run_in_real_time(benchmark.run())
            conclude([*benchmark.figures, *leader_cache.measure(plane.kubeconfig)])
        except Exception:
            logging.exception("the benchmark failed")
            sys.exit(1)
        finally:
            if options.keep:
                _say(f"the cluster stays up: {plane.kubeconfig}")
                signal.pause()


main()
