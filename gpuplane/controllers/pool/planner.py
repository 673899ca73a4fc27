"""Which pool each GPU of a node belongs in. It reads the cache, and writes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from gpuplane.api import names
from gpuplane.api.core import Node
from gpuplane.api.device import Device, assignments
from gpuplane.api.eligibility import hardware_problem, marker_problem
from gpuplane.api.node_state import BACKEND_CONFLICT, Problem
from gpuplane.api.pool import Backend, Pool, PoolClaim, PoolRef
from gpuplane.controllers.cache import Cache
from gpuplane.controllers.node_rules import foreign_owner, is_managed
from gpuplane.controllers.pool.automatic import AutomaticPools, wants_a_pool
from gpuplane.controllers.pool.strays import StrayPods
from gpuplane.controllers.settings import ControllerSettings

# The agent gives the same reason, while Pods of another backend are left on the node.
MIXED_BACKENDS = BACKEND_CONFLICT
STALE_ASSIGNMENT = "StaleAssignment"


@dataclass(slots=True)
class Placement:
    device: Device
    # The pool that the device's annotation names, if there is one.
    named: Pool | None = None
    # Why the device is not a member of it.
    problem: Problem | None = None
    # The pool that takes this unannotated device automatically.
    taker: PoolClaim | None = None

    @property
    def member_of(self) -> Pool | None:
        return None if self.problem else self.named

    @property
    def precedence(self) -> tuple[int, int, str]:
        """Members, then those of a pool that was created again, then the rest; each by PCI address."""
        status, pool = self.device.status, self.named
        rank = 2 if not pool or status.pool_ref != pool.ref else int(status.pool_uid != pool.metadata.uid)
        address = status.hardware.pci.address if status.hardware else ""
        return rank, len(address), address


class Planner:
    def __init__(self, cache: Cache, settings: ControllerSettings) -> None:
        self.automatic = AutomaticPools(cache, settings.device_approval)
        self.strays = StrayPods(cache)
        self._cache = cache

    def plan(self, node: Node, devices: Sequence[Device]) -> list[Placement]:
        """A placement for each device."""
        seats = _Seats(node, self.strays)
        placements = list(map(self._resolve, devices))
        placements.sort(key=attrgetter("precedence"))
        self._incumbents_first(placements)
        for placement in placements:
            if (pool := placement.named) and not placement.problem:
                placement.problem = seats.take(placement.device, pool)
        for placement in placements:
            if placement.device.status.auto_attach and wants_a_pool(placement.device):
                for pool in self.automatic.candidates(placement.device, node):
                    if seats.take(placement.device, pool) is None:
                        placement.taker = pool.ref.claim
                        break
        return placements

    def _incumbents_first(self, placements: list[Placement]) -> None:
        """A GPU that moves between two pools of the node's backend must not lose the node to another."""
        if len({p.named.spec.backend for p in placements if p.named}) < 2:
            return
        for placement in placements:
            ref, uid = placement.device.status.pool_ref, placement.device.status.pool_uid
            pool = self._cache.winner(ref.name) if ref else None
            if pool and pool.metadata.uid == uid:
                backend = pool.spec.backend
                placements.sort(key=lambda p: not (p.named and p.named.spec.backend is backend))
                return

    def _resolve(self, device: Device) -> Placement:
        if not (device.metadata.annotations and (claims := assignments(device.metadata))):
            return Placement(device)
        if problem := marker_problem(device):
            return Placement(device, problem=problem)
        claim = claims[0]
        pool = self._cache.winner(claim.name)
        if pool is None or claim.cluster == bool(pool.metadata.namespace):
            hint = f"the name belongs to {pool.ref}; use {pool.ref.claim.annotation}" if pool else "create it"
            return Placement(device, problem=Problem("PoolNotFound", f"there is no usable {claim}: {hint}"))
        last, ref = device.status.last_pool_ref, pool.ref
        if last and last != ref and last.claim == claim:
            message = (
                f"the annotation was meant for {last}, and the name now belongs to {ref}; "
                "annotate the GPU again to give it to that namespace"
            )
            return Placement(device, problem=Problem(STALE_ASSIGNMENT, message))
        return Placement(device, pool)


class _Seats:
    """The room on one node, as devices take it in turn."""

    def __init__(self, node: Node, strays: StrayPods) -> None:
        self._strays = strays
        self._node = node
        self._foreign = foreign_owner(node)
        self._backend: Backend | None = None
        self._taken: dict[PoolRef, int] = {}
        self._node_problems: dict[PoolRef, Problem | None] = {}

    def take(self, device: Device, pool: Pool) -> Problem | None:
        """Seat the device in the pool, or say why not."""
        ref, status = pool.ref, device.status
        if ref not in self._node_problems:
            self._node_problems[ref] = self._node_problem(pool)
        if problem := self._node_problems[ref]:
            return problem
        if status.hardware is None:
            return Problem("NotDiscovered", "no agent has reported this GPU")
        if problem := hardware_problem(status.hardware, status.inventory_id, pool):
            return problem
        if status.pool_uid != pool.metadata.uid and (problem := self._foreign or self._strays.problem(ref)):
            return problem
        if self._backend not in (None, pool.spec.backend):
            return Problem(
                MIXED_BACKENDS,
                f"the node runs {self._backend} and {ref} needs {pool.spec.backend}; a node runs one "
                "backend, so use another node or unassign this one's other GPUs",
            )
        limit, taken = pool.spec.resource.max_devices_per_node, self._taken.get(ref, 0)
        if limit and taken >= limit:
            return Problem(
                "MaxDevicesPerNode", f"{ref} takes at most {limit} GPUs from a node; use another node's GPU"
            )
        self._backend = pool.spec.backend
        self._taken[ref] = taken + 1
        return None

    def _node_problem(self, pool: Pool) -> Problem | None:
        if not is_managed(self._node):
            return Problem("NodeDisabled", f"its node has the label {names.ENABLED_LABEL}=false; remove it")
        if problem := next(pool.spec.selector_problems(), None):
            return Problem("InvalidSelector", f"{pool.ref} must be corrected: {problem}")
        selector = pool.spec.node_selector
        if selector and not selector.matches(self._node.metadata.labels):
            return Problem(
                "NodeSelectorMismatch",
                f"its node does not match spec.nodeSelector of {pool.ref}; change the one or the other",
            )
        return None
