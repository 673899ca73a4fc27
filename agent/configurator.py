"""Brings the node's GPUs, and what the kubelet is offered, to what the cluster wants."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from agent.assignments import Target, Wish
from agent.engines.interface import KUBELET_UNAVAILABLE, Engine, Holder, Serving, pool_tag
from agent.hardware.interface import Gpu, GpuHardware, Partition, Survey
from agent.obstacle import Obstacle
from gpuplane.api.node_state import GpuReport, MigModeRecord, Offer, Problem, Report
from gpuplane.api.pool import Backend

# Only while something is wrong does the agent poll: soon for a Pod or the kubelet, less often for a repair.
DRAIN_POLL_SECONDS = 2.0
REPAIR_POLL_SECONDS = 15.0

_DRAINING = "Draining"


@dataclass(slots=True)
class _Served:
    uuid: str
    target: Target
    partitions: tuple[Partition, ...]
    # The recheck token that its partitions were last verified for.
    checked_for: str | None
    # It has been out of order, and may have lost its instances.
    shaken: bool = False


class Configurator:
    """One GPU's trouble stays its own: it is recorded as an obstacle, and the pass goes on."""

    def __init__(
        self,
        hardware: GpuHardware,
        engines: Mapping[Backend, Engine],
        original_modes: Collection[MigModeRecord],
    ) -> None:
        self._hardware = hardware
        self._engines = engines
        self._original_modes = {record.uuid: record.enabled for record in original_modes}
        self._survey = Survey()
        self._wishes: dict[str, Wish] = {}
        self._served: dict[str, _Served] = {}
        self._obstacles: dict[str, Problem] = {}
        self._holders: list[Holder] | Obstacle | None = None
        self._mid_pass = False

    async def reconcile(
        self, wish_for: Callable[[Gpu], Wish], recorded: Collection[MigModeRecord]
    ) -> float | None:
        """One pass. `recorded` is what the API server holds. Returns the seconds until another is due."""
        self._mid_pass = True
        survey = self._survey = await asyncio.to_thread(self._hardware.survey)
        self._wishes = {gpu.hardware.uuid: wish_for(gpu) for gpu in survey.gpus}
        usable = {gpu.hardware.uuid: gpu for gpu in survey.gpus if not gpu.fault}
        # Withdraw first. Only then is the list of a GPU's holders sure not to grow.
        self._review_served(usable)
        await self._offer()

        self._holders = None
        obstacles = {}
        for uuid, gpu in usable.items():
            try:
                await self._configure(gpu, self._wishes[uuid], recorded)
            except Obstacle as obstacle:
                obstacles[uuid] = obstacle.problem
        self._obstacles = obstacles
        self._review_served(usable)
        await self._offer()
        self._mid_pass = False

        if any(problem.reason in (_DRAINING, KUBELET_UNAVAILABLE) for problem in obstacles.values()):
            return DRAIN_POLL_SECONDS
        broken = survey.driver_problem or survey.toolkit_problem or survey.unreadable
        return REPAIR_POLL_SECONDS if broken or obstacles or len(usable) < len(survey.gpus) else None

    def report(self) -> Report:
        survey = self._survey
        return Report(
            boot_id=survey.boot_id,
            driver_version=survey.driver_version,
            driver_problem=survey.driver_problem,
            toolkit_problem=survey.toolkit_problem,
            unreadable=survey.unreadable,
            gpus=tuple(
                GpuReport(gpu.hardware, gpu.fault, self._outcome(gpu.hardware.uuid)) for gpu in survey.gpus
            ),
            original_mig_modes=tuple(
                MigModeRecord(*record) for record in sorted(self._original_modes.items())
            ),
        )

    def in_transition(self) -> bool:
        """Whether an answer from NVML, the API server or the kubelet is about to change the report."""
        return (
            self._mid_pass
            or any(wish.loading for wish in self._wishes.values())
            or not all(map(self._delivery, self._served.values()))
        )

    def target_of(self, uuid: str) -> Target | None:
        return self._wishes.get(uuid, Wish()).target

    def _outcome(self, uuid: str) -> Offer | None:
        target, served = self._wishes[uuid].target, self._served.get(uuid)
        if target and uuid in self._obstacles:
            return Offer(target.pool_uid, self._obstacles[uuid])
        return self._delivery(served) if served else None

    def _delivery(self, served: _Served) -> Offer | None:
        """None while the kubelet is about to be told."""
        target, serving = served.target, self._serving(served)
        engine = self._engines[target.layout.backend]
        if hindrance := engine.hindrance(serving):
            return Offer(target.pool_uid, hindrance)
        return Offer(target.pool_uid, cordoned=target.cordoned) if engine.has_offered(serving) else None

    def _serving(self, served: _Served) -> Serving:
        target = served.target
        healthy = not (served.shaken or target.cordoned or self._survey.toolkit_problem)
        slices = target.layout.resource.slices_per_unit
        return Serving(served.uuid, target.pool_uid, target.resource_name, served.partitions, slices, healthy)

    def _review_served(self, usable: Mapping[str, Gpu]) -> None:
        for uuid, served in list(self._served.items()):
            target = self.target_of(uuid)
            if target is None or target.pool_uid != served.target.pool_uid:
                del self._served[uuid]
            else:
                served.target = target
                served.shaken |= uuid not in usable or uuid in self._obstacles

    async def _offer(self) -> None:
        served = [served for _, served in sorted(self._served.items())]
        for backend, engine in self._engines.items():
            await engine.offer([self._serving(s) for s in served if s.target.layout.backend is backend])

    async def _configure(self, gpu: Gpu, wish: Wish, recorded: Collection[MigModeRecord]) -> None:
        uuid = gpu.hardware.uuid
        if wish.target:
            served = self._served.get(uuid)
            current = served and not served.shaken and served.checked_for == wish.target.recheck
            if not current and not self._survey.toolkit_problem:
                await self._serve(gpu, wish.target, recorded)
        elif wish.released and uuid in self._original_modes:
            await self._require_free(gpu, unless_under=None)
            await asyncio.to_thread(self._hardware.restore, uuid, mig_enabled=self._original_modes[uuid])
            del self._original_modes[uuid]

    async def _serve(self, gpu: Gpu, target: Target, recorded: Collection[MigModeRecord]) -> None:
        uuid, profile, backend = gpu.hardware.uuid, target.layout.resource.mig_profile, target.layout.backend
        if backend not in self._engines:
            raise Obstacle("BackendUnavailable", f"this agent has no {backend} engine; use another pool")
        await self._require_free(gpu, unless_under=pool_tag(target.pool_uid))
        partitions: tuple[Partition, ...] = (Partition(uuid),)
        if profile or gpu.mig_enabled or uuid in self._original_modes:
            # The mode to give back is stored before it is changed, so that no crash can lose it.
            if MigModeRecord(uuid, self._original_modes.setdefault(uuid, gpu.mig_enabled)) not in recorded:
                return
            partitions = await asyncio.to_thread(self._hardware.partition, uuid, profile)
        self._served[uuid] = _Served(uuid, target, partitions, checked_for=target.recheck)

    async def _require_free(self, gpu: Gpu, *, unless_under: str | None) -> None:
        """The kubelet books each resource apart, so it is for us to keep two pools off one GPU."""
        holders = await self._holders_in_this_pass()
        uuids = {gpu.hardware.uuid}
        if gpu.mig_enabled and any(holder.uuid.startswith("MIG-") for holder in holders):
            uuids.update(await asyncio.to_thread(self._hardware.mig_devices, gpu.hardware.uuid))
        others = sorted({h.name for h in holders if h.uuid in uuids and h.pool_tag != unless_under})
        if others:
            listed = ", ".join(others[:3]) + (" and others" if others[3:] else "")
            raise Obstacle(
                _DRAINING, f"still held from before this assignment by {listed}; it joins after that"
            )

    async def _holders_in_this_pass(self) -> list[Holder]:
        """A failure is kept too, or a kubelet that hangs would cost its deadline once for each GPU."""
        if self._holders is None:
            try:
                self._holders = [h for engine in self._engines.values() for h in await engine.holders()]
            except Obstacle as obstacle:
                self._holders = obstacle
        if isinstance(self._holders, Obstacle):
            raise self._holders
        return self._holders
