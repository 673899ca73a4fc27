"""One run of a scenario, from an empty cluster to its report."""

import asyncio
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpuplane.api.core import POD
from gpuplane.api.device import GPU_DEVICE, DeviceState
from gpuplane.tasks import run_together
from simulator.actors import Actors, for_each
from simulator.expect import check_expect, judge
from simulator.faults.director import Director
from simulator.loop import run_virtually
from simulator.memory import MemoryTender
from simulator.recording.observer import Observer
from simulator.report import Report, WriteCounts, summarise
from simulator.scenario.plan import Plan
from simulator.scenario.source import ScenarioError
from simulator.world import NotSettling, World

# A run ends with this much idle time, in which nothing but the Lease may be written.
IDLE_SECONDS = 300.0


class Progress(NamedTuple):
    phase: str
    virtual_seconds: float
    discovered: int
    assigned: int
    pods_started: int
    writes: int


def run_plan(
    plan: Plan,
    *,
    on_progress: Callable[[Progress], None] | None = None,
    history: bool = False,
    memory: MemoryTender | None = None,
) -> Report:
    """Raises `ScenarioError` for bad faults or limits, or a pool that the API server refuses.

    Any other failure is a violation.

    `history` adds what the page draws to the report, and changes nothing else.
    """
    started = time.perf_counter()
    check_expect(plan)
    run = _Run(plan, history)

    def tick() -> None:
        if memory:
            memory.tend()
        if on_progress and (progress := run.progress()):
            on_progress(progress)

    with logged_errors(run.failures):
        result = run_virtually(run.execute(), tick=tick)
    judge(plan, result)
    result.wall_seconds = round(time.perf_counter() - started, 3)
    return result


@contextmanager
def logged_errors(failures: dict[str, None]) -> Iterator[None]:
    """A controller survives its own bug by logging it and retrying. A run must not pass over that."""

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            failures[f"{record.name} logged an error: {self.format(record)}"] = None

    handler = Collector(logging.ERROR)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


class _Run:
    _observer: Observer

    def __init__(self, plan: Plan, history: bool) -> None:
        self.failures: dict[str, None] = {}
        self._plan = plan
        self._history = history
        self._director = Director(plan)
        self._phase = "starting"
        self._world: World | None = None
        self._writes = WriteCounts({})
        self._converged_at = 0.0

    def progress(self) -> Progress | None:
        if self._world is None:
            return None
        tables = self._world.server.storage.tables
        devices, pods = tables[GPU_DEVICE.plural], tables[POD.plural]
        return Progress(
            self._phase,
            asyncio.get_running_loop().time(),
            len(devices.records),
            devices.count("status.state", DeviceState.ASSIGNED),
            len(pods.records) - pods.count("status.phase", "Pending"),
            self._world.ledger.other_than(),
        )

    async def execute(self) -> Report:
        result = actors = None
        try:
            async with World.running(
                seed=self._plan.seed,
                settings=self._plan.document.scenario.settings,
                wire=self._director.wire,
                controller=not self._director.has_replicas,
            ) as world:
                self._director.prepare(world)
                self._world, actors = world, Actors(world.admin, self._plan)
                self._observer = Observer(world, self._plan, history=self._history)
                await self._play(world, actors)
                self._phase = "checking"
                # Before the block ends, which stops the agents and Pods.
                result = self._report(world, actors, world.checker.violations())
        except ScenarioError:
            raise
        except Exception as error:
            if self._world is None or actors is None:
                raise
            cause = str(error) if isinstance(error, NotSettling) else f"a crash:\n{traceback.format_exc()}"
            self.failures[f"the run stopped while {self._phase}: {cause}"] = None
            result = self._report(self._world, actors, self._world.checker.seen())
        return result

    def _enter(self, phase: str) -> None:
        self._phase = phase
        self._observer.recorder.enter(phase)

    async def _play(self, world: World, actors: Actors) -> None:
        ledger, tally = world.ledger, self._observer.tally
        self._observer.start()

        self._enter("creating pools")
        await actors.create_pools()
        self._enter("discovering GPUs")
        await for_each(self._plan.nodes, lambda node: world.add_node(node.machine(), node.labels))
        await world.settle()
        self._enter("assigning GPUs")
        await actors.assign_gpus()
        await world.settle()
        self._converged_at = ledger.last_at
        self._writes.most_per_device = max(ledger.by_device.values(), default=0)
        self._writes.others_per_node = round(ledger.other_than("gpudevices", "leases") / len(world.nodes), 2)

        self._enter("running Pods")
        await run_together(actors.submit_pods(), self._director.play(world, actors))
        await world.settle()
        while tally.finite_pods:
            await tally.finite_pods_ended()
            await world.settle()

        self._enter("idling")
        self._observer.recorder.end_work()
        before = ledger.total
        await asyncio.sleep(IDLE_SECONDS)
        self._writes.when_settled = ledger.total - before
        if self._writes.when_settled:
            self.failures[
                f"the settled cluster made {self._writes.when_settled} writes besides Lease renewals"
            ] = None

    def _report(self, world: World, actors: Actors, found: list[str]) -> Report:
        self._writes.by_resource = dict(world.ledger.by_resource.most_common())
        report = summarise(
            self._plan,
            world.server.storage,
            actors,
            violations=[*self.failures, *found],
            peaks=self._observer.tally.peaks,
            writes=self._writes,
            converged_seconds=self._converged_at,
            virtual_seconds=asyncio.get_running_loop().time(),
            faults=self._director.results,
        )
        self._observer.complete(report, first_tries=actors.first_tries)
        return report
