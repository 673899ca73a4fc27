"""From nothing to a running Pod, with the real controllers, webhooks and agent on either server."""

import random

from agent.hardware.nvml import NvmlHardware
from agent.run import run_agent
from fakes.kubelet.kubelet import Kubelet
from fakes.nvml.library import FakeNvml
from fakes.nvml.machine import Machine, slot_address
from fakes.nvml.models import MODELS
from fakes.scheduler import Scheduler
from gpuplane.admission.manifests import AGENT_USER, NODE_NAME_CLAIM
from gpuplane.api import names
from gpuplane.api.core import LEASE, NODE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import GPU_POOL, Capacity
from gpuplane.controllers.manager import run_controller
from gpuplane.controllers.settings import ControllerSettings
from gpuplane.tasks import TaskScope
from testbed.waiting import eventually
from tests.support.cluster import condition
from tests.support.manifests import pod, pool


async def test_a_pod_runs_on_a_mig_instance_of_an_annotated_gpu(guarded):
    client, name = guarded.client, guarded.name
    machine = Machine(name, MODELS["A100-80GB"], 2)
    device = names.device_name(name, slot_address(0))

    def shows(kind, key, namespace, test):
        async def holds():
            found = await client.find(kind, key, namespace)
            return found and test(found)

        return eventually(holds)

    async with TaskScope() as scope:
        # The release at the end is given up after 2/15 of the term.
        settings = ControllerSettings(lease_seconds=150)
        scope.spawn(run_controller(client=client, settings=settings, identity="a", namespace=name))
        scope.spawn(Scheduler(client).run())
        kubelet = Kubelet(machine, client=client, scope=scope, labels={}, rng=random.Random(1))
        await kubelet.register()
        agent = guarded.connect(AGENT_USER, {NODE_NAME_CLAIM: name})
        hardware = NvmlHardware(FakeNvml(machine), machine)
        scope.spawn(run_agent(client=agent, node=name, hardware=hardware, kubelet=kubelet.devices))
        await client.create(GPU_POOL, pool(name, name, profile="2g.20gb", slices=2))
        await shows(GPU_NODE_STATE, name, "", lambda s: condition(s, "ReadyForPooling") == ("True", "Ready"))

        await client.patch(GPU_DEVICE, device, {"metadata": {"annotations": {names.ASSIGNMENT: name}}})
        await shows(GPU_DEVICE, device, "", lambda d: d.status.state == "Assigned")
        await client.create(POD, pod("job", name, {f"gpu.deckhouse.io/{name}": "1"}))
        await shows(POD, "job", name, lambda p: p.status.phase == "Running")
        await shows(GPU_POOL, name, name, lambda p: p.status.capacity == Capacity(6, 1, 5))
        assert [process.owner for process in machine.gpus[0].all_processes()] == [f"{name}/job"]
        await shows(NODE, name, "", lambda n: [taint.key for taint in n.spec.taints] == ["nvidia.com/gpu"])

        await client.delete(POD, "job", name)
        await client.patch(GPU_DEVICE, device, {"metadata": {"annotations": {names.ASSIGNMENT: None}}})
        await shows(GPU_POOL, name, name, lambda p: p.status.capacity == Capacity(0, 0, 0))
        await shows(GPU_NODE_STATE, name, "", lambda s: not s.status.report.original_mig_modes)
        assert not machine.gpus[0].mig_enabled
        await shows(NODE, name, "", lambda n: not n.spec.taints)
    assert (await client.get(LEASE, names.LEASE_NAME, name)).spec.holder_identity == ""
