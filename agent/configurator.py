"""Brings the node's GPUs, and what the kubelet is offered, to what the cluster wants."""

from collections.abc import Callable, Collection, Mapping
from itertools import groupby

from agent.assignments import Target, Wish
from agent.engines.injection import ALWAYS_BY_CDI, Injector
from agent.engines.interface import KUBELET_UNAVAILABLE, Engine, pool_tag
from agent.hardware.bounded import BoundedHardware
from agent.hardware.interface import EventKind, Gpu, HardwareEvent, Partition
from agent.health.ledger import Health
from agent.health.monitor import Monitor
from agent.holding import DRAINING, Holding
from agent.obstacle import Obstacle
from agent.occupancy import Occupancy
from agent.offers import Offers, Served
from gpuplane.api.node_state import BACKEND_CONFLICT, GpuReport, MigModeRecord, Offer, Problem, Report
from gpuplane.api.pool import Backend

# Only while something is wrong does the agent poll: soon for a Pod or the kubelet, less often for a repair.
DRAIN_POLL_SECONDS = 2.0
REPAIR_POLL_SECONDS = 15.0
AT_ONCE_SECONDS = 0.1

_WAITING_FOR_PODS = (DRAINING, BACKEND_CONFLICT)


class Configurator:
    """One GPU's trouble stays its own: it is recorded as an obstacle, and the pass goes on.

    Only a pass gives the kubelet anything. Taking away never waits for one, as a pass can be slow.
    """

    def __init__(
        self,
        hardware: BoundedHardware,
        monitor: Monitor,
        engines: Mapping[Backend, Engine],
        injector: Injector,
        *,
        wish_for: Callable[[Gpu], Wish],
        previous: Report,
        recorded_modes: Callable[[], Collection[MigModeRecord]],
    ) -> None:
        """`recorded_modes` gives those that the API server holds."""
        self._hardware = hardware
        self._monitor = monitor
        self._injector = injector
        self._wish_for = wish_for
        self._recorded_modes = recorded_modes
        self._offers = Offers(engines, monitor)
        self._original_modes = {record.uuid: record.enabled for record in previous.original_mig_modes}
        self._wishes: dict[str, Wish] = {}
        self._obstacles: dict[str, Problem] = {}
        self._occupancy = Occupancy(previous)
        self._mid_pass = False
        self._pass_due = False

    def hear(self, event: HardwareEvent) -> bool:
        """Whether a pass is due."""
        if event.kind is EventKind.MIG_CHANGE:
            served = self._offers.served.get(event.uuid)
            if served is None or served.shaken:
                return False  # Not ours, or polled already.
            served.unverified = True
        elif not self._monitor.hear(event):
            return False
        self._pass_due = True
        self._offers.narrow()
        return True

    def reconsider(self) -> None:
        """The cluster wants something else, and a pass will follow."""
        if self._mid_pass:
            self._pass_due = True
            self._withdraw()

    async def reconcile(self) -> float | None:
        """One pass. Returns the seconds until another is due."""
        self._mid_pass, self._pass_due = True, False
        if self._offers.served:
            self._withdraw()
        self._take_stock(await self._monitor.look())
        await self._drop_unusable()
        wishes, left, monitor = self._wishes, tuple(self._occupancy.leaving), self._monitor
        gpus = [*monitor.survey.gpus, *(Gpu(card, answers=False) for card in monitor.missing.values())]
        cordoned = tuple(
            gpu.hardware.uuid
            for gpu in gpus
            if (wishes.get(gpu.hardware.uuid) or self._wish_for(gpu)).cordoned
        )
        await self._offers.publish()

        hardware = None if monitor.released else self._hardware
        holding = Holding(self._offers.engines.values(), hardware, serving=self._offers.backends())
        obstacles: dict[str, Problem] = {}
        for batch in self._batches(wishes):
            ready = {}
            for gpu in batch:
                uuid = gpu.hardware.uuid
                try:
                    if served := await self._configure(gpu, wishes[uuid], holding):
                        ready[uuid] = served
                except Obstacle as obstacle:
                    obstacles[uuid] = obstacle.problem
            await self._hand_over(ready, obstacles, wishes)

        draining = [uuid for uuid, problem in obstacles.items() if problem.reason in _WAITING_FOR_PODS]
        if await self._occupancy.review(
            gpus, holding, self._health, left=left, cordoned=cordoned, draining=draining
        ):
            await self._hand_over({}, obstacles, wishes)
        self._mid_pass = False
        return self._next_pass()

    def report(self) -> Report:
        monitor, survey = self._monitor, self._monitor.survey
        missing = (self._report_on(Gpu(card)) for card in monitor.missing.values())
        return Report(
            boot_id=survey.boot_id,
            driver_version=survey.driver_version,
            driver_problem=survey.driver_problem,
            toolkit_problem=survey.toolkit_problem,
            unreadable=survey.unreadable,
            gpus=tuple(map(self._report_on, survey.gpus)),
            missing=tuple(gpu for gpu in missing if gpu.faults or gpu.holders or gpu.cordoned),
            driver_released=monitor.released,
            release_obstacle=monitor.release_obstacle,
            release_ended=monitor.release.ended,
            rechecks=monitor.rechecks,
            raised_faults=monitor.ledger.records(),
            original_mig_modes=tuple(
                MigModeRecord(*record) for record in sorted(self._original_modes.items())
            ),
        )

    def in_transition(self) -> bool:
        """Whether an answer from NVML, the API server or the kubelet is about to change the report."""
        return (
            self._mid_pass
            or self._pass_due
            or any(wish.loading for wish in self._wishes.values())
            or not all(map(self._offers.delivery, self._offers.served.values()))
        )

    def target_of(self, uuid: str) -> Target | None:
        return self._wishes[uuid].target if uuid in self._wishes else None

    def _health(self, gpu: Gpu) -> Health:
        target = self.target_of(gpu.hardware.uuid)
        return self._monitor.ledger.health(gpu, target.layout.resource.mig_profile if target else "")

    def _report_on(self, gpu: Gpu) -> GpuReport:
        uuid, health = gpu.hardware.uuid, self._health(gpu)
        target, served, obstacle = (
            self.target_of(uuid),
            self._offers.served.get(uuid),
            self._obstacles.get(uuid),
        )
        offer = self._offers.delivery(served) if served else None
        return GpuReport(
            gpu.hardware,
            health.failure,
            Offer(target.pool_uid, obstacle) if target and obstacle else offer,
            faults=health.faults,
            notice=health.notice,
            holders=self._occupancy.holders.get(uuid, ()),
            cordoned=uuid in self._occupancy.cordoned,
            unrestored=obstacle if not target and uuid in self._original_modes else None,
        )

    def _read_wishes(self) -> None:
        self._wishes = {gpu.hardware.uuid: self._wish_for(gpu) for gpu in self._monitor.survey.gpus}
        self._occupancy.leaving |= self._offers.follow(self._wishes)

    def _withdraw(self) -> None:
        self._read_wishes()
        self._offers.narrow()

    def _take_stock(self, doubtful: Collection[str]) -> None:
        self._read_wishes()
        monitor = self._monitor
        for gpu in monitor.survey.gpus:
            if served := self._offers.served.get(gpu.hardware.uuid):
                # The survey of a released driver is from before our own last changes.
                wrong_mode = gpu.mig_enabled != bool(served.target.layout.resource.mig_profile)
                upset = monitor.release.halts_pods or (
                    not monitor.released and (wrong_mode or not gpu.answers)
                )
                served.gpu = gpu
                served.shaken |= upset
                served.unverified |= gpu.hardware.uuid in doubtful

    async def _drop_unusable(self) -> None:
        """The pass then tries to serve such a GPU anew, and reports what stops that."""
        for uuid, served in list(self._offers.served.items()):
            layout = served.target.layout
            try:
                await self._offers.engines[layout.backend].require_usable(served.gpu, layout.resource)
            except Obstacle:
                self._offers.served.pop(uuid, None)
                self._occupancy.leaving[uuid] = None

    def _batches(self, wishes: Mapping[str, Wish]) -> list[list[Gpu]]:
        """The GPUs that need work, the quickest first, so that a slow change keeps no other from its pool."""

        def slowness(gpu: Gpu) -> int:
            target = wishes[gpu.hardware.uuid].target
            in_its_mode = target and gpu.mig_enabled == bool(target.layout.resource.mig_profile)
            return int(gpu.mig_enabled) if in_its_mode else 2

        due = [gpu for gpu in self._monitor.survey.gpus if self._needs_work(gpu, wishes[gpu.hardware.uuid])]
        return [list(batch) for _, batch in groupby(sorted(due, key=slowness), slowness)] or [[]]

    def _needs_work(self, gpu: Gpu, wish: Wish) -> bool:
        uuid, monitor = gpu.hardware.uuid, self._monitor
        if not wish.target:
            return gpu.answers and wish.released and uuid in self._original_modes
        served = self._offers.served.get(uuid)
        sound = served and not served.shaken and (monitor.released or not served.unverified)
        return gpu.answers and not sound and not monitor.survey.toolkit_problem

    async def _configure(self, gpu: Gpu, wish: Wish, holding: Holding) -> Served | None:
        uuid, release = gpu.hardware.uuid, self._monitor.release
        if release.cause and (self._monitor.released or release.halts_pods):
            raise Obstacle(release.cause.reason, release.cause.message)
        if wish.target:
            return await self._serve(gpu, wish.target, holding)
        await holding.require_free(gpu, unless_under=None, then="it gets its MIG mode back")
        if self._wishes[uuid] == wish:
            await self._hardware.restore(uuid, mig_enabled=self._original_modes[uuid])
            del self._original_modes[uuid]
        return None

    async def _serve(self, gpu: Gpu, target: Target, holding: Holding) -> Served | None:
        uuid, profile, backend = gpu.hardware.uuid, target.layout.resource.mig_profile, target.layout.backend
        if backend not in self._offers.engines:
            raise Obstacle("BackendUnavailable", f"this agent has no {backend} engine; use another pool")
        # One that is served has been nobody else's since it was found free.
        if uuid not in self._offers.served:
            await self._offers.engines[backend].require_usable(gpu, target.layout.resource)
            await holding.take_node(backend)
            await holding.require_free(gpu, unless_under=pool_tag(target.pool_uid), then="it joins")
        if self.target_of(uuid) != target:
            return None
        partitions: tuple[Partition, ...] = (Partition(uuid, minor=gpu.minor),)
        if profile or gpu.mig_enabled or uuid in self._original_modes:
            # The mode to give back is stored before it is changed, so that no crash can lose it.
            mode = MigModeRecord(uuid, self._original_modes.setdefault(uuid, gpu.mig_enabled))
            if mode not in self._recorded_modes():
                return None
            partitions = await self._hardware.partition(uuid, profile)
            if gpu.mig_enabled and not profile:
                self._pass_due = True  # Its count of ECC errors is validated only with MIG off.
                return None
        return Served(gpu, target, partitions)

    async def _hand_over(
        self, ready: dict[str, Served], obstacles: Mapping[str, Problem], wishes: Mapping[str, Wish]
    ) -> None:
        survey, served, problems = self._monitor.survey, self._offers.served | ready, {}
        if not (self._monitor.released or survey.driver_problem):
            layouts = {
                uuid: served[uuid].partitions if uuid in served else None
                for uuid, wish in wishes.items()
                if uuid in served or uuid in self._occupancy.leaving or not wish.released
            }
            by_cdi = [uuid for uuid, one in served.items() if one.target.layout.backend in ALWAYS_BY_CDI]
            problems = await self._injector.prepare(layouts, survey.driver_version, by_cdi)
        self._obstacles = {**problems, **obstacles}
        self._offers.served |= ready
        for uuid in ready:
            self._occupancy.leaving.pop(uuid, None)
        self._occupancy.leaving |= self._offers.follow(self._wishes)
        for uuid, one in self._offers.served.items():
            one.shaken |= uuid in self._obstacles
        await self._offers.publish()

    def _next_pass(self) -> float | None:
        survey, problems = self._monitor.survey, self._obstacles.values()
        if self._pass_due:
            return AT_ONCE_SECONDS
        passing = (*_WAITING_FOR_PODS, KUBELET_UNAVAILABLE)
        if self._monitor.release.cause or any(problem.reason in passing for problem in problems):
            return DRAIN_POLL_SECONDS
        broken = survey.driver_problem or survey.toolkit_problem or not survey.all_heard
        if broken or problems or self._occupancy.holders or any(gpu.fault for gpu in survey.gpus):
            return REPAIR_POLL_SECONDS
        return None
