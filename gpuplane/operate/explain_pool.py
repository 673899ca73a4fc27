"""Why a pool offers less than it should."""

from gpuplane.api.pool import Pool
from gpuplane.operate.errors import counted, some
from gpuplane.operate.explanation import Explanation, Inquiry, pool_fields, serving
from gpuplane.operate.fleet import Fleet
from gpuplane.operate.growth import gpus_for
from gpuplane.operate.lookup import find_pool
from gpuplane.operate.speaker import Speaker
from gpuplane.operate.status import nodes_of, pool_troubles, unit_name


def add_pool_troubles(inquiry: Inquiry, pool: Pool, *, members_known: bool) -> None:
    since = {condition.reason: condition.last_transition_time for condition in pool.status.conditions}
    for problem in pool_troubles(pool):
        # Each member's own reason says more.
        if not (members_known and problem.reason == "MembersFaulted"):
            inquiry.add(problem.reason, problem.message, since[problem.reason])


async def explain_pool(fleet: Fleet, text: str, namespace: str, speaker: Speaker) -> Explanation:
    pool = await find_pool(fleet, text, namespace)
    ref, capacity, resource = pool.ref, pool.status.capacity, pool.spec.resource
    inquiry = Inquiry(fleet, speaker)
    inquiry.fields |= pool_fields(ref)
    await inquiry.check_controller()
    members = await fleet.if_allowed("GPUDevices", fleet.members(ref))
    add_pool_troubles(inquiry, pool, members_known=members is not None)
    facts = {
        "Resource": ref.claim.resource_name,
        "Backend": str(pool.spec.backend),
        "Unit": unit_name(resource.mig_profile, resource.slices_per_unit),
    }
    offered, total = capacity.total, capacity.total
    if members is not None:
        held_back, nodes = await fleet.held_back(ref), await nodes_of(fleet, members)
        inquiry.add_gpus(members + held_back, nodes)
        well = serving(members, nodes)
        offered, total = (sum(gpu.units(pool) for gpu in gpus) for gpus in (well, members))
        hosts = counted(len({gpu.node for gpu in members}), "node")
        facts["GPUs"] = f"{len(members):,} on {hosts}, {len(well):,} serving" + (
            f"; {len(held_back):,} more held back" if held_back else ""
        )
    uses = await fleet.uses_of(ref)
    used = capacity.used if uses is None else sum(use.units for use in uses if use.node)
    facts["Units"] = f"{used:,} used of {total:,}"
    waiting = [use for use in uses or () if not use.node]
    if not total and not inquiry.causes:
        inquiry.add("PoolEmpty", "it has no GPUs", gpus="1")
    if waiting:
        facts["Waiting"] = some([use.pod for use in waiting])
        if total and (short := used + sum(use.units for use in waiting) - total) > 0:
            message = f"its waiting Pods need {counted(short, 'more unit')} than it has"
            # A Pod that needs several GPUs needs them on one node, which `explain pod` finds.
            any_node = gpus_for(max(use.units for use in waiting), pool, members or ()) == "1"
            inquiry.add("PoolFull", message, gpus=gpus_for(short, pool, members or ()) if any_node else "")
    ok = not inquiry.causes
    verdict = "is serving" if ok else "needs attention" if offered else "is not serving"
    answer = inquiry.conclude(ref.kind.name, ref.key, verdict, facts, ok=ok)
    if waiting:
        command = speaker.command("gpuplane explain pod {pod}", pod=waiting[0].pod)
        answer.notes.append(f"To see why a Pod waits: {command}")
    return answer
