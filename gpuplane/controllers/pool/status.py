"""A pool's `total` and conditions."""

from gpuplane.api.conditions import Finding, set_condition
from gpuplane.api.eligibility import units_of
from gpuplane.api.pool import (
    CONFIGURED,
    DEGRADED,
    SUPPORTED,
    Capacity,
    Pool,
    PoolRef,
    capacity_fields,
)
from gpuplane.controllers.context import Context
from gpuplane.kube.queue import WorkQueue


class PoolSummary:
    """Keyed by the pool's name alone, so that pools whose names collide are judged together."""

    def __init__(self, context: Context) -> None:
        self.queue: WorkQueue[str] = WorkQueue("pool", self._reconcile)
        self._context = context
        context.cache.on_members = self._on_members
        context.cache.pools.on_change(self._on_pool)
        context.support.on_change = self._on_support

    def _on_support(self, name: str) -> None:
        for pool in self._context.cache.pools.named(name):
            self._on_members(pool.ref)

    def _on_members(self, ref: PoolRef) -> None:
        self.queue.add(ref.name, after=self._context.pool_status_delay(ref))

    def _on_pool(self, old: Pool | None, new: Pool | None) -> None:
        if pool := new or old:
            self.queue.add(pool.metadata.name, after=self._context.pool_status_delay(pool.ref))

    async def _reconcile(self, name: str) -> None:
        for pool in self._context.cache.pools.named(name):
            await self._summarise(pool)

    async def _summarise(self, pool: Pool) -> None:
        members = self._context.cache.members(pool.ref)
        total = sum(units_of(mig, pool.spec.resource) * count for (mig, _), count in members.items())
        faulted = sum(count for (_, is_faulted), count in members.items() if is_faulted)
        conditions = pool.status.conditions
        for type, finding in (
            (CONFIGURED, self._configured(pool)),
            (SUPPORTED, self._context.support.finding(pool)),
            (DEGRADED, _degraded(pool, faulted)),
        ):
            if finding:
                conditions = set_condition(
                    conditions, type, finding, pool.metadata.generation, self._context.client.clock
                )
        capacity = capacity_fields(total, pool.status.capacity.used)
        if (Capacity(**capacity), conditions) != (pool.status.capacity, pool.status.conditions):
            await self._context.patch_pool_status(pool, capacity=capacity, conditions=conditions)

    def _configured(self, pool: Pool) -> Finding:
        winner = self._context.cache.winner(pool.metadata.name)
        if winner and winner.ref != pool.ref:
            return Finding(
                False, "NameCollision", f"{winner.ref} has this name; create this pool again under another"
            )
        if problem := next(pool.spec.selector_problems(), None):
            return Finding(False, "InvalidSelector", problem)
        return Finding(True, "Configured")


def _degraded(pool: Pool, faulted: int) -> Finding:
    if not faulted:
        return Finding(False, "NoFaults")
    return Finding(
        True,
        "MembersFaulted",
        f"faulted members: {faulted}; see gpuplane explain pool {pool.metadata.name}",
    )
