"""Why a Pod that asks for a pool does not run."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from gpuplane.api import names
from gpuplane.api.backends import POD_RULES, Units, units_asked
from gpuplane.api.pool import Capacity, Pool, PoolRef
from gpuplane.kube.client import Scope
from gpuplane.operate.errors import counted, nearest, some
from gpuplane.operate.explain_pool import add_pool_troubles
from gpuplane.operate.explanation import Explanation, Inquiry, pool_fields, serving
from gpuplane.operate.fleet import Fleet, Use
from gpuplane.operate.gpu import Gpu
from gpuplane.operate.growth import find_growth
from gpuplane.operate.lookup import find_pod
from gpuplane.operate.placement import Bar, find_bar
from gpuplane.operate.speaker import Field, Speaker
from gpuplane.operate.status import nodes_of
from gpuplane.operate.views import Pod


def _units_by_node(gpus: list[Gpu], pool: Pool) -> Counter[str]:
    units: Counter[str] = Counter()
    for gpu in gpus:
        units[gpu.node] += gpu.units(pool)
    return units


def _held_but_withdrawn(members: list[Gpu], pool: Pool, uses: Iterable[Use]) -> Counter[str]:
    """By node. A scheduler that picks units itself does not take these from the healthy ones."""
    units = {use.pod: use.units for use in uses}
    held: Counter[str] = Counter()
    for gpu in members:
        if gpu.problem:
            held[gpu.node] += min(gpu.units(pool), sum(units.get(pod, 0) for pod in gpu.holders))
    return held


async def _find_room(inquiry: Inquiry, pod: Pod, pool: Pool, units: int, members: list[Gpu]) -> None:
    """Adds no cause if a node that the Pod may use has the units free."""
    fleet, ref = inquiry.fleet, pool.ref
    total, nodes = _units_by_node(members, pool), await nodes_of(fleet, members)
    free = _units_by_node(serving(members, nodes), pool)
    for name, node in nodes.items():
        # What the scheduler goes by. Unlike the members' states, it counts each healthy MIG instance.
        if (advertised := 0 if node.down else node.advertised(ref)) is not None:
            free[name] = advertised
    used: Counter[str] = Counter()
    uses = await fleet.uses_of(ref)
    for use in uses or ():
        if use.node:
            used[use.node] += use.units
    # With a device plugin, the scheduler takes every request on a node from what is healthy there.
    free.subtract(used)
    if POD_RULES[pool.spec.backend].scheduler_allocates:
        withdrawn = _held_but_withdrawn(members, pool, uses or ())
        free = Counter({name: max(0, free[name] + withdrawn[name]) for name in total})

    async def add(reason: str, message: str, **fields: Field) -> None:
        growth = await find_growth(fleet, pod, pool, units, None if uses is None else members, free)
        inquiry.add(reason, message + growth.remark, None, **growth.fields, **fields)

    if units > (most := max(total.values())):
        await add("RequestTooLarge", f"it requests {units}, and no node has more than {most} of {ref}")
        return
    if uses is None and pool.status.capacity.available < units:
        await add("PoolFull", _in_use(pool, units, pool.status.capacity))
        inquiry.add_gpus(members, nodes)
        return
    barred: dict[tuple[str, str], list[tuple[str, Bar]]] = defaultdict(list)
    for name in sorted(name for name in total if free[name] >= units):
        if not (bar := find_bar(pod, nodes[name]) if name in nodes else None):
            return
        barred[bar.reason, bar.message].append((name, bar))
    for group in barred.values():
        name, bar = group[0]
        message = f"there is room on {some([name for name, _ in group], 3)}, but: {bar.message}"
        if bar.reason == "PodSelectorMismatch":
            await add(bar.reason, message, node=name, **bar.fields)
        # The toleration comes with the label, so that taint is only a symptom.
        elif not (bar.reason == "UntoleratedTaint" and inquiry.has("NoPoolLabel")):
            inquiry.add(bar.reason, message, None, node=name, **bar.fields)
    left = {name: max(0, total[name] - used[name]) for name in total}
    if max(left.values()) < units <= sum(left.values()):
        await add(
            "Fragmented",
            f"it requests {units}, and no node has more than {max(left.values())} of the free ones",
        )
    elif max(left.values()) < units:
        await add(
            "PoolFull", _in_use(pool, units, Capacity(total.total(), sum(used[name] for name in total)))
        )
    # Also on a full node: a Pod that ends on such a GPU makes no room.
    inquiry.add_gpus([gpu for gpu in members if free[gpu.node] < units], nodes)


def _in_use(pool: Pool, units: int, seen: Capacity) -> str:
    return f"it requests {units}, and {pool.ref} has {seen.used:,} of {counted(seen.total, 'unit')} in use"


async def _why_unplaced(inquiry: Inquiry, pod: Pod, ref: PoolRef, asked: Units) -> None:
    fleet = inquiry.fleet
    found = await fleet.if_allowed("its pool", fleet.pools_of([ref]))
    if found is None:
        return
    if ref not in found:
        namespace = pod.metadata.namespace
        reachable = await fleet.if_allowed("pools", fleet.pools(Scope(namespace))) or ()
        hint = nearest(ref.claim.resource_name, (pool.ref.claim.resource_name for pool in reachable))
        inquiry.add("NoSuchPool", f"there is no {ref}{hint}")
        return
    pool = found[ref]
    units = POD_RULES[pool.spec.backend].count(asked)
    if names.POOL_LABEL not in pod.metadata.labels:
        inquiry.add("NoPoolLabel", f"it lacks the label {names.POOL_LABEL}")
    members = await fleet.if_allowed("GPUDevices", fleet.members(ref))
    add_pool_troubles(inquiry, pool, members_known=members is not None)
    capacity = pool.status.capacity
    if members:
        await _find_room(inquiry, pod, pool, units, members)
    elif members is not None or not capacity.total:
        await inquiry.check_controller()
        growth = await find_growth(fleet, pod, pool, units, members, {})
        inquiry.add("PoolEmpty", f"{ref} has no GPUs{growth.remark}", None, **growth.fields)
        if members is not None:
            inquiry.add_gpus(await fleet.held_back(ref), {})
    elif capacity.available < units:
        growth = await find_growth(fleet, pod, pool, units, None, {})
        inquiry.add("PoolFull", _in_use(pool, units, capacity), None, **growth.fields)


async def _why_unwell(inquiry: Inquiry, pod: Pod) -> str:
    """Of a Pod that has its node. Returns the GPUs that are known to be its own."""
    fleet, status, name = inquiry.fleet, pod.status, pod.spec.node_name
    if status.reason == "UnexpectedAdmissionError" or status.reason.startswith("OutOf"):
        inquiry.add("UnexpectedAdmissionError", status.message or status.reason)
    if status.finished:
        return ""
    nodes = await fleet.nodes([name])
    if name in nodes and (down := nodes[name].down):
        inquiry.add(
            "NodeDown", f"{name} is not Ready: {down.message or down.reason}", down.last_transition_time
        )
    elif stall := status.stall:
        inquiry.add("NotStarted", ": ".join(filter(None, (stall.reason, stall.message))))
    elif status.phase == "Pending":
        inquiry.add("NotStarted", f"the kubelet of {name} has not started it yet")
    gpus = await fleet.if_allowed("GPUDevices", fleet.gpus_on([name])) or ()
    own = [gpu for gpu in gpus if pod.metadata.key in gpu.holders]
    # A cordon or a move leaves a running Pod alone.
    inquiry.add_gpus(
        [gpu for gpu in own if gpu.problem and gpu.problem.reason not in ("Cordoned", "Draining")], {}
    )
    return some([gpu.name for gpu in own])


async def explain_pod(fleet: Fleet, text: str, namespace: str, speaker: Speaker) -> Explanation:
    pod = await find_pod(fleet, text, namespace)
    metadata, spec = pod.metadata, pod.spec
    inquiry = Inquiry(fleet, speaker)
    inquiry.fields |= {"pod": metadata.name, "pod_namespace": metadata.namespace, "node": spec.node_name}
    requests = units_asked(spec)
    scheduled = pod.status.condition("PodScheduled")
    refused = scheduled if scheduled and scheduled.status == "False" else None
    facts = {
        "Requests": ", ".join(
            f"{counted(n.effective, 'unit')} of {claim.resource_name}" for claim, n in requests.items()
        ),
        "Node": spec.node_name,
    }
    if spec.node_name or pod.status.finished:
        facts["Holds"] = await _why_unwell(inquiry, pod)
    elif spec.scheduling_gates:
        inquiry.add(
            "SchedulingGated", f"it is held by the gate {some([g.name for g in spec.scheduling_gates])}"
        )
    else:
        for claim, units in requests.items():
            ref = claim.seen_from(metadata.namespace)
            inquiry.fields |= pool_fields(ref)
            await _why_unplaced(inquiry, pod, ref, units)
        limits = (
            name for c in (*spec.init_containers, *spec.containers) for name in c.resources.limits or ()
        )
        if not requests and (
            foreign := next((name for name in limits if name.startswith("nvidia.com/")), None)
        ):
            inquiry.add("NoPoolRequested", f"it requests {foreign}, which no pool offers")
        if inquiry.causes:
            facts["Scheduler"] = refused.message if refused else ""
        elif refused:
            inquiry.add("Unschedulable", refused.message or refused.reason, refused.last_transition_time)
        else:
            inquiry.add("AwaitingScheduler", f"{spec.scheduler_name} has not looked at it yet")
    facts["Requests"] = facts["Requests"] or "no pool"
    ok = not inquiry.causes and pod.status.phase != "Failed"
    return inquiry.conclude("Pod", metadata.key, f"is {pod.status.phase}", facts, ok=ok)
