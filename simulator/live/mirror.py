"""A copy of a run's part of a real cluster, in the form that the checker and the report read."""

from collections.abc import Callable
from typing import Any

from fakes.apiserver.resources import Json, from_definition
from fakes.apiserver.storage import Storage
from fakes.apiserver.table import Table, decode
from gpuplane.api import crds, dra, names
from gpuplane.api.core import NODE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.meta import Kind, Object, ObjectMeta
from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL, Backend
from gpuplane.kube.client import EVERYTHING, Client, Scope
from gpuplane.kube.errors import NotFound
from simulator.live.share import FAKE_TAINT, RUN_LABEL, SHARD_LABEL
from simulator.scenario.plan import Plan


class Mirror:
    def __init__(self, client: Client, plan: Plan, selector: str) -> None:
        self.storage = Storage(client.clock, on_admission_change=lambda: None)
        for resource in map(from_definition, crds.definitions()):
            self.storage.tables[resource.plural] = Table(resource)
        self._client = client
        self._mine = Scope(labels=selector)
        self._nodes = {node.name for node in plan.nodes}
        self._namespaces = {pod.namespace for pod in plan.pods}
        self._uses_dra = any(pool.spec.backend is Backend.DRA for pool in plan.pools)

    async def copy_pools(self) -> None:
        for kind in (GPU_POOL, CLUSTER_GPU_POOL):
            await self._copy(kind, EVERYTHING)

    async def copy(self) -> None:
        await self._copy(GPU_DEVICE, EVERYTHING, lambda m: m.labels.get(names.NODE_LABEL) in self._nodes)
        await self._copy(NODE, self._mine)
        await self._copy(POD, self._mine)
        await self.copy_pools()
        if self._uses_dra:
            try:
                await self._copy(dra.DEVICE_CLASS, EVERYTHING)
            except NotFound:
                self.storage.unserved = dra.DEVICE_CLASS.api_version.partition("/")[0]
                return
            await self._copy(dra.RESOURCE_SLICE, Scope(fields=f"spec.driver={dra.DRIVER}"))
            await self._copy(dra.RESOURCE_CLAIM, EVERYTHING, lambda m: m.namespace in self._namespaces)

    async def _copy(
        self, kind: Kind[Any], scope: Scope, wanted: Callable[[ObjectMeta], bool] = lambda _: True
    ) -> None:
        table, identify = Table(self.storage.tables[kind.plural].resource), kind.view(Object).decode
        async for page in self._client.cached_pages(kind, scope, not_older_than="0"):
            for raw in page.items or ():
                if wanted(metadata := identify(raw).metadata):
                    table.commit(metadata.key, _as_simulated(decode(raw)), int(metadata.resource_version))
        self.storage.tables[kind.plural] = table


def _as_simulated(obj: Json) -> Json:
    """Without what keeps a guest's Pods on its nodes, which the checker would take for a cause to wait."""
    obj["metadata"].pop("managedFields", None)
    spec = obj.get("spec", {})
    if "containers" in spec:
        selector = spec.pop("nodeSelector", {})
        if own := {key: value for key, value in selector.items() if key not in (RUN_LABEL, SHARD_LABEL)}:
            spec["nodeSelector"] = own
    elif "taints" in spec:
        spec["taints"] = [taint for taint in spec["taints"] if taint["key"] != FAKE_TAINT.key]
    return obj
