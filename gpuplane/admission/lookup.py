"""What admission knows of the cluster: cached pools and namespaces, and a way to ask the API server."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, TypeVar

from gpuplane.api import names
from gpuplane.api.backends import PLAIN, POD_RULES
from gpuplane.api.conditions import Condition, find_condition
from gpuplane.api.core import NAMESPACE
from gpuplane.api.meta import Object
from gpuplane.api.pool import CLUSTER_GPU_POOL, CONFIGURED, GPU_POOL, SUPPORTED, Pool, PoolRef
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.errors import ApiError
from gpuplane.kube.informer import Informer
from gpuplane.kube.pacing import TokenBucket
from gpuplane.kube.pools import PoolCache

log = logging.getLogger(__name__)

T = TypeVar("T")

# A flood of denied requests must not become a flood of reads.
LIVE_QPS = 20
LIVE_BURST = 100
# A review makes at most three reads, and the API server waits ten seconds for it.
LIVE_SECONDS = 2.0
# How long a new pool is waited for, and how often its status is looked at meanwhile.
NEW_POOL_SECONDS = 3.0
NEW_POOL_LOOK_SECONDS = 0.1


def is_enabled(namespace: Object | None) -> bool:
    return namespace is not None and namespace.metadata.labels.get(names.ENABLED_LABEL) == "true"


def misconfiguration(pool: Pool) -> Condition | None:
    return _failed(pool, CONFIGURED)


def lack_of_support(pool: Pool) -> Condition | None:
    return _failed(pool, SUPPORTED)


def _failed(pool: Pool, type: str) -> Condition | None:
    condition = find_condition(pool.status.conditions, type)
    return condition if condition and condition.status == "False" else None


class Lookup:
    """A `fresh_` method asks the API server. Past the rate limit, or on a failure, the cache answers."""

    def __init__(self, client: Client) -> None:
        self.pools = PoolCache(client)
        self.namespaces = Informer(client, NAMESPACE)
        self.informers: list[Informer[Any]] = [*self.pools.informers, self.namespaces]
        self._client = client
        self._budget = TokenBucket(LIVE_QPS, LIVE_BURST)
        # All that admitting a Pod needs. The objects of 1,000 pools do not stay in the processor's cache,
        # so walking them would make a review dearer in a large cluster than in a small one.
        self.enabled_namespaces: set[str] = set()
        # Of the pools for which size is the only question.
        self.plain_totals: dict[str, int] = {}
        self.namespaces.on_change(self._note_namespace)
        self.pools.on_change(self._note_pool)

    def _note_namespace(self, old: Object | None, new: Object | None) -> None:
        if old:
            self.enabled_namespaces.discard(old.metadata.name)
        if new and is_enabled(new):
            self.enabled_namespaces.add(new.metadata.name)

    def _note_pool(self, old: Pool | None, new: Pool | None) -> None:
        if old:
            self.plain_totals.pop(old.metadata.key, None)
        if (
            new
            and POD_RULES[new.spec.backend] is PLAIN
            and not (misconfiguration(new) or lack_of_support(new))
        ):
            self.plain_totals[new.metadata.key] = new.status.capacity.total

    async def fresh_namespace(self, name: str) -> Object | None:
        return await self._live(lambda: self._client.find(NAMESPACE, name), self.namespaces.get(name))

    async def fresh_pool(self, ref: PoolRef) -> Pool | None:
        return await self._live(
            lambda: self._client.find(ref.kind, ref.name, ref.namespace), self.pools.get(ref)
        )

    async def once_summarised(self, pool: Pool) -> Pool:
        """The pool with its first conditions, if it is so new that they are on their way."""
        created = datetime.fromisoformat(pool.metadata.creation_timestamp).timestamp()
        # The timestamp is in whole seconds, and by another machine's clock.
        left = min(NEW_POOL_SECONDS, created + 1 + NEW_POOL_SECONDS - self._client.clock.now())
        for _ in range(int(left / NEW_POOL_LOOK_SECONDS)):
            if find_condition(pool.status.conditions, SUPPORTED):
                break
            await asyncio.sleep(NEW_POOL_LOOK_SECONDS)
            pool = self.pools.get(pool.ref) or pool
        return pool

    async def fresh_pools_named(self, name: str) -> list[Pool]:
        async def ask() -> list[Pool]:
            scope = Scope(fields=f"metadata.name={name}")
            return [
                pool for kind in (GPU_POOL, CLUSTER_GPU_POOL) for pool in await self._client.list(kind, scope)
            ]

        return await self._live(ask, self.pools.named(name))

    async def _live(self, ask: Callable[[], Awaitable[T]], cached: T) -> T:
        if not self._budget.try_take():
            return cached
        try:
            async with asyncio.timeout(LIVE_SECONDS):
                return await ask()
        except (ApiError, TimeoutError) as error:
            log.warning("answering from the cache, as the API server did not: %r", error)
            return cached
