"""Reads from the cluster, each in the cheapest way that there is.

Lists come from the API server's cache, as one stream: with a selector, a paged list would make it
decode every object in etcd. The cache may be a moment behind, so every write carries the version
that it was decided on.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from gpuplane.api import names
from gpuplane.api.backends import PLAIN, POD_RULES, Units, units_asked, units_held
from gpuplane.api.core import POD as SMALL_POD
from gpuplane.api.core import Pod
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.meta import Kind, Object
from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL, Pool, PoolClaim, PoolRef
from gpuplane.kube.client import EVERYTHING, MAX_THROTTLED, Client, Scope
from gpuplane.kube.errors import ApiError, NotFound
from gpuplane.operate.gpu import Gpu, summarise
from gpuplane.operate.slices import OUR_SLICES, SLICE, Published
from gpuplane.operate.views import NODE, Node
from gpuplane.tasks import run_together

T = TypeVar("T")
N = TypeVar("N", bound=Object)

# Up to this many objects are read one by one; more are picked out of a list.
FEW = 256
# Each list costs the server a pass over its cache, so there are never many for one question.
FEW_LISTS = 8
NODES_PER_LIST = 64
CONCURRENCY = 16


class Use(NamedTuple):
    """A Pod's request. It waits if it has no node."""

    pod: str
    node: str
    pool: PoolRef
    units: int


async def each(
    items: Iterable[T], work: Callable[[T], Awaitable[object]], at_once: int = CONCURRENCY
) -> None:
    queue = iter(items)

    async def worker() -> None:
        for item in queue:
            await work(item)

    await run_together(*(worker() for _ in range(at_once)))


class Fleet:
    def __init__(
        self, client: Client, *, namespace: str = "default", on_read: Callable[[int], None] = lambda _: None
    ) -> None:
        self.client = client
        # The user's own, for when they name none.
        self.namespace = namespace
        # What the user may not read. An answer says so, rather than pass for whole.
        self.unreadable: dict[str, None] = {}
        self._on_read = on_read

    @property
    def notes(self) -> list[str]:
        if not self.unreadable:
            return []
        return [f"Left out, as you may not read them: {', '.join(self.unreadable)}."]

    async def if_allowed(self, what: str, read: Awaitable[T]) -> T | None:
        try:
            return await read
        except ApiError as error:
            if error.code != 403:
                raise
            self.unreadable[what] = None
            return None

    async def batches(self, kind: Kind[T], scope: Scope = EVERYTHING) -> AsyncGenerator[list[T], None]:
        for throttled in range(MAX_THROTTLED + 1):
            try:
                async with aclosing(self.client.cached_pages(kind, scope, not_older_than="0")) as pages:
                    async for page in pages:
                        if kind is GPU_DEVICE:
                            self._on_read(len(page.items or ()))
                        yield [kind.decode(item) for item in page.items or ()]
                return
            except ApiError as error:
                # It comes before any item, as when the server is still filling its cache.
                if error.code != 429 or throttled == MAX_THROTTLED:
                    raise
                await asyncio.sleep(error.retry_after or 1.0)

    async def all(self, kind: Kind[T], scope: Scope = EVERYTHING) -> list[T]:
        return [item async for batch in self.batches(kind, scope) for item in batch]

    async def count(self, kind: Kind[Any]) -> int | None:
        """Without reading them. None if the server does not say."""
        async with aclosing(self.client.pages(kind, size=1)) as pages:
            page = await anext(pages)
        remaining = page.metadata.remaining_item_count if page.metadata.next_page else 0
        return None if remaining is None else len(page.items or ()) + remaining

    async def named(self, kind: Kind[N], wanted: Collection[str]) -> dict[str, N]:
        """Those of the cluster-scoped objects that exist, by name."""
        found: dict[str, N] = {}

        async def get(name: str) -> None:
            if item := await self.client.find(kind, name):
                found[name] = item

        if len(wanted) <= FEW:
            await each(filter(None, wanted), get)
        else:
            wanted = set(wanted)
            async for batch in self.batches(kind):
                found |= {item.metadata.name: item for item in batch if item.metadata.name in wanted}
        return dict(sorted(found.items()))

    async def nodes(self, wanted: Collection[str]) -> dict[str, Node]:
        """Empty if the user may not read them."""
        return await self.with_slices(await self.if_allowed("Nodes", self.named(NODE, wanted)) or {})

    async def with_slices(self, nodes: dict[str, Node]) -> dict[str, Node]:
        """A node runs one backend, so only those that show no units can have them in ResourceSlices."""
        bare = [name for name, node in nodes.items() if not node.has_plugin_units]
        published = await self.if_allowed("ResourceSlices", self._published(bare))
        return nodes | {
            name: replace(nodes[name], published=published and published.on[name]) for name in bare
        }

    async def _published(self, nodes: Sequence[str]) -> Published:
        published = Published()
        narrowed = [f"{OUR_SLICES},spec.nodeName={node}" for node in nodes]
        # Before Kubernetes 1.34 there is no such API.
        with suppress(NotFound):
            for fields in narrowed if len(nodes) <= FEW_LISTS else [OUR_SLICES]:
                async for batch in self.batches(SLICE, Scope(fields=fields)):
                    published.add(batch)
        return published

    async def gpus(self, scope: Scope = EVERYTHING) -> list[Gpu]:
        return [summarise(device) async for batch in self.batches(GPU_DEVICE, scope) for device in batch]

    async def gpus_on(self, nodes: Collection[str]) -> list[Gpu]:
        wanted = set(nodes)
        return [gpu for scope in node_scopes(wanted) for gpu in await self.gpus(scope) if gpu.node in wanted]

    async def members(self, ref: PoolRef) -> list[Gpu]:
        found = await self.gpus(Scope(fields=f"status.poolRef.name={ref.name}"))
        return sorted((gpu for gpu in found if gpu.pool == ref), key=lambda gpu: gpu.name)

    async def held_back(self, ref: PoolRef) -> list[Gpu]:
        """GPUs that are annotated for the pool, and that it does not take."""
        unpooled = "status.poolRef.name="
        try:
            found = await self.gpus(Scope(fields=f"status.lastPoolRef.name={ref.name},{unpooled}"))
        except ApiError as error:
            if error.code != 400:
                raise
            # CRDs of an earlier release cannot select by that field.
            found = await self.gpus(Scope(fields=unpooled))
        return sorted((gpu for gpu in found if ref.claim in gpu.marks.claims), key=lambda gpu: gpu.name)

    async def pools(self, scope: Scope = EVERYTHING) -> list[Pool]:
        """Those that the user may read: a tenant's are those of their own namespace."""
        reads = [(CLUSTER_GPU_POOL, scope._replace(namespace="")), (GPU_POOL, scope)]
        found: list[Pool] = []
        refusals = []
        for kind, where in reads:
            try:
                found += await self.all(kind, where)
            except ApiError as error:
                if error.code != 403 or (kind is GPU_POOL and scope.namespace):
                    raise
                refusals.append(error)
                if kind is GPU_POOL and not where.namespace:
                    reads.append((GPU_POOL, scope._replace(namespace=self.namespace)))
        if len(refusals) == len(reads):
            raise refusals[-1]
        if refusals and not scope.fields:
            self.unreadable["other pools"] = None
        return sorted(found, key=lambda pool: (pool.metadata.namespace, pool.metadata.name))

    async def pools_of(self, refs: Collection[PoolRef]) -> dict[PoolRef, Pool]:
        if len(refs) > FEW:
            return {pool.ref: pool for pool in await self.pools()}
        found = {}

        async def get(ref: PoolRef) -> None:
            if pool := await self.client.find(ref.kind, ref.name, ref.namespace):
                found[ref] = pool

        await each(refs, get)
        return found

    async def uses_of(self, ref: PoolRef) -> list[Use] | None:
        """The pool's Pods that have not finished. None if the user may not read them."""
        scope = Scope(ref.namespace, labels=f"{names.POOL_LABEL}={ref.name}")
        uses = await self.if_allowed("Pods", self._uses([scope]))
        return uses and [use for use in uses if use.pool == ref]

    async def uses_on(self, nodes: Collection[str]) -> list[Use] | None:
        """The Pods of any pool on these nodes. The server has an index of Pods by node."""
        wanted = set(nodes)
        fields = [f"spec.nodeName={node}" for node in sorted(wanted)] if len(wanted) <= FEW else [""]
        scopes = [Scope(labels=names.POOL_LABEL, fields=field) for field in fields]
        uses = await self.if_allowed("Pods", self._uses(scopes))
        return uses and [use for use in uses if use.node in wanted]

    async def _uses(self, scopes: Sequence[Scope]) -> list[Use]:
        taken: list[tuple[str, str, PoolRef, Units]] = []

        async def read(scope: Scope) -> None:
            async for batch in self.batches(SMALL_POD, scope):
                taken.extend(
                    (pod.metadata.key, pod.spec.node_name, claim.seen_from(pod.metadata.namespace), units)
                    for pod in batch
                    if not pod.status.finished
                    for claim, units in _units(pod).items()
                )

        await each(scopes, read)
        # For most Pods, the backend makes no difference.
        in_doubt = {ref for _, _, ref, units in taken if units.summed != units.effective}
        pools = await self.if_allowed("pools", self.pools_of(in_doubt)) or {}
        rules = {ref: POD_RULES[pool.spec.backend] for ref, pool in pools.items()}
        uses = (Use(pod, node, ref, rules.get(ref, PLAIN).count(units)) for pod, node, ref, units in taken)
        return sorted(uses, key=lambda use: use.pod)


def _units(pod: Pod) -> dict[PoolClaim, Units]:
    if not pod.spec.node_name:
        return units_asked(pod.spec)
    return {claim: Units(held, held) for claim, held in units_held(pod).items()}


def node_scopes(nodes: Collection[str]) -> list[Scope]:
    """Lists that hold all the GPUs of these nodes."""
    if len(nodes) > NODES_PER_LIST * FEW_LISTS:
        return [EVERYTHING]
    values = sorted(map(names.node_label_value, nodes))
    groups = (values[start : start + NODES_PER_LIST] for start in range(0, len(values), NODES_PER_LIST))
    return [Scope(labels=f"{names.NODE_LABEL} in ({','.join(group)})") for group in groups]
