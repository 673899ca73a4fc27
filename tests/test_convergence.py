"""Changes in any order, with no time to settle between them: nothing is held twice, and all converges."""

import asyncio
import random
from contextlib import suppress

import pytest

from gpuplane.api import names
from gpuplane.api.core import NODE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import PoolRef
from gpuplane.controllers.settings import ApprovalMode, ControllerSettings, DeviceApproval
from gpuplane.kube.errors import ApiError
from tests.support import manifests

POOLS = [PoolRef("a", "team-a"), PoolRef("a"), PoolRef("b"), PoolRef("c", "team-b")]
SPECS = [
    {},
    {"slices": 2},
    {"profile": "3g.40gb"},
    {"profile": "1g.10gb", "slices": 2},
    {"limit": 1},
    {"backend": "DRA"},
    {"nodeSelector": {"matchLabels": {"rack": "a"}}},
    {"deviceAssignment": {"autoApproveSelector": {"matchLabels": {"rack": "a"}}}, "limit": 2},
]
NODE_LABELS = [("rack", "a"), (names.ENABLED_LABEL, "false"), ("nvidia.com/mig.config", "all")]
DEVICE_MARKS = [
    ("labels", names.IGNORE_LABEL),
    ("annotations", names.CORDONED),
    ("annotations", names.RECHECK),
]
SETTINGS = [ControllerSettings(), ControllerSettings(DeviceApproval(ApprovalMode.AUTOMATIC), qps=3, burst=1)]


class Chaos:
    """Each step aims at a node, a device and a pool that are drawn anew."""

    def __init__(self, cluster, seed):
        self.cluster, self.client, self.world = cluster, cluster.client, cluster.world
        self.rng = random.Random(seed)
        self.pods = []

    async def step(self):
        rng = self.rng
        self.node, self.ref = rng.choice(list(self.world.nodes.values())), rng.choice(POOLS)
        self.device = self.cluster.device_name(
            rng.randrange(len(self.node.machine.gpus)), self.node.machine.name
        )
        common = [self.assign, self.assign, self.create_pool, self.start_pod]
        rare = [
            self.unassign,
            self.replace_pool,
            self.delete_pool,
            self.end_pod,
            self.label_node,
            self.mark_device,
            self.delete_record,
            self.restart_agent,
            self.restart_leader,
            self.disturb_node,
        ]
        with suppress(ApiError):
            await rng.choice(3 * common + rare)()
        await asyncio.sleep(rng.choice([0, 0, 0.01, 0.1, 0.35, 0.5, 2, 5]))

    def unassign(self, **annotations):
        annotations = {names.ASSIGNMENT: None, names.CLUSTER_ASSIGNMENT: None, **annotations}
        return self.client.patch(GPU_DEVICE, self.device, {"metadata": {"annotations": annotations}})

    def assign(self):
        return self.unassign(**{self.ref.claim.annotation: self.ref.name})

    def create_pool(self):
        return self.client.create(
            self.ref.kind, manifests.pool(self.ref.name, self.ref.namespace, **self.rng.choice(SPECS))
        )

    def delete_pool(self):
        return self.client.delete(self.ref.kind, self.ref.name, self.ref.namespace)

    async def replace_pool(self):
        await self.delete_pool()
        await self.create_pool()

    async def start_pod(self):
        pod = manifests.pod(
            f"job-{len(self.pods)}", self.ref.namespace or "team-a", {self.ref.claim.resource_name: "1"}
        )
        self.pods.append((await self.client.create(POD, pod)).metadata)

    async def end_pod(self):
        for pod in self.rng.sample(self.pods, min(3, len(self.pods))):
            await self.client.delete(POD, pod.name, pod.namespace)

    def label_node(self):
        key, value = self.rng.choice(NODE_LABELS)
        labels = {key: self.rng.choice([value, None, None])}
        return self.client.patch(NODE, self.node.machine.name, {"metadata": {"labels": labels}})

    def mark_device(self):
        field, key = self.rng.choice(DEVICE_MARKS)
        return self.client.patch(
            GPU_DEVICE, self.device, {"metadata": {field: {key: self.rng.choice(["true", None])}}}
        )

    def delete_record(self):
        return self.client.delete(
            *self.rng.choice([(GPU_DEVICE, self.device), (GPU_NODE_STATE, self.node.machine.name)])
        )

    async def restart_agent(self):
        await self.cluster.stop(self.node.agent)
        self.world.start_agent(self.node)

    async def restart_leader(self):
        await self.cluster.stop(self.world.controllers["controller-0"])
        self.world.start_controller("controller-0")

    async def disturb_node(self):
        self.rng.choice(
            [self.node.link.disconnect, self.node.link.reconnect, self.node.kubelet.devices.restart]
        )()


@pytest.mark.parametrize("controller_settings", SETTINGS, ids=["manual", "automatic and slow"])
@pytest.mark.parametrize("seed", range(20))
async def test_any_sequence_of_changes_converges_and_loses_no_wake_up(cluster, seed):
    cluster.disturbed = True
    nodes = [await cluster.add_node(gpus=3), await cluster.add_node("n2", "A100-80GB", gpus=2)]
    chaos = Chaos(cluster, seed)
    for _ in range(120):
        await chaos.step()
    for node in nodes:
        node.link.reconnect()
    await cluster.settle()
    await cluster.settle()
    assert cluster.world.checker.violations(disturbed=True) == []

    # A restart reconciles everything, so any write now is one that an event should have caused.
    writes = cluster.world.ledger.other_than("leases")
    await chaos.restart_leader()
    for node in nodes:
        await cluster.restart_agent(node)
    assert cluster.world.ledger.other_than("leases") == writes
