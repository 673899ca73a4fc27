"""Keeps a DeviceClass for each DRA pool, and none for any other name."""

from contextlib import suppress

from gpuplane.api import dra, names
from gpuplane.api.conditions import Finding
from gpuplane.api.pool import Backend, Pool
from gpuplane.controllers.context import Context
from gpuplane.controllers.dra.device_class import DEVICE_CLASS, DeviceClass, class_manifest, class_spec
from gpuplane.controllers.dra.feature import AWAIT_FEATURE_SECONDS, GATE_OFF, refusal
from gpuplane.controllers.support import ALL_WELL
from gpuplane.kube.errors import ApiError, NotFound
from gpuplane.kube.informer import Informer
from gpuplane.kube.queue import WorkQueue


def is_dra(pool: Pool | None) -> bool:
    return pool is not None and pool.spec.backend is Backend.DRA


class Classes:
    """Keyed by the pool's name. Of pools whose names collide, the winner decides."""

    def __init__(self, context: Context) -> None:
        self.queue: WorkQueue[str] = WorkQueue("device-class", self._reconcile)
        self.informer = Informer(context.client, DEVICE_CLASS)
        self._context = context
        self._feature: Finding | None = None
        # By name: the UID of the pool whose class was last attended to, and what came of that.
        self._outcomes: dict[str, tuple[str, Finding]] = {}
        self._by_resource = self.informer.index(lambda c: (c.resource_name,) if c.resource_name else ())
        self._pools = [
            informer.index(lambda pool: (pool.metadata.name,) if is_dra(pool) else ())
            for informer in context.cache.pools.informers
        ]
        self.informer.on_change(self._on_class)
        self.informer.on_synced(self._revisit)
        context.cache.pools.on_change(self._on_pool)

    @property
    def wanted(self) -> bool:
        return any(index.keys() for index in self._pools)

    def set_feature(self, feature: Finding) -> None:
        if feature != self._feature:
            self._feature = feature
            self._revisit()

    def finding(self, pool: Pool) -> Finding | None:
        winner = self._context.cache.winner(pool.metadata.name)
        if self._feature != ALL_WELL or (winner and winner.ref != pool.ref):
            return self._feature
        uid, found = self._outcomes.get(pool.metadata.name, ("", None))
        return found if uid == pool.metadata.uid else None

    def _revisit(self) -> None:
        for index in self._pools:
            for name in index.keys():  # noqa: SIM118
                self.queue.add(name)
                self._context.support.on_change(name)

    def _on_pool(self, old: Pool | None, new: Pool | None) -> None:
        # Any pool may win the name from a DRA pool, or lose it to one.
        if (pool := new or old) and (
            is_dra(old) or any(map(is_dra, self._context.cache.pools.named(pool.metadata.name)))
        ):
            self.queue.add(pool.metadata.name)

    def _on_class(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        for seen in filter(None, (old, new)):
            if seen.metadata.name.endswith(dra.CLASS_SUFFIX):
                self.queue.add(seen.metadata.name.removesuffix(dra.CLASS_SUFFIX))
            if seen.resource_name.startswith((names.NAMESPACED_PREFIX, names.CLUSTER_PREFIX)):
                self.queue.add(seen.resource_name.partition("/")[2])

    async def _reconcile(self, name: str) -> None:
        if not self.informer.synced:
            return
        pool, found = self._context.cache.winner(name), self.informer.get(dra.class_name(name))
        if pool is None or not is_dra(pool):
            self._outcomes.pop(name, None)
            await self._remove(found)
        # `gpuplane uninstall` has been here, and nobody has given the pool a GPU since.
        elif names.RELEASED in pool.metadata.annotations and not pool.status.capacity.total:
            self._note(pool, ALL_WELL)
            await self._remove(found)
        elif self._feature == ALL_WELL:
            try:
                self._note(pool, await self._keep(pool, found))
            except ApiError as error:
                if not (finding := refusal(error)):
                    raise
                self._note(pool, finding)
                # Nothing tells us when the policy or role that refused it changes.
                self.queue.add(name, after=AWAIT_FEATURE_SECONDS)

    async def _remove(self, found: DeviceClass | None) -> None:
        if found and found.marked and not found.metadata.deletion_timestamp:
            with suppress(NotFound):
                await self._context.client.delete_unchanged(DEVICE_CLASS, found.metadata)

    async def _keep(self, pool: Pool, found: DeviceClass | None) -> Finding:
        client, name, spec = self._context.client, pool.metadata.name, class_spec(pool)
        if found is None:
            found = self.informer.remember(await client.create(DEVICE_CLASS, class_manifest(pool)))
        # One that has lost its label still selects by this pool's UID.
        elif not found.marked and found.spec.get("selectors") != spec["selectors"]:
            return _conflict(found, "has the name of this pool's class")
        elif found.spec != spec or found.metadata.labels.get(names.POOL_LABEL) != name:
            repair = {
                "metadata": {"labels": {names.POOL_LABEL: name}},
                "spec": dict.fromkeys(found.spec) | spec,
            }
            found = self.informer.remember(await client.patch_unchanged(DEVICE_CLASS, found.metadata, repair))
        if not found.resource_name:
            # One API server of several may have the gate off.
            self.queue.add(name, after=AWAIT_FEATURE_SECONDS)
            return GATE_OFF
        for rival in self._by_resource[found.resource_name]:
            if rival.metadata.name != found.metadata.name:
                return _conflict(rival, f"also answers requests for {found.resource_name}")
        return ALL_WELL

    def _note(self, pool: Pool, finding: Finding) -> None:
        name, outcome = pool.metadata.name, (pool.metadata.uid, finding)
        if self._outcomes.get(name) != outcome:
            self._outcomes[name] = outcome
            self._context.support.on_change(name)


def _conflict(foreign: DeviceClass, what: str) -> Finding:
    return Finding(
        False,
        "DeviceClassConflict",
        f"DeviceClass {foreign.metadata.name} is not gpuplane's, and {what}; "
        "delete it, or create this pool again under another name",
    )
