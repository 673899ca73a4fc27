"""The objects that verdicts depend on, as plain JSON: none of the webhook's own types reads them."""

import msgspec

from gpuplane.api import names
from gpuplane.api.core import NAMESPACE
from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL
from gpuplane.kube.client import Client
from simulator.loadtest.cases import Json


class PoolFacts(msgspec.Struct):
    name: str
    # Empty for a ClusterGPUPool.
    namespace: str
    spec: Json
    total: int
    # The reason of Configured=False.
    unconfigured: str | None
    # The reason of Supported=False.
    unsupported: str | None = None

    @property
    def most_per_pod(self) -> int:
        return min(self.total, 32) if self.spec.get("backend") == "DRA" else self.total

    @property
    def kind(self) -> str:
        return "GPUPool" if self.namespace else "ClusterGPUPool"

    @property
    def resource(self) -> str:
        return self.prefix + self.name

    @property
    def prefix(self) -> str:
        return names.NAMESPACED_PREFIX if self.namespace else names.CLUSTER_PREFIX

    @property
    def other_prefix(self) -> str:
        return names.CLUSTER_PREFIX if self.namespace else names.NAMESPACED_PREFIX


class Snapshot(msgspec.Struct):
    pools: list[PoolFacts]
    # Namespaces that may use pools, and the others.
    enabled: list[str]
    disabled: list[str]


async def read_snapshot(client: Client) -> Snapshot:
    """Three lists. What is being deleted is left out, as it may be gone before the test ends."""
    namespaces, *pools = [
        [obj for obj in await client.list(kind.view(dict)) if not obj["metadata"].get("deletionTimestamp")]
        for kind in (NAMESPACE, GPU_POOL, CLUSTER_GPU_POOL)
    ]
    marks = {
        n["metadata"]["name"]: n["metadata"].get("labels", {}).get(names.ENABLED_LABEL) for n in namespaces
    }
    facts = (_facts(pool) for of_one_kind in pools for pool in of_one_kind)
    return Snapshot(
        pools=sorted(facts, key=lambda pool: (pool.name, pool.namespace)),
        enabled=sorted(name for name, mark in marks.items() if mark == "true"),
        disabled=sorted(name for name, mark in marks.items() if mark != "true"),
    )


def _facts(pool: Json) -> PoolFacts:
    status = pool.get("status", {})
    failed = {c["type"]: c["reason"] for c in status.get("conditions", ()) if c["status"] == "False"}
    return PoolFacts(
        name=pool["metadata"]["name"],
        namespace=pool["metadata"].get("namespace", ""),
        spec=pool["spec"],
        total=status.get("capacity", {}).get("total", 0),
        unconfigured=failed.get("Configured"),
        unsupported=failed.get("Supported"),
    )
