"""Usage: a pool's `used`, from the requests of its Pods."""

from gpuplane.api.backends import POD_RULES, Units, units_taken
from gpuplane.api.core import Pod
from gpuplane.api.pool import Pool, PoolRef, capacity_fields
from gpuplane.controllers.context import Context
from gpuplane.kube.queue import WorkQueue

_NONE = Units(0, 0)


class Usage:
    """Keyed by pool. It keeps running sums, so a reconcile reads no Pods."""

    def __init__(self, context: Context) -> None:
        self.queue: WorkQueue[PoolRef] = WorkQueue("usage", self._reconcile)
        self._context = context
        # Counted both ways, as Pods may be seen before their pool, or outlive it.
        self._sums: dict[PoolRef, Units] = {}
        context.cache.pods.on_change(self._on_pod)
        context.cache.pools.on_change(self._on_pool)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        before, after = _units_in_use(old), _units_in_use(new)
        if before == after:
            return
        for ref in before | after:
            held, gone, come = self._sums.pop(ref, _NONE), before.get(ref, _NONE), after.get(ref, _NONE)
            if effective := held.effective - gone.effective + come.effective:
                self._sums[ref] = Units(effective, held.summed - gone.summed + come.summed)
            self.queue.add(ref, after=self._context.pool_status_delay(ref))

    def _on_pool(self, _: Pool | None, new: Pool | None) -> None:
        if new and new.status.capacity.used != self._used(new):
            self.queue.add(new.ref, after=self._context.pool_status_delay(new.ref))

    def _used(self, pool: Pool) -> int:
        return POD_RULES[pool.spec.backend].count(self._sums.get(pool.ref, _NONE))

    async def _reconcile(self, ref: PoolRef) -> None:
        pool = self._context.cache.pools.get(ref)
        if pool and pool.status.capacity.used != (used := self._used(pool)):
            capacity = capacity_fields(pool.status.capacity.total, used)
            await self._context.patch_pool_status(pool, capacity=capacity)


def _units_in_use(pod: Pod | None) -> dict[PoolRef, Units]:
    """By requests, not by our labels: anyone can create a Pod with those."""
    if pod is None or not pod.spec.node_name or pod.status.finished:
        return {}
    return {claim.seen_from(pod.metadata.namespace): units for claim, units in units_taken(pod).items()}
