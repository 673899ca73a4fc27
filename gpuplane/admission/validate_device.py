"""`/validate/device`: checks an assignment when it changes."""

from gpuplane.admission.lookup import Lookup
from gpuplane.admission.review import ALLOW, Verdict
from gpuplane.api.device import Device, assignments
from gpuplane.api.eligibility import hardware_problem, marker_problem
from gpuplane.api.pool import Pool, PoolClaim


async def validate_device(device: Device, old: Device | None, *, lookup: Lookup) -> Verdict:
    claims = assignments(device.metadata)
    before = assignments(old.metadata) if old else []
    # Taking an annotation away is always allowed.
    if all(claim in before for claim in claims):
        return ALLOW
    subject = f"GPUDevice {device.metadata.name} cannot be assigned"
    if problem := marker_problem(device):
        return Verdict(f"{subject}: {problem.message}")
    [claim] = claims
    refusal = _refusal(device, claim, lookup.pools.named(claim.name))
    if refusal:
        refusal = _refusal(device, claim, await lookup.fresh_pools_named(claim.name))
    return Verdict(f"{subject}: {refusal}") if refusal else ALLOW


def _refusal(device: Device, claim: PoolClaim, named: list[Pool]) -> str:
    pools = [pool for pool in named if pool.ref.claim == claim]
    if not pools:
        if named:
            other = named[0].ref
            return f"{claim.name} is a {other.kind.name}; use the annotation {other.claim.annotation}"
        return f"there is no {claim}; create the pool first, or correct its name"
    status = device.status
    if status.hardware is None:
        return ""  # Not described yet. The controller checks it once it is.
    # Of pools whose names collide, the controller picks one; here, suiting either is enough.
    problems = [hardware_problem(status.hardware, status.inventory_id, pool) for pool in pools]
    return problems[0].message if problems[0] and all(problems) else ""
