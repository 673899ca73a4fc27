"""The controller manager frees a claim's devices once its Pods are done, and deletes a generated one."""

from collections.abc import Iterator
from contextlib import suppress

from fakes.dra.kinds import CLAIM, FINALIZER, Claim
from gpuplane.api.core import POD, Pod
from gpuplane.kube.client import Client
from gpuplane.kube.errors import NotFound
from gpuplane.kube.informer import Informer
from gpuplane.kube.queue import WorkQueue
from gpuplane.tasks import TaskScope

USER = "system:serviceaccount:kube-system:resource-claim-controller"
WORKERS = 16


class ClaimController:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._claims = Informer(client, CLAIM)
        self._pods = Informer(client, POD)
        self._by_pod = self._claims.index(_pod_uids)
        self._queue: WorkQueue[tuple[str, str]] = WorkQueue("resource claims", self._reconcile)

    async def run(self) -> None:
        async with TaskScope() as scope:
            watching_pods = False

            def on_claim(_: Claim | None, claim: Claim | None) -> None:
                nonlocal watching_pods
                if claim:
                    self._add(claim)
                # A cluster without claims pays for no second watch on its Pods.
                if not watching_pods:
                    watching_pods = True
                    scope.spawn(self._pods.run())

            self._claims.on_change(on_claim)
            self._pods.on_change(self._on_pod)
            scope.spawn(self._claims.run())
            await self._pods.wait_synced()
            await self._queue.run(WORKERS)

    def _add(self, claim: Claim) -> None:
        self._queue.add((claim.metadata.name, claim.metadata.namespace))

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        for uid in dict.fromkeys(pod.metadata.uid for pod in (old, new) if pod):
            for claim in self._by_pod[uid]:
                self._add(claim)

    async def _reconcile(self, key: tuple[str, str]) -> None:
        if claim := self._claims.get(*key):
            with suppress(NotFound):
                await self._tidy(claim)

    async def _tidy(self, claim: Claim) -> None:
        client, (name, namespace) = self._client, (claim.metadata.name, claim.metadata.namespace)
        users = [u for u in claim.status.reserved_for if not await self._is_done(namespace, u.name, u.uid)]
        unwanted = not users and bool(
            claim.metadata.deletion_timestamp
            or (claim.pod and await self._is_done(namespace, claim.pod.name, claim.pod.uid))
        )
        left = len(users) < len(claim.status.reserved_for)
        if left or (unwanted and claim.status.allocation):
            status = {"reservedFor": users} if users else {"reservedFor": None, "allocation": None}
            claim = await client.patch_unchanged(
                CLAIM, claim.metadata, {"status": status}, subresource="status"
            )
        if not users and (left or unwanted) and FINALIZER in claim.metadata.finalizers:
            rest = [finalizer for finalizer in claim.metadata.finalizers if finalizer != FINALIZER]
            await client.patch_unchanged(CLAIM, claim.metadata, {"metadata": {"finalizers": rest or None}})
        if unwanted and not claim.metadata.deletion_timestamp:
            await client.delete(CLAIM, name, namespace, uid=claim.metadata.uid)

    async def _is_done(self, namespace: str, name: str, uid: str) -> bool:
        pod = self._pods.get(name, namespace)
        if pod is None or pod.metadata.uid != uid:
            # The cache may not have it yet.
            pod = await self._client.find(POD, name, namespace)
        if pod is None or pod.metadata.uid != uid:
            return True
        return pod.status.finished or bool(pod.metadata.deletion_timestamp and not pod.spec.node_name)


def _pod_uids(claim: Claim) -> Iterator[str]:
    yield from (user.uid for user in claim.status.reserved_for)
    if claim.pod:
        yield claim.pod.uid
