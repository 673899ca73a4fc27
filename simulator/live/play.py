"""A scenario played in real time on a real cluster, whose own controllers and scheduler do the work."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from gpuplane.api.device import GPU_DEVICE
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError
from gpuplane.tasks import TaskScope
from simulator.actors import Actors, for_each
from simulator.checker import Checker
from simulator.live.activity import Activity
from simulator.live.mirror import Mirror
from simulator.live.nodes import FakeNodes
from simulator.live.realtime import LagMeter
from simulator.recording.recorder import Recorder
from simulator.report import Report, WriteCounts, summarise
from simulator.run import Progress, logged_errors
from simulator.scenario.plan import Plan, PlannedNode
from simulator.world import MOST_WRITES_PER_OBJECT

# The checker is asked once the run's objects have been still for this long.
QUIET_SECONDS = 1.5
# Longer than a change of leader and the longest retry together.
STALL_SECONDS = 60.0
# How long the controller may be busy with other shards' devices alone.
QUEUEING_SECONDS = 1800.0


class Unsettled(Exception):
    def __init__(self, violations: list[str]) -> None:
        super().__init__(violations[0])
        self.violations = violations


class Play:
    """A step has settled when the checker finds nothing wrong, and failed when it does and nothing moves."""

    def __init__(
        self,
        client: Client,
        plan: Plan,
        actors: Actors,
        nodes: FakeNodes,
        *,
        selector: str,
        whole_pools: Collection[str],
    ) -> None:
        self.phase = "starting"
        self._plan = plan
        self._actors = actors
        self._nodes = nodes
        self._whole_pools = whole_pools
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        self._lag = LagMeter()
        self._recorder = Recorder(plan, origin=self._began)
        self._activity = Activity(client, plan, selector, whole_pools, self._recorder)
        self._mirror = Mirror(client, plan, selector)
        # Which GPUs are approved for automatic assignment is the cluster's setting, and unknown here.
        self._checker = Checker(self._mirror.storage, {})
        self._writes = WriteCounts({})
        self._converged = 0.0

    async def to_the_end(self, show: Callable[[Progress], None]) -> Report:
        """Whatever the cluster does wrong is a violation. Raises `ScenarioError`."""
        failures: dict[str, None] = {}
        found: list[str] = []
        with logged_errors(failures):
            try:
                async with TaskScope() as scope:
                    await self.set_up(scope, show)
                    await self.run_pods()
            except Unsettled as error:
                found = error.violations
            except ApiError as error:
                found = [f"the run stopped while {self.phase}: {error}"]
        return await self.report([*failures, *found])

    async def set_up(self, scope: TaskScope, show: Callable[[Progress], None]) -> None:
        """Up to assigned GPUs. The nodes run until the scope ends. Raises `Unsettled` or `ApiError`."""
        activity = self._activity
        scope.spawn(self._lag.run(lambda: show(self._progress())))
        for informer in activity.informers:
            scope.spawn(informer.run())
        self._enter("creating pools")
        await self._actors.create_pools()
        await self._mirror.copy_pools()

        async def start(node: PlannedNode) -> None:
            kubelet = await self._nodes.start(node, scope)
            self._checker.watch(kubelet)
            self._recorder.add_machine(kubelet.machine)

        self._enter("discovering GPUs")
        await for_each(self._plan.nodes, start)
        gpus = sum(node.gpus for node in self._plan.nodes)
        activity.touch()
        while activity.discovered < gpus:
            if self._stalled():
                found = f"{activity.discovered:,} of {gpus:,} GPUs have a GPUDevice"
                raise Unsettled([f"only {found}; check that gpuplane's controller runs, and its log"])
            await asyncio.sleep(0.1)
        self._enter("assigning GPUs")
        await self._actors.assign_gpus()
        await self._settle()
        self._converged = activity.changed_at - self._began
        others = activity.writes.total() - activity.writes[GPU_DEVICE.plural]
        self._writes.most_per_device = max(activity.device_writes.values(), default=0)
        self._writes.others_per_node = round(others / len(self._plan.nodes), 2)

    async def run_pods(self) -> None:
        """Until no Pod with a duration is left on a node."""
        self._enter("running Pods")
        await self._actors.submit_pods()
        await self._settle()
        activity = self._activity
        patience = max((pod.duration or 0 for pod in self._plan.pods), default=0) + STALL_SECONDS
        while activity.tally.finite_pods:
            while activity.tally.finite_pods:
                if self._loop.time() > activity.changed_at + patience:
                    raise Unsettled(["Pods are past their duration, and the cluster does not show it"])
                await asyncio.sleep(0.1)
            await self._settle()
        self._recorder.end_work()

    async def report(self, violations: list[str]) -> Report:
        if violations:
            with suppress(ApiError):
                await self._mirror.copy()
        self._writes.by_resource = dict(self._activity.writes.most_common())
        report = summarise(
            self._plan,
            self._mirror.storage,
            self._actors,
            violations=violations,
            peaks=self._activity.tally.peaks,
            writes=self._writes,
            converged_seconds=self._converged,
            virtual_seconds=self._loop.time() - self._began,
        )
        report.wall_seconds, report.lag_seconds = report.virtual_seconds, round(self._lag.worst, 3)
        self._recorder.add_figures(report, first_tries=self._actors.first_tries)
        report.history = self._recorder.history(self._mirror.storage, {})
        return report

    def _enter(self, phase: str) -> None:
        self.phase = phase
        self._recorder.enter(phase)

    def _progress(self) -> Progress:
        seen = self._activity
        seconds = self._loop.time() - self._began
        return Progress(
            self.phase, seconds, seen.discovered, seen.assigned, seen.pods_started, seen.writes.total()
        )

    def _stalled(self) -> bool:
        activity = self._activity
        limit = min(activity.stirred_at + STALL_SECONDS, activity.changed_at + QUEUEING_SECONDS)
        return self._loop.time() > limit

    def _missing(self) -> Iterator[str]:
        """The checker judges what is there, and so would pass a fleet that someone has deleted."""
        plan, tables = self._plan, self._mirror.storage.tables
        yield from (f"the Node {n.name} is gone" for n in plan.nodes if n.name not in tables["nodes"].records)
        for ref in (pool.ref for pool in plan.pools):
            if ref.key not in tables[ref.kind.plural].records:
                yield f"{ref} is gone"
        if (gone := self._actors.pods_created - len(tables["pods"].records)) > 0:
            yield f"{gone:,} of the run's Pods are gone"

    def _violations(self) -> list[str]:
        tables = self._mirror.storage.tables
        pools = (key.rpartition("/")[2] for t in ("gpupools", "clustergpupools") for key in tables[t].records)
        shared = {name for name in pools if name not in self._whole_pools}
        return [*self._missing(), *self._checker.violations(shared=shared)]

    async def _settle(self) -> None:
        activity = self._activity
        activity.touch()
        not_before = 0.0
        plan = self._plan
        objects = sum(1 + node.gpus for node in plan.nodes) + len(plan.pools) + len(plan.pods)
        while True:
            await asyncio.sleep(0.1)
            began, stalled = self._loop.time(), self._stalled()
            if (writes := activity.writes.total()) > MOST_WRITES_PER_OBJECT * objects:
                raise Unsettled([f"the cluster does not settle: {writes} writes to {objects} objects"])
            if began < max(activity.changed_at + QUIET_SECONDS, not_before):
                continue
            try:
                await self._mirror.copy()
            except ApiError as error:
                violations = [f"the cluster could not be read: {error}"]
            else:
                if activity.changed_at > began:
                    continue
                violations = self._violations()
            if not violations:
                return
            if stalled:
                raise Unsettled(violations)
            # A copy is the heaviest thing that a run asks of the server, so it gets a fifth of the time.
            not_before = self._loop.time() + max(1.0, 4 * (self._loop.time() - began))
