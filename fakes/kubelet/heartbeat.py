"""Keeps a fake Node Ready in the eyes of a real controller manager."""

import asyncio
import logging

from fakes.kubelet.kubelet import READY
from gpuplane.api.core import LEASE, NODE
from gpuplane.api.meta import Object
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError, NotFound

log = logging.getLogger(__name__)

LEASE_NAMESPACE = "kube-node-lease"
# A real kubelet's figures.
RENEW_SECONDS = 10.0
LEASE_SECONDS = 40

_NODE = NODE.view(Object)


async def keep_alive(client: Client, node: str) -> None:
    """Ends when the Node is deleted."""
    loop = asyncio.get_running_loop()
    renewed_at = loop.time()
    while True:
        try:
            await _renew(client, node)
            # After a gap the Node may have been marked Unknown, which only its kubelet can undo.
            if loop.time() - renewed_at > 3 * RENEW_SECONDS:
                ready = {**READY, "lastHeartbeatTime": client.clock.timestamp()}
                await client.patch(_NODE, node, {"status": {"conditions": [ready]}}, subresource="status")
            renewed_at = loop.time()
        except NotFound:
            return
        except ApiError as error:
            log.warning("renewing the Lease of %s: %s", node, error)
        await asyncio.sleep(client.clock.jitter(RENEW_SECONDS * 2 / 3))


async def _renew(client: Client, node: str) -> None:
    spec = {
        "holderIdentity": node,
        "leaseDurationSeconds": LEASE_SECONDS,
        "renewTime": client.clock.micro_timestamp(),
    }
    try:
        await client.patch(LEASE, node, {"spec": spec}, namespace=LEASE_NAMESPACE)
    except NotFound:
        owner = {"ownerReferences": [_NODE.reference((await client.get(_NODE, node)).metadata)]}
        await client.create(LEASE, LEASE.manifest(node, namespace=LEASE_NAMESPACE, metadata=owner, spec=spec))
