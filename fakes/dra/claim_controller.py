"""The controller manager frees a claim's devices once its Pods are done, and deletes a generated one."""

from contextlib import suppress

from fakes.dra.kinds import CLAIM, FINALIZER, Claim
from gpuplane.api.core import POD
from gpuplane.kube.client import Client
from gpuplane.kube.errors import NotFound
from gpuplane.kube.informer import Informer
from gpuplane.kube.queue import WorkQueue
from gpuplane.tasks import run_together

USER = "system:serviceaccount:kube-system:resource-claim-controller"
WORKERS = 16


class ClaimController:
    """Like that of 1.34, it does not notice that a Pod with only extended resources has ended.

    It looks at a claim when the claim changes, as one does when the garbage collector deletes it.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._claims = Informer(client, CLAIM)
        self._queue: WorkQueue[tuple[str, str]] = WorkQueue("resource claims", self._reconcile)

    async def run(self) -> None:
        self._claims.on_change(self._on_claim)
        await run_together(self._claims.run(), self._queue.run(WORKERS))

    def _on_claim(self, _: Claim | None, claim: Claim | None) -> None:
        if claim:
            self._queue.add((claim.metadata.name, claim.metadata.namespace))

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
        pod = await self._client.find(POD, name, namespace)
        if pod is None or pod.metadata.uid != uid:
            return True
        return pod.status.finished or bool(pod.metadata.deletion_timestamp and not pod.spec.node_name)
