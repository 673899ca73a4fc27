"""Usage: a pool's `used`, from the requests of its Pods."""

from collections import Counter

from gpuplane.api.backends import units_held
from gpuplane.api.core import Pod
from gpuplane.api.pool import Pool, PoolRef, capacity_fields
from gpuplane.controllers.context import Context
from gpuplane.kube.queue import WorkQueue


class Usage:
    """Keyed by pool. It keeps running sums, so a reconcile reads no Pods."""

    def __init__(self, context: Context) -> None:
        self.queue: WorkQueue[PoolRef] = WorkQueue("usage", self._reconcile)
        self._context = context
        self._used: Counter[PoolRef] = Counter()
        context.cache.pods.on_change(self._on_pod)
        context.cache.pools.on_change(self._on_pool)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        before, after = _units_in_use(old), _units_in_use(new)
        if before == after:
            return
        self._used.update(after)
        self._used.subtract(before)
        for ref in before | after:
            if not self._used[ref]:
                del self._used[ref]
            self.queue.add(ref, after=self._context.pool_status_delay(ref))

    def _on_pool(self, _: Pool | None, new: Pool | None) -> None:
        if new and new.status.capacity.used != self._used[new.ref]:
            self.queue.add(new.ref, after=self._context.pool_status_delay(new.ref))

    async def _reconcile(self, ref: PoolRef) -> None:
        pool = self._context.cache.pools.get(ref)
        if pool and pool.status.capacity.used != self._used[ref]:
            capacity = capacity_fields(pool.status.capacity.total, self._used[ref])
            await self._context.patch_pool_status(pool, capacity=capacity)


def _units_in_use(pod: Pod | None) -> dict[PoolRef, int]:
    """By requests, not by our labels: anyone can create a Pod with those."""
    if pod is None or not pod.spec.node_name or pod.status.finished:
        return {}
    return {claim.seen_from(pod.metadata.namespace): units for claim, units in units_held(pod).items()}
