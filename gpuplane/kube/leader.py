"""Leader election on a Lease."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from gpuplane.api.core import LEASE, Lease
from gpuplane.kube.client import Client
from gpuplane.kube.errors import AlreadyExists, ApiError, Conflict, NotFound
from gpuplane.tasks import TaskScope, Work

log = logging.getLogger(__name__)

LEASE_SECONDS = 15


class LeadershipLost(Exception):
    pass


class LeaderElector:
    """Compares no two clocks: a Lease has expired once we have seen it unchanged for its term."""

    def __init__(
        self, client: Client, *, namespace: str, name: str, identity: str, lease_seconds: int = LEASE_SECONDS
    ) -> None:
        self._client = client
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._lease_seconds = lease_seconds
        # Kubernetes' own proportions: 2 s and 10 s of a 15 s term. The rest is the margin in which a
        # leader that cannot renew has stopped and no other has yet started.
        self._retry = lease_seconds * 2 / 15
        self._deadline = lease_seconds * 2 / 3
        self._seen: Lease | None = None
        self._seen_at = 0.0
        # Whether a claim of ours may have landed, with or without an answer.
        self._claimed = False
        # Why this replica could not lead if it had to, or None.
        self.trouble: str | None = "the Lease has not been read yet"

    async def run(self, work: Callable[[], Work]) -> None:
        """Wait for the Lease, then hold it while `work` runs. Raises `LeadershipLost` if it slips away."""
        try:
            acquired_at = await self._acquire()
            log.info("%s leads", self._identity)
            async with TaskScope() as scope:
                scope.spawn(self._keep(acquired_at))
                await work()
        finally:
            if self._claimed:
                await self._release()

    async def _acquire(self) -> float:
        loop = asyncio.get_running_loop()
        while True:
            started = loop.time()
            try:
                async with asyncio.timeout(self._deadline):
                    acquired = await self._try_acquire()
                self.trouble = None
                if acquired:
                    return started
            except (Conflict, AlreadyExists):
                log.debug("another replica was quicker")
            except (ApiError, TimeoutError) as error:
                self._note(error)
            # Twice as often as the leader renews: a takeover is late by up to two of these.
            await asyncio.sleep(self._retry / 2)

    def _note(self, error: Exception) -> None:
        self.trouble = f"the Lease {self._namespace}/{self._name}: {str(error) or 'no answer'}"
        log.warning("%s", self.trouble)

    async def _try_acquire(self) -> bool:
        client = self._client
        lease = await client.find(LEASE, self._name, self._namespace)
        now = asyncio.get_running_loop().time()
        if lease is None:
            # A leader whose Lease was deleted works on until its next renewal.
            if self._seen and now < self._seen_at + self._lease_seconds:
                return False
            manifest = LEASE.manifest(self._name, namespace=self._namespace, spec=self._claim(0))
            self._seen = await client.create(LEASE, manifest)
            return True
        if lease != self._seen:
            self._seen, self._seen_at = lease, now
        taken = lease.spec.holder_identity not in ("", self._identity)
        if taken and now < self._seen_at + lease.spec.lease_duration_seconds:
            return False
        claim = self._claim(lease.spec.lease_transitions + 1)
        self._seen = await client.patch_unchanged(LEASE, lease.metadata, {"spec": claim})
        return True

    def _claim(self, transitions: int) -> dict[str, object]:
        self._claimed = True
        now = self._client.clock.micro_timestamp()
        return {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._lease_seconds,
            "leaseTransitions": transitions,
            "acquireTime": now,
            "renewTime": now,
        }

    async def _keep(self, renewed_at: float) -> None:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout_at(renewed_at + self._deadline) as deadline:
                while True:
                    await asyncio.sleep(self._retry)
                    # The term counts from before the request: the server may have applied it at once.
                    started = loop.time()
                    try:
                        await self._write({"renewTime": self._client.clock.micro_timestamp()})
                        deadline.reschedule(started + self._deadline)
                        self.trouble = None
                    except ApiError as error:
                        self._note(error)
        except TimeoutError:
            raise LeadershipLost(f"the Lease could not be renewed for {self._deadline:g} s") from None

    async def _write(self, spec: dict[str, object]) -> None:
        """Change the Lease if it is still ours."""
        if self._seen and self._seen.spec.holder_identity == self._identity:
            with suppress(Conflict, NotFound):
                self._seen = await self._client.patch_unchanged(LEASE, self._seen.metadata, {"spec": spec})
                return
        # Either another replica took over, or an earlier write of ours landed without an answer.
        lease = await self._client.find(LEASE, self._name, self._namespace)
        if lease is None or lease.spec.holder_identity != self._identity:
            raise LeadershipLost("the Lease was taken over or deleted")
        self._seen = await self._client.patch_unchanged(LEASE, lease.metadata, {"spec": spec})

    async def _release(self) -> None:
        # If this fails, the Lease simply runs out.
        with suppress(ApiError, TimeoutError, LeadershipLost):
            async with asyncio.timeout(self._retry):
                await self._write({"holderIdentity": ""})
