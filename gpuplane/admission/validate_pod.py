"""`/validate/pod`: static checks only. Whether units are free right now is the scheduler's business."""

from gpuplane.admission.lookup import Lookup, is_enabled, lack_of_support, misconfiguration
from gpuplane.admission.pod_types import NewPod
from gpuplane.admission.review import ALLOW, Verdict
from gpuplane.api import names
from gpuplane.api.backends import POD_RULES, Units, units_asked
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
    if units <= lookup.plain_totals.get(ref.key, 0):
        return ALLOW
    asked = units_asked(pod.spec)[claim]
    pool = lookup.pools.get(ref)
    if pool is None or _refusal(pool, pod, asked):
        pool = await lookup.fresh_pool(ref)
        if pool is None:
            return Verdict(
                f"{subject} requests {claim.resource_name}, but {_unreachable(claim, namespace, lookup)}"
            )
        if refusal := _refusal(pool, pod, asked):
            units = POD_RULES[pool.spec.backend].count(asked)
            note = f" ({_adding_up(pool)})" if units != asked.effective else ""
            return Verdict(f"{subject} requests {units} of {claim.resource_name}{note}, but {refusal}")
    if POD_RULES[pool.spec.backend].scheduler_allocates:
        # A scheduler that sees the Pod before the pool's DeviceClass leaves it for five minutes.
        pool = await lookup.once_summarised(pool)
    return Verdict(warning=_warning(pool, asked))


def _adding_up(pool: Pool) -> str:
    return f"under {pool.spec.backend}, init and app containers add up"


def _refusal(pool: Pool, pod: NewPod, asked: Units) -> str:
    if configured := misconfiguration(pool):
        return f"{pool.ref} is not configured ({configured.reason}): {configured.message}"
    backend, total = pool.spec.backend, pool.status.capacity.total
    rules = POD_RULES[backend]
    units, most = rules.count(asked), rules.most_units
    # Whichever limit is the lower, so that the remedy is enough.
    if most and most < units and not 0 < total <= most:
        return f"{backend} gives a Pod no more than {most} units; request at most {most}, or use more Pods"
    if 0 < total < units:
        return f"{pool.ref} has {total} in all; request at most {total}, or assign more GPUs to the pool"
    if rules.scheduler_allocates and pod.spec.node_name:
        return (
            f"it sets spec.nodeName, and under {backend} only a scheduler can give it units; "
            "choose the node with a nodeSelector on kubernetes.io/hostname"
        )
    return ""


def _warning(pool: Pool, asked: Units) -> str:
    if supported := lack_of_support(pool):
        return f"{pool.ref} is not supported ({supported.reason}); the Pod may wait until it is"
    if not pool.status.capacity.total:
        return f"{pool.ref} has no GPUs yet; the Pod will wait until some are assigned to it"
    if (units := POD_RULES[pool.spec.backend].count(asked)) != asked.effective:
        return f"the Pod may hold {units} units of {pool.ref}, not {asked.effective}: {_adding_up(pool)}"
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
