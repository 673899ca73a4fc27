"""docs/deploy.md, followed on a real node: the chart's own Pods run, and only the image and GPUs stand in."""

import asyncio
import json
import os
import re
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest

from fakes.nvml.machine import Machine
from fakes.nvml.models import MODELS
from gpuplane.api.core import NODE
from gpuplane.api.crds import KINDS
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import GPU_POOL, Capacity
from gpuplane.clock import Clock
from gpuplane.kube.client import Client, Scope
from testbed.node.images import BUSYBOX
from testbed.node.product_image import CHECKOUT, product_image
from testbed.waiting import eventually
from tests.kubelet.page import Shell, shell_blocks
from tests.kubelet.sides import RAW_POD, becomes
from tests.support.cluster import condition
from tests.support.opener import Opener

pytestmark = pytest.mark.kubelet

IMAGE, OLD_TAG, NEW_TAG = "localhost/gpuplane", "1", "2"
MODEL, GPUS = "H100-80GB", 3
SYSTEM = "gpuplane-system"
COMPONENTS = ["agent", "controller", "controller", "webhook", "webhook"]
DOCTOR = f"kubectl exec --namespace {SYSTEM} daemonset/gpuplane-agent -- gpuplane doctor"

TRAINING_POD = f"""kubectl apply --filename - <<'END'
apiVersion: v1
kind: Pod
metadata: {{name: training, namespace: team-a}}
spec:
  containers:
    - name: main
      image: {BUSYBOX}
      command: [sh, -c, 'trap exit TERM; echo $NVIDIA_VISIBLE_DEVICES; sleep inf & wait']
      resources:
        limits: {{gpu.deckhouse.io/train: 1}}
END
kubectl wait pod/training --namespace team-a --for=condition=Ready --timeout=2m"""


class Reader:
    """Someone with the page, a shell and a cluster."""

    def __init__(self, node, shell, client):
        self.node, self.shell, self.client = node, shell, client
        self.unread = shell_blocks(CHECKOUT / "docs/deploy.md")
        self.gpus = [gpu.uuid for gpu in Machine(node.name, MODELS[MODEL], GPUS).gpus]

    def next_block(self, heading):
        found, block = self.unread.pop(0)
        assert found == heading, "the page has changed, and this test must follow it"
        return block

    async def follow(self, heading):
        return await self.shell.run(self.next_block(heading))

    async def system_pods(self):
        return await self.client.list(RAW_POD, Scope(SYSTEM))

    async def runs_only(self, tag):
        """Waits until every replica is ready at this version, and checks that none has ever crashed."""

        async def summary():
            return sorted(
                (spec["name"], spec["image"], status["ready"], status["restartCount"])
                for pod in await self.system_pods()
                for spec in pod["spec"]["containers"]
                for status in pod["status"].get("containerStatuses", [{"ready": False, "restartCount": 0}])
            )

        await becomes(summary, [(name, f"{IMAGE}:{tag}", True, 0) for name in COMPONENTS], within=120)

    async def has_probed_the_webhooks(self):
        """A kubelet that starts takes them out of their Service until it has."""
        command = 'kubectl get --raw "/api/v1/nodes/$NODE/proxy/metrics/probes" || true'
        passed = r'container="webhook".*probe_type="Readiness",result="successful"'
        return len(re.findall(passed, await self.shell.run(command))) == COMPONENTS.count("webhook")

    async def has_logged_no_error(self):
        for pod in await self.system_pods():
            # A kubelet that has just started has no log of a Pod that it has yet to take on.
            command = f"kubectl logs --namespace {SYSTEM} {pod['metadata']['name']} || true"
            log = await eventually(partial(self.shell.run, command))
            entries = [json.loads(line) for line in log.splitlines()]
            assert entries and [entry for entry in entries if entry["level"].lower() == "error"] == []

    async def training_container(self):
        pod = await self.client.get(RAW_POD, "training", "team-a")
        (container,) = pod["status"]["containerStatuses"]
        return container["containerID"], container["restartCount"], list(container["state"])

    async def allocatable(self):
        return (await self.client.get(NODE, self.node.name)).status.allocatable.get("gpu.deckhouse.io/train")

    async def taints(self):
        node = await self.client.get(NODE, self.node.name)
        return [(taint.key, taint.effect) for taint in node.spec.taints]

    async def capacity(self):
        return (await self.client.get(GPU_POOL, "train", "team-a")).status.capacity

    async def states(self):
        return [device.status.state for device in await self.client.list(GPU_DEVICE)]

    async def driver(self):
        return condition(await self.client.get(GPU_NODE_STATE, self.node.name), "DriverReady")


@pytest.fixture
def reader(real):
    # In place of building, pushing and pulling.
    real.load(product_image(f"{IMAGE}:{OLD_TAG}", real.busybox))
    real.tag(f"{IMAGE}:{OLD_TAG}", f"{IMAGE}:{NEW_TAG}")
    environment = real.plane.environment()
    environment.pop("RUNTIME_CLASS", None)
    environment |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}",
        "NODE": real.name,
        "IMAGE": IMAGE,
        "TAG": OLD_TAG,
        "HARDWARE": f"fake:{MODEL}:{GPUS}",
    }

    @asynccontextmanager
    async def open_reader():
        transport = real.plane.transport()
        try:
            async with Shell.running(CHECKOUT, environment) as shell:
                yield Reader(real, shell, Client(transport, clock=Clock()))
        finally:
            await transport.close()

    yield Opener(open_reader)
    for log in sorted(real.sandbox.folder.glob(f"log/pods/{SYSTEM}_*/*/*.log")):
        print(log, *log.read_text().splitlines()[-20:], sep="\n")


async def test_the_page_leads_from_helm_install_to_a_pod_on_a_pool_and_back(reader):
    """One test, because each step needs the cluster as the step before left it."""
    await install(reader)
    hello = reader.next_block("Run a Pod")
    await run_hello(reader, hello, expecting=reader.gpus[0])
    training = await start_training_and_restart_the_kubelet(reader)
    await run_hello(reader, hello, expecting=reader.gpus[1])
    await upgrade(reader)
    await run_hello(reader, hello, expecting=reader.gpus[1])
    await lose_and_regain_the_driver(reader)
    await switch_to_cdi(reader, hello)
    assert await reader.training_container() == training
    await remove(reader)
    assert reader.unread == []


async def install(reader):
    assert reader.next_block("Build the image").startswith("docker build")
    await reader.follow("Install")
    await reader.follow("Start the agent on a node")
    await reader.runs_only(OLD_TAG)
    await reader.follow("Make a pool, and give it a GPU")
    await becomes(reader.allocatable, "1")
    await becomes(reader.taints, [("nvidia.com/gpu", "NoSchedule")])
    await reader.shell.run(DOCTOR)


async def run_hello(reader, block, *, expecting):
    await reader.shell.run("kubectl delete pod hello --namespace team-a --ignore-not-found")
    assert (await reader.shell.run(block)).splitlines()[-2:] == [expecting, expecting]


async def start_training_and_restart_the_kubelet(reader):
    await reader.shell.run(TRAINING_POD)
    await becomes(partial(reader.shell.run, "kubectl logs training --namespace team-a"), reader.gpus[0])
    training = await reader.training_container()
    await becomes(reader.capacity, Capacity(total=1, used=1, available=0))

    await asyncio.to_thread(reader.node.restart_kubelet)
    await eventually(reader.has_probed_the_webhooks, every=0.5)
    await reader.runs_only(OLD_TAG)
    await reader.shell.run(
        """GPU=$(kubectl get gpudevices --output jsonpath='{.items[1].metadata.name}')
        kubectl annotate gpudevice "$GPU" gpu.deckhouse.io/assignment=train"""
    )
    await becomes(reader.allocatable, "2")
    await reader.runs_only(OLD_TAG)
    await reader.has_logged_no_error()
    assert await reader.training_container() == training
    return training


async def upgrade(reader):
    await reader.shell.run(f"TAG={NEW_TAG}")
    await reader.follow("Upgrade")
    await reader.runs_only(NEW_TAG)
    await becomes(reader.allocatable, "2")
    await becomes(reader.states, ["Assigned", "Assigned", "Ready"])


async def lose_and_regain_the_driver(reader):
    """By default the agent opens real NVML. It may look only in the node's own /run, where there is none."""
    change = f"helm upgrade gpuplane deploy/chart --namespace {SYSTEM} --reset-then-reuse-values --set-string"
    await reader.shell.run(f"{change} 'agent.hardware=nvml,agent.driverRoots={{/run/nvidia/driver}}'")
    await becomes(reader.driver, ("False", "DriverMissing"))
    await becomes(reader.states, ["Faulted"] * GPUS)
    await becomes(reader.allocatable, "0")
    await reader.runs_only(NEW_TAG)
    verdict = await reader.shell.run(f"{DOCTOR} || echo status $?")
    assert "libnvidia-ml.so.1" in verdict and verdict.endswith("status 1")

    await reader.shell.run(f'{change} agent.hardware="$HARDWARE"')
    await becomes(reader.states, ["Assigned", "Assigned", "Ready"])
    await becomes(reader.allocatable, "2")
    await reader.runs_only(NEW_TAG)
    await reader.has_logged_no_error()


async def switch_to_cdi(reader, hello):
    assert "cdi-directory" in await reader.follow("Switch to CDI")
    await becomes(reader.allocatable, "2")
    show = '$(test -c /dev/nvidia1 && echo "$GPUPLANE_DEVICE_1")'.replace("$", r"\$")
    await run_hello(reader, hello.replace(r"\$NVIDIA_VISIBLE_DEVICES", show), expecting=reader.gpus[1])


async def remove(reader):
    await reader.shell.run("kubectl delete pod training --namespace team-a")
    await reader.follow("Remove")
    await becomes(reader.system_pods, [])
    await becomes(reader.allocatable, "0")
    assert await reader.taints() == []
    assert [device.status.pool_ref for device in await reader.client.list(GPU_DEVICE)] == [None] * GPUS
    assert await reader.client.find(GPU_POOL, "train", "team-a")
    definitions = "kubectl get crd --output name"
    assert len((await reader.shell.run(definitions)).split()) == len(KINDS)

    await reader.follow("Remove")
    assert await reader.shell.run(definitions) == ""
