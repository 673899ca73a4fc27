"""The rows of `status`. Their fields are what `-o json` prints."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import msgspec

from gpuplane.api import names, node_state
from gpuplane.api.device import GPU_DEVICE, DeviceState
from gpuplane.api.node_state import GPU_NODE_STATE, Problem
from gpuplane.api.pool import CONFIGURED, DEGRADED, SUPPORTED, Pool, PoolRef
from gpuplane.kube.client import Scope
from gpuplane.operate.fleet import Fleet
from gpuplane.operate.gpu import NODE_DOWN, Gpu
from gpuplane.operate.liveness import find_controller
from gpuplane.operate.selection import Selection, chosen_nodes, select
from gpuplane.operate.views import NODE, NODE_CONDITIONS, CoreCondition, Node, NodeConditions

# In a larger fleet, the summary counts the GPUs that are Assigned without reading them.
MOST_READ_FOR_SUMMARY = 10_000

NO_REPORT = "NoReport"
GPUS_NOT_SERVING = "GPUsNotServing"


class Row(msgspec.Struct, rename="camel", gc=False):
    """No field is omitted, so that a script finds the same keys in each."""


class PoolRow(Row):
    name: str
    namespace: str
    kind: str
    resource: str
    unit: str
    mig_profile: str
    slices_per_unit: int
    total: int
    used: int
    available: int
    problem: Problem | None


class NodeRow(Row):
    name: str
    products: list[str]
    gpus: int
    serving: int
    free: int
    pools: list[str]
    # In the units of its pools. `used` is None if the user may not read Pods.
    total: int
    used: int | None
    problem: Problem | None


class DeviceRow(Row):
    name: str
    node: str
    uuid: str
    product: str
    state: DeviceState
    pool: str
    pool_namespace: str
    serving: bool
    cordoned: bool
    ignored: bool
    problem: Problem | None
    holders: tuple[str, ...]


class Summary(Row):
    nodes: int
    gpus: int
    states: dict[str, int]
    # GPUs that do not serve, by reason.
    problems: dict[str, int]
    # False if those that are Assigned were only counted, so that a cordon or a dead node is not seen.
    complete: bool
    controller: Problem | None


def pool_troubles(pool: Pool) -> list[Problem]:
    well = {CONFIGURED: "True", SUPPORTED: "True", DEGRADED: "False"}
    conditions = pool.status.conditions
    return [Problem(c.reason, c.message) for c in conditions if well.get(c.type, c.status) != c.status]


def pool_row(pool: Pool) -> PoolRow:
    ref, resource, capacity = pool.ref, pool.spec.resource, pool.status.capacity
    return PoolRow(
        *(ref.name, ref.namespace, ref.kind.name, ref.claim.resource_name),
        *(resource.unit, resource.mig_profile, resource.slices_per_unit),
        *(capacity.total, capacity.used, capacity.available),
        next(iter(pool_troubles(pool)), None),
    )


def node_troubles(node: Node | None, state: NodeConditions | None) -> Iterator[CoreCondition]:
    """The gravest first. Several conditions may have one reason."""
    if node and (down := node.down):
        message = f"the node is not Ready: {down.message or down.reason}"
        yield CoreCondition(reason=NODE_DOWN, message=message, last_transition_time=down.last_transition_time)
    if state is None:
        yield CoreCondition(reason=NO_REPORT, message="no agent has reported on this node")
        return
    # These two are there only while they matter.
    passing = (node_state.DRIVER_UPGRADE, node_state.DRIVER_RELEASED)
    for condition in state.status.conditions:
        well = "False" if condition.type == node_state.BACKEND_CONFLICT else "True"
        if condition.type in passing or condition.status != well:
            yield condition


async def nodes_of(fleet: Fleet, gpus: Iterable[Gpu]) -> dict[str, Node]:
    return await fleet.nodes({gpu.node for gpu in gpus})


def device_row(gpu: Gpu, node: Node | None) -> DeviceRow:
    problem, ref = gpu.why_not(node), gpu.pool or gpu.named
    return DeviceRow(
        *(gpu.name, gpu.node, gpu.uuid, gpu.product, gpu.state),
        pool=gpu.pool_name,
        pool_namespace=ref.namespace if ref and ref.name == gpu.pool_name else "",
        serving=gpu.pool is not None and problem is None,
        cordoned=gpu.marks.cordoned,
        ignored=gpu.marks.ignored,
        problem=problem,
        holders=gpu.holders,
    )


async def device_rows(fleet: Fleet, selection: Selection) -> list[DeviceRow]:
    gpus = await select(fleet, selection)
    nodes = await nodes_of(fleet, gpus)
    return [device_row(gpu, nodes.get(gpu.node)) for gpu in gpus]


async def pool_rows(fleet: Fleet, selection: Selection) -> list[PoolRow]:
    """The label selector is on the pools. The other filters keep the pools that have such a GPU."""
    of_gpus = replace(selection, labels="", pool=None, namespace="")
    fields = f"metadata.name={selection.pool.name}" if selection.pool else ""
    namespace = selection.pool.namespace if selection.pool else selection.namespace
    pools = await fleet.pools(Scope(namespace, selection.labels, fields))
    if not of_gpus.everything:
        hosting = {gpu.pool for gpu in await select(fleet, replace(of_gpus, pool=selection.pool))}
        pools = [pool for pool in pools if pool.ref in hosting]
    return [pool_row(pool) for pool in pools]


async def node_rows(fleet: Fleet, selection: Selection) -> list[NodeRow]:
    """The label selector is on the Nodes. The other filters keep the nodes that have such a GPU."""
    node_labels = ",".join(filter(None, (selection.labels, selection.node_labels)))
    selection = replace(selection, labels="", node_labels=node_labels)
    if replace(selection, nodes=(), node_labels="").everything:
        wanted = await chosen_nodes(fleet, selection)
    else:
        wanted = {gpu.node for gpu in await select(fleet, selection)}
    if wanted is None:
        states = {state.metadata.name: state for state in await fleet.all(NODE_CONDITIONS)}
        present = fleet.all(NODE, Scope(labels=f"{names.PRESENT_LABEL}=true"))
        listed = await fleet.if_allowed("Nodes", present) or ()
        nodes = await fleet.with_slices({node.metadata.name: node for node in listed})
        nodes |= await fleet.nodes(states.keys() - nodes.keys())
        shown = states.keys() | nodes.keys()
    else:
        states, nodes = await fleet.named(NODE_CONDITIONS, wanted), await fleet.nodes(wanted)
        present_on = {name for name, node in nodes.items() if names.PRESENT_LABEL in node.metadata.labels}
        shown = wanted if selection.nodes else states.keys() | present_on
    gpus = defaultdict(list)
    for gpu in await fleet.gpus_on(shown):
        gpus[gpu.node].append(gpu)
    pools = await fleet.pools_of({gpu.pool for on in gpus.values() for gpu in on if gpu.pool})
    uses = await fleet.uses_on(shown)
    used: Counter[str] = Counter()
    for use in uses or ():
        used[use.node] += use.units
    return [
        _node_row(
            name, nodes.get(name), states.get(name), gpus[name], pools, None if uses is None else used[name]
        )
        for name in sorted(shown)
    ]


def _node_row(
    name: str,
    node: Node | None,
    state: NodeConditions | None,
    gpus: Sequence[Gpu],
    pools: dict[PoolRef, Pool],
    used: int | None,
) -> NodeRow:
    problems = [gpu.why_not(node) for gpu in gpus]
    well = [gpu for gpu, problem in zip(gpus, problems, strict=True) if not problem]
    problem = next((Problem(c.reason, c.message) for c in node_troubles(node, state)), None)
    if not problem and (reasons := Counter(p.reason for p in problems if p)):
        problem = Problem(GPUS_NOT_SERVING, tally(reasons))
    return NodeRow(
        name,
        products=sorted({gpu.product for gpu in gpus} - {""}),
        gpus=len(gpus),
        serving=sum(gpu.pool is not None for gpu in well),
        free=sum(gpu.pool is None and not gpu.marks.ignored for gpu in well),
        pools=sorted({gpu.pool.name for gpu in gpus if gpu.pool}),
        total=sum(gpu.units(pools[gpu.pool]) for gpu in gpus if gpu.pool and gpu.pool in pools),
        used=used,
        problem=problem,
    )


def tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{n:,} {word}" for word, n in sorted(counts.items(), key=lambda e: (-e[1], e[0])))


def note_unserving(pools: Iterable[PoolRow], devices: Iterable[DeviceRow]) -> None:
    """A pool's own status shows faults, but no cordon, drain or dead node."""
    reasons: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for device in devices:
        if device.problem:
            reasons[device.pool, device.pool_namespace][device.problem.reason] += 1
    for pool in pools:
        if not pool.problem and (found := reasons.get((pool.name, pool.namespace))):
            pool.problem = Problem(GPUS_NOT_SERVING, tally(found))


async def summary(fleet: Fleet, unserving: list[DeviceRow] | None = None) -> Summary:
    """`unserving` collects the GPUs that it finds with a problem."""
    total = await fleet.count(GPU_DEVICE)
    complete = total is None or total <= MOST_READ_FOR_SUMMARY
    gpus = await fleet.gpus(Scope(fields="" if complete else f"status.state!={DeviceState.ASSIGNED}"))
    nodes = await nodes_of(fleet, gpus) if complete else {}
    states = Counter(str(gpu.state) for gpu in gpus)
    if total is not None and not complete and total > len(gpus):
        states[DeviceState.ASSIGNED.value] = total - len(gpus)
    rows = [device_row(gpu, nodes.get(gpu.node)) for gpu in gpus if gpu.why_not(nodes.get(gpu.node))]
    problems = Counter(row.problem.reason for row in rows if row.problem)
    if unserving is not None:
        unserving += rows
    node_count = await fleet.count(GPU_NODE_STATE)
    if node_count is None:
        node_count = len(await fleet.all(NODE_CONDITIONS))
    controller = await find_controller(fleet)
    return Summary(node_count, states.total(), dict(states), dict(problems), complete, controller.problem)


def unit_name(mig_profile: str, slices: int) -> str:
    return (f"MIG {mig_profile}" if mig_profile else "Card") + (f" x{slices}" if slices > 1 else "")
