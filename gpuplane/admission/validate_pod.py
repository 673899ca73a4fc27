"""`/validate/pod`: static checks only. Whether units are free right now is the scheduler's business."""

from gpuplane.admission.lookup import Lookup, is_enabled, misconfiguration
from gpuplane.admission.pod_types import NewPod
from gpuplane.admission.review import ALLOW, Verdict
from gpuplane.api import names
from gpuplane.api.pod_requests import pool_requests
from gpuplane.api.pool import Pool, PoolClaim


async def validate_pod(pod: NewPod, namespace: str, *, lookup: Lookup) -> Verdict:
    requests = pool_requests(pod.spec)
    if not requests:
        return ALLOW
    subject = f"Pod {namespace}/{pod.metadata.name or pod.metadata.generate_name}"
    if len(requests) > 1:
        listed = " and ".join(claim.resource_name for claim in requests)
        return Verdict(f"{subject} requests {listed}, but a Pod may use one pool only; keep one of them")
    [(claim, units)] = requests.items()

    if namespace not in lookup.enabled_namespaces and not is_enabled(await lookup.fresh_namespace(namespace)):
        return Verdict(
            f"{subject} requests {claim.resource_name}, but its namespace is not enabled for GPU pools; "
            f"an administrator can run: kubectl label namespace {namespace} {names.ENABLED_LABEL}=true"
        )

    ref = claim.seen_from(namespace)
    if units <= lookup.configured_totals.get(ref.key, 0):
        return ALLOW
    pool = lookup.pools.get(ref)
    if pool is None or _refusal(pool, units):
        pool = await lookup.fresh_pool(ref)
        if pool is None:
            return Verdict(
                f"{subject} requests {claim.resource_name}, but {_unreachable(claim, namespace, lookup)}"
            )
        if refusal := _refusal(pool, units):
            return Verdict(f"{subject} requests {units} of {claim.resource_name}, but {refusal}")
    if not pool.status.capacity.total:
        return Verdict(warning=f"{ref} has no GPUs yet; the Pod will wait until some are assigned to it")
    return ALLOW


def _refusal(pool: Pool, units: int) -> str:
    if configured := misconfiguration(pool):
        return f"{pool.ref} is not configured ({configured.reason}): {configured.message}"
    total = pool.status.capacity.total
    if 0 < total < units:
        return f"{pool.ref} has {total} in all; request at most {total}, or assign more GPUs to the pool"
    return ""


def _unreachable(claim: PoolClaim, namespace: str, lookup: Lookup) -> str:
    ref = claim.seen_from(namespace)
    others = [pool.ref for pool in lookup.pools.named(claim.name) if pool.ref != ref]
    if not others:
        return f"there is no {ref}; create the pool, or correct its name"
    other = others[0]
    if other.claim.seen_from(namespace) == other:
        return f"that pool is a {other.kind.name}; request {other.claim.resource_name}"
    # Which namespace has it is not this tenant's to know.
    return "that GPUPool serves another namespace only; use a pool of this namespace, or a ClusterGPUPool"
