"""Has Kubernetes take back the units of a Pod that has ended.

In 1.34 its controller looks at a scheduler's claim only when the claim itself changes. A finished
Pod would keep its units until it is deleted, and one that has orphaned its claim would for ever.
So we change an annotation. The decision stays with that controller, and a stale cache here costs
no running Pod its units.
"""

from gpuplane.api import dra, names
from gpuplane.api.core import Pod
from gpuplane.api.meta import Object
from gpuplane.api.model import Model
from gpuplane.controllers.context import Context
from gpuplane.kube.informer import Informer
from gpuplane.kube.pacing import backoff
from gpuplane.kube.queue import WorkQueue

# Time for the garbage collector, or a later Kubernetes, to make our write needless.
GRACE_SECONDS = 0.5
# That controller may have seen our write before the Pod's end.
FIRST_REPEAT_SECONDS = 2.0
LONGEST_REPEAT_SECONDS = 300.0


class _Result(Model, frozen=True):
    driver: str


class _Results(Model, frozen=True):
    results: tuple[_Result, ...] = ()


class _Allocation(Model, frozen=True):
    devices: _Results = _Results()


class _Status(Model, frozen=True):
    allocation: _Allocation = _Allocation()
    reserved_for: tuple[dra.Consumer, ...] = ()


class _Claim(Object, frozen=True):
    status: _Status = _Status()

    @property
    def holders(self) -> tuple[dra.Consumer, ...]:
        """None for another driver's claim."""
        ours = any(result.driver == dra.DRIVER for result in self.status.allocation.devices.results)
        return self.status.reserved_for if ours else ()


class Claims:
    """Keyed by the claim's name and namespace."""

    def __init__(self, context: Context) -> None:
        self.queue: WorkQueue[tuple[str, str]] = WorkQueue("claims", self._reconcile)
        self.informer = Informer(context.client, dra.RESOURCE_CLAIM.view(_Claim))
        self._context = context
        self._by_pod = self.informer.index(lambda claim: (holder.uid for holder in claim.holders))
        self._reminders: dict[tuple[str, str], int] = {}

    def listen(self) -> None:
        self.informer.on_change(self._on_claim)
        self._context.cache.pods.on_change(self._on_pod)

    def _on_claim(self, old: _Claim | None, new: _Claim | None) -> None:
        if new and not (old and old.holders == new.holders) and self._abandoned(new):
            self._add(new)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and (not new or new.status.finished or new.metadata.uid != old.metadata.uid):
            for claim in self._by_pod[old.metadata.uid]:
                self._add(claim)

    def _add(self, claim: _Claim) -> None:
        self.queue.add((claim.metadata.name, claim.metadata.namespace), after=GRACE_SECONDS)

    def _abandoned(self, claim: _Claim) -> bool:
        for holder in claim.holders:
            pod = self._context.cache.pods.get(holder.name, claim.metadata.namespace)
            if pod is None or pod.metadata.uid != holder.uid or pod.status.finished:
                return True
        return False

    async def _reconcile(self, key: tuple[str, str]) -> None:
        claim = self.informer.get(*key)
        if claim is None or not self._abandoned(claim):
            self._reminders.pop(key, None)
            return
        client = self._context.client
        reminder = {"metadata": {"annotations": {names.POD_ENDED: client.clock.timestamp()}}}
        await client.patch_unchanged(self.informer.kind, claim.metadata, reminder)
        count = self._reminders[key] = self._reminders.get(key, 0) + 1
        self.queue.add(key, after=backoff(count, first=FIRST_REPEAT_SECONDS, most=LONGEST_REPEAT_SECONDS))
