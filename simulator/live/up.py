"""`sim up`: a local cluster with the chart, our real processes, and a scenario's fake nodes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from fakes.scheduler import DEFAULT_NAME
from gpuplane.api import names
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError
from gpuplane.tasks import TaskScope, forever
from simulator.actors import Actors
from simulator.live.control_plane import ControlPlane
from simulator.live.installation import Installation, LocalPod
from simulator.live.nodes import FakeNodes
from simulator.live.play import Play
from simulator.live.programs import ProgramFailed
from simulator.report import Report
from simulator.run import Progress
from simulator.scenario.plan import Plan

log = logging.getLogger(__name__)

# As a kubelet would, but without its growing pause.
RESTART_SECONDS = 2.0


class LocalCluster:
    def __init__(self, plane: ControlPlane, plan: Plan, *, say: Callable[[str], None]) -> None:
        """Returns once everything but the fleet runs. Raises `ProgramFailed`."""
        present = {names.PRESENT_LABEL: "true"}
        self._plan = replace(plan, nodes=[node._replace(labels=present | node.labels) for node in plan.nodes])
        self._plane = plane
        say("installing the chart")
        settings: dict[str, Any] = msgspec.to_builtins(plan.document.scenario.settings)
        self._installation = Installation(plane, values={"settings": settings})
        say("starting the scheduler, the controller manager, and gpuplane's controller and webhook")
        plane.start_scheduler(list(filter(None, dict.fromkeys(_scheduler_names(plan)))))
        plane.start_controller_manager()
        self._pods = [self._installation.start_controller(), self._installation.start_webhook()]
        for pod in self._pods:
            pod.wait_ready()
        self._installation.wait_admitting()

    async def run(self, *, show: Callable[[Progress], None], on_ready: Callable[[], None]) -> None:
        """Until cancelled. Raises `ProgramFailed`, `Unsettled`, `ApiError` or `ScenarioError`."""
        async with self._playing() as (play, actors), TaskScope() as scope:
            scope.spawn(self._supervise())
            await play.set_up(scope, show)
            on_ready()
            # From here on the cluster is the user's, who may well delete a pool or stop the webhook.
            try:
                await actors.submit_pods()
            except ApiError as error:
                log.warning("submitting no more of the scenario's Pods: %s", error)
            await forever()

    async def play_through(self) -> Report:
        """The whole scenario, as `sim run` plays it on virtual time."""
        async with self._playing() as (play, _):
            return await play.to_the_end(lambda _: None)

    @asynccontextmanager
    async def _playing(self) -> AsyncIterator[tuple[Play, Actors]]:
        plan, transport = self._plan, self._plane.transport()
        client = Client(transport, clock=Clock())
        actors = Actors(client, plan)
        nodes = FakeNodes(client, agent_transport=partial(self._installation.agent_transport, client))
        whole_pools = {pool.ref.name for pool in plan.pools}
        try:
            yield Play(client, plan, actors, nodes, selector="", whole_pools=whole_pools), actors
        finally:
            await transport.close()

    async def _supervise(self) -> None:
        while True:
            await asyncio.sleep(RESTART_SECONDS)
            for pod in self._pods:
                _restart_if_ended(pod)
            for name, program in self._plane.programs.items():
                if name not in (pod.name for pod in self._pods):
                    program.check()


def _scheduler_names(plan: Plan) -> Iterator[str]:
    for pool in plan.pools:
        if (name := pool.spec.scheduling.scheduler_name) != DEFAULT_NAME:
            yield name


def _restart_if_ended(pod: LocalPod) -> None:
    try:
        pod.program.check()
    except ProgramFailed as ending:
        log.warning("starting it again: %s", ending)
        pod.start()
