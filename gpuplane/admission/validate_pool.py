"""`/validate/pool`: the rules that the CRD cannot hold."""

from gpuplane.admission.lookup import Lookup
from gpuplane.admission.review import ALLOW, Verdict
from gpuplane.api.pool import Pool


async def validate_pool(pool: Pool, old: Pool | None, *, lookup: Lookup) -> Verdict:
    if old and old.spec == pool.spec:
        return ALLOW
    if problems := list(pool.spec.selector_problems()):
        return Verdict(f"{pool.ref} has a selector that cannot be used; correct it: {'; '.join(problems)}")
    if old is None:
        for cached in lookup.pools.named(pool.metadata.name):
            # The same object again is the API server's to refuse, as AlreadyExists.
            if cached.ref != pool.ref and await lookup.fresh_pool(cached.ref):
                holder = "a GPUPool in some namespace" if cached.metadata.namespace else "a ClusterGPUPool"
                return Verdict(
                    f"{pool.ref} has the name of {holder}, and pool names are unique across both kinds "
                    "and all namespaces; choose another name"
                )
    return ALLOW
