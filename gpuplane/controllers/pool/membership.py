"""Membership: writes the planner's decisions for a node to its devices and its taints."""

import logging
from collections.abc import Iterator

from msgspec.structs import replace

from gpuplane.api import names
from gpuplane.api.conditions import Finding, find_condition, set_condition
from gpuplane.api.core import NODE, Node
from gpuplane.api.device import (
    ASSIGNED,
    GPU_DEVICE,
    HEALTHY,
    INSTANCE_FAULTED,
    Device,
    DeviceStatus,
    assignments,
)
from gpuplane.api.node_state import NodeState, Offer, Problem, Report
from gpuplane.api.pool import CONFIGURED, Pool
from gpuplane.controllers.context import Context
from gpuplane.controllers.node_rules import FOREIGN_DEVICE_PLUGIN, FOREIGN_MIG_MANAGER, foreign_owner
from gpuplane.controllers.pool.automatic import wants_a_pool
from gpuplane.controllers.pool.planner import MIXED_BACKENDS, STALE_ASSIGNMENT, Placement, Planner
from gpuplane.controllers.pool.taints import taint_patch, wanted_taints
from gpuplane.kube.queue import WorkQueue, attempt_all
from gpuplane.tasks import Work

log = logging.getLogger(__name__)

# Annotations on a node's GPUs come in bursts. Planned together, they cost one taint and one report.
GATHER_SECONDS = 0.1

_WORTH_AN_EVENT = (MIXED_BACKENDS, FOREIGN_DEVICE_PLUGIN, FOREIGN_MIG_MANAGER)
_AWAITING_AGENT = Finding(False, "AwaitingAgent", "the node's agent has yet to offer it; check that it runs")
_OFFERED = Finding(True, "Offered")


class Membership:
    """Keyed by node: limits, backends and taints are all matters of one node."""

    def __init__(self, context: Context, planner: Planner) -> None:
        self.queue: WorkQueue[str] = WorkQueue("membership", self._reconcile)
        self._context = context
        self._planner = planner
        cache = context.cache
        self._unpooled = cache.devices.index(lambda d: (d.status.node_name,) if wants_a_pool(d) else ())
        cache.nodes.on_change(self._on_node)
        cache.node_states.on_change(self._on_node_state)
        cache.devices.on_change(self._on_device)
        cache.pools.on_change(self._on_pool)
        planner.strays.on_gone(self._on_pool_name)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if new and (not old or _node_inputs(old) != _node_inputs(new)):
            self.queue.add(new.metadata.name, after=GATHER_SECONDS)

    def _on_node_state(self, old: NodeState | None, new: NodeState | None) -> None:
        if (state := new or old) and (old and old.status.report) != (new and new.status.report):
            self.queue.add(state.metadata.name, after=GATHER_SECONDS)

    def _on_device(self, old: Device | None, new: Device | None) -> None:
        if (device := new or old) and (node := device.status.node_name):
            if _is_bystander(old) and _is_bystander(new):
                report = self._context.cache.report(node)
                if not (report and report.original_mig_modes):
                    return
            self.queue.add(node, after=GATHER_SECONDS)

    def _on_pool(self, old: Pool | None, new: Pool | None) -> None:
        pool = new or old
        if pool is None or (old and new and _pool_inputs(old) == _pool_inputs(new)):
            return
        self._on_pool_name(pool.metadata.name)

    def _on_pool_name(self, name: str) -> None:
        cache = self._context.cache
        for device in cache.devices_by_pool_name[name]:
            self.queue.add(device.status.node_name, after=GATHER_SECONDS)
        if any(map(self._planner.automatic.takes_part, cache.pools.named(name))):
            for node in self._unpooled.keys():  # noqa: SIM118
                self.queue.add(node, after=GATHER_SECONDS)

    async def _reconcile(self, name: str) -> None:
        if node := self._context.cache.nodes.get(name):
            await attempt_all(self._steps(node))

    def _steps(self, node: Node) -> Iterator[Work]:
        cache, name = self._context.cache, node.metadata.name
        placements = self._planner.plan(node, cache.devices_by_node[name])
        report, foreign = cache.report(name) or Report(), foreign_owner(node)
        offers = {gpu.hardware.uuid: gpu.offer for gpu in reversed(report.gpus)}
        # The taint comes first, so that it is there before any GPU is offered.
        yield self._taint(node, placements)
        for placement in placements:
            if taker := placement.taker:
                yield self._context.patch_device(placement.device, annotations={taker.annotation: taker.name})
            elif placement.problem and placement.problem.reason == STALE_ASSIGNMENT:
                yield self._clear_stale(placement.device, placement.problem, report, foreign)
            elif foreign or not _is_bystander(placement.device):
                status = self._status(placement, offers, report, foreign)
                if status != placement.device.status:
                    yield self._record(placement.device, status)

    async def _taint(self, node: Node, placements: list[Placement]) -> None:
        pools = {pool.metadata.uid: pool for placement in placements if (pool := placement.member_of)}
        if patch := taint_patch(node, wanted_taints(pools.values(), self._context.settings.taint_key)):
            written = await self._context.client.patch_unchanged(NODE, node.metadata, patch)
            self._context.cache.nodes.remember(written, unheard_by=self._on_node)

    async def _clear_stale(
        self, device: Device, problem: Problem, report: Report, foreign: Problem | None
    ) -> None:
        device = await self._context.patch_device(device, annotations={names.ASSIGNMENT: None})
        # Before the status, whose write may fail: a retry no longer sees that there was an annotation.
        await self._context.events.warn(GPU_DEVICE, device.metadata, problem.reason, problem.message)
        if (status := self._status(Placement(device), {}, report, foreign)) != device.status:
            await self._record(device, status)

    def _status(
        self, placement: Placement, offers: dict[str, Offer | None], report: Report, foreign: Problem | None
    ) -> DeviceStatus:
        device, pool = placement.device, placement.member_of
        status = device.status
        last = placement.named.ref if placement.named else status.last_pool_ref
        if last and not placement.named and last.claim not in assignments(device.metadata):
            last = None
        uuid = status.hardware.uuid if status.hardware else None
        # The agent has business with a member, and with a GPU whose MIG mode it has yet to give back.
        paused = foreign and (
            status.pool_ref or any(record.uuid == uuid for record in report.original_mig_modes)
        )
        finding = _assigned(placement, offers.get(uuid or ""), foreign)
        conditions = set_condition(
            status.conditions, ASSIGNED, finding, device.metadata.generation, self._context.client.clock
        )
        return replace(
            status,
            pool_ref=last if pool else None,
            pool_uid=pool.metadata.uid if pool else None,
            member_uuid=uuid if pool else None,
            last_pool_ref=last,
            paused=True if paused else None,
            conditions=conditions,
        ).with_state()

    async def _record(self, device: Device, status: DeviceStatus) -> None:
        # A member's own status changes no plan. One that leaves, or is paused, is planned again.
        settled = status.pool_ref and not status.paused
        await self._context.write_device_status(
            device, status, unheard_by=self._on_device if settled else None
        )
        before = device.status
        if status.pool_uid != before.pool_uid and log.isEnabledFor(logging.INFO):
            name, move = device.metadata.name, "joined" if status.pool_ref else "left"
            log.info("%s %s %s", name, move, status.pool_ref or before.pool_ref, extra={"device": name})
        assigned = find_condition(status.conditions, ASSIGNED)
        if assigned and assigned.reason in _WORTH_AN_EVENT and _cause(status) != _cause(before):
            await self._context.events.warn(GPU_DEVICE, device.metadata, assigned.reason, assigned.message)


def _cause(status: DeviceStatus) -> tuple[object, ...]:
    """Without the message, which changes with each Pod that ends."""
    assigned = find_condition(status.conditions, ASSIGNED)
    return assigned and assigned.reason, status.last_pool_ref


def _is_bystander(device: Device | None) -> bool:
    """No pool has it, had it or could take it."""
    if device is None:
        return True
    status = device.status
    return not (
        status.pool_ref
        or status.pool_uid
        or status.member_uuid
        or status.last_pool_ref
        or status.auto_attach
        or status.paused
        or (device.metadata.annotations and assignments(device.metadata))
        or find_condition(status.conditions, ASSIGNED)
    )


def _assigned(placement: Placement, offer: Offer | None, foreign: Problem | None) -> Finding | None:
    """The Assigned condition, which only an annotated GPU has."""
    pool = placement.named
    if problem := placement.problem or (pool and foreign):
        return Finding(False, problem.reason, problem.message)
    if pool is None:
        return None
    healthy = find_condition(placement.device.status.conditions, HEALTHY)
    if healthy and healthy.status != "True" and healthy.reason != INSTANCE_FAULTED:
        return Finding(False, healthy.reason, healthy.message)
    if offer is None or offer.pool_uid != pool.metadata.uid:
        return _AWAITING_AGENT
    if offer.obstacle:
        return Finding(False, offer.obstacle.reason, offer.obstacle.message)
    if offer.cordoned:
        return Finding(True, "Cordoned", f"it takes no new Pods until {names.CORDONED} is removed")
    return _OFFERED


def _node_inputs(node: Node) -> tuple[object, ...]:
    metadata = node.metadata
    return (
        metadata.labels,
        metadata.annotations.get(names.OWNED_TAINTS),
        node.spec.taints,
        foreign_owner(node),
    )


def _pool_inputs(pool: Pool) -> tuple[object, ...]:
    """Losing or winning a name collision shows in Configured; a pool is taken to be configured until then."""
    configured = find_condition(pool.status.conditions, CONFIGURED)
    return pool.metadata.uid, pool.spec, configured is None or configured.status == "True"
