"""Whether the controller would take a GPU into a pool, asked before anything is written."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from gpuplane.api import names
from gpuplane.api.eligibility import hardware_problem
from gpuplane.api.node_state import DRIVER_RELEASED, DRIVER_UPGRADE, Problem
from gpuplane.api.pool import Pool, PoolClaim, PoolRef
from gpuplane.controllers.node_rules import foreign_owner, is_managed
from gpuplane.operate.fleet import Fleet
from gpuplane.operate.gpu import Gpu
from gpuplane.operate.views import NODE_BRIEF, Node, NodeBrief


class Seating:
    """The nodes in question as they will be, once the GPUs that were seated so far have moved."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.nodes: dict[str, Node] = {}
        self.gpus: dict[str, list[Gpu]] = {}
        self.pools: dict[PoolRef, Pool] = {}
        self._states: dict[str, NodeBrief] = {}
        self._seats: dict[str, dict[str, PoolRef]] = defaultdict(dict)

    async def load(self, nodes: Collection[str], gpus: Collection[Gpu] | None = None) -> None:
        """`gpus` are all that the nodes have, if the caller has read them."""
        new = {node for node in nodes if node not in self.gpus}
        self.gpus |= {node: [] for node in sorted(new)}
        for gpu in await self.fleet.gpus_on(new) if gpus is None else gpus:
            if gpu.node in new:
                self.gpus[gpu.node].append(gpu)
        self.nodes |= await self.fleet.nodes(new)
        pools = {gpu.pool for node in new for gpu in self.gpus[node] if gpu.pool}
        self.pools |= await self.fleet.pools_of(pools - self.pools.keys())
        for gpu in (gpu for node in new for gpu in self.gpus[node]):
            if gpu.pool and gpu.marks.claims == (gpu.pool.claim,):
                self._seats[gpu.node][gpu.name] = gpu.pool

    async def load_reports(self, nodes: Collection[str]) -> None:
        """For `take_free`."""
        self._states |= await self.fleet.named(NODE_BRIEF, set(nodes) - self._states.keys())

    def expect(self, *pools: Pool) -> None:
        """A GPU that is annotated for one of these, and that the controller has not seen yet, has a seat."""
        refs: dict[tuple[PoolClaim, ...], PoolRef] = {(pool.ref.claim,): pool.ref for pool in pools}
        self.pools |= {pool.ref: pool for pool in pools}
        for gpu in (gpu for gpus in self.gpus.values() for gpu in gpus):
            if gpu.marks.claims in refs and gpu.named != refs[gpu.marks.claims]:
                self._seats[gpu.node][gpu.name] = refs[gpu.marks.claims]

    def leave(self, gpu: Gpu) -> None:
        self._seats[gpu.node].pop(gpu.name, None)

    def foreign(self, gpu: Gpu) -> Problem | None:
        """It does not bar an assignment: GPUs are annotated first when a node is taken over."""
        node = self.nodes.get(gpu.node)
        return foreign_owner(node.core) if node else None

    def take_free(self, gpu: Gpu, pool: Pool) -> Problem | None:
        """Seat one that is in no pool, if it would serve at once. Otherwise say why not."""
        return (
            gpu.why_not(self.nodes.get(gpu.node))
            or self.foreign(gpu)
            or _delay(gpu, self._states.get(gpu.node))
            or self.take(gpu, pool)
        )

    def take_together(self, gpus: Sequence[Gpu], pool: Pool) -> dict[str, Problem]:
        """Seat those that suit, and say by name why the others do not. Together they can change a backend."""
        before = {gpu.node: dict(self._seats[gpu.node]) for gpu in gpus}
        problems: dict[str, Problem] = {}
        while True:
            moving = [gpu for gpu in gpus if gpu.name not in problems]
            for gpu in moving:
                self.leave(gpu)
            staying = {gpu.name: problem for gpu in moving if (problem := self.take(gpu, pool))}
            if not staying:
                return problems
            # One that stays keeps its seat, and with that the node's backend.
            problems |= staying
            self._seats.update({node: dict(seats) for node, seats in before.items()})

    def take(self, gpu: Gpu, pool: Pool) -> Problem | None:
        """Seat it, or say why not."""
        ref = pool.ref
        if problem := _unsuited(gpu, self.nodes.get(gpu.node), pool):
            return problem
        taken = Counter(seat for name, seat in self._seats[gpu.node].items() if name != gpu.name)
        for other in filter(None, map(self.pools.get, taken)):
            if other.spec.backend is not pool.spec.backend:
                message = f"the node runs {other.spec.backend}, and {ref} needs {pool.spec.backend}"
                return Problem("BackendConflict", message)
        limit = pool.spec.resource.max_devices_per_node
        if limit and taken[ref] >= limit:
            return Problem("MaxDevicesPerNode", f"{ref} takes at most {limit} from a node")
        self.pools[ref] = pool
        self._seats[gpu.node][gpu.name] = ref
        return None


def _delay(gpu: Gpu, state: NodeBrief | None) -> Problem | None:
    """What would keep a Ready GPU waiting."""
    if state is None:
        return None
    for type in (DRIVER_UPGRADE, DRIVER_RELEASED):
        if (condition := state.status.condition(type)) and condition.reason != "InvalidRequest":
            return Problem(type, condition.message)
    card = state.card(gpu.uuid)
    if gpu.holders or (card and (card.holders or card.offer)):
        return Problem("Draining", "Pods of its last pool may still hold it")
    return None


def _unsuited(gpu: Gpu, node: Node | None, pool: Pool) -> Problem | None:
    if gpu.marks.ignored:
        return Problem("Ignored", f"it has the label {names.IGNORE_LABEL}=true")
    if gpu.hardware is None:
        return Problem("NotDiscovered", "no agent has reported it")
    if problem := next(pool.spec.selector_problems(), None):
        return Problem("InvalidSelector", f"{pool.ref} must be corrected: {problem}")
    if node and not is_managed(node.core):
        return Problem("NodeDisabled", f"its node has the label {names.ENABLED_LABEL}=false")
    selector = pool.spec.node_selector
    if node and selector and not selector.matches(node.metadata.labels):
        return Problem("NodeSelectorMismatch", f"its node does not match spec.nodeSelector of {pool.ref}")
    return hardware_problem(gpu.hardware, names.inventory_id(gpu.node, gpu.hardware.pci.address), pool)
