"""CDI on a real kubelet and containerd, as seen from inside containers."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest

from agent.cdi.choice import MARKER
from agent.cdi.injector import CdiInjector
from agent.cdi.nvidia import NvidiaEdits
from agent.engines.interface import Serving
from agent.engines.plugin import DevicePlugin
from agent.hardware.interface import Partition
from fakes.nvml.machine import slot_address
from gpuplane.api import names
from gpuplane.api.core import POD
from gpuplane.api.pool import CLUSTER_GPU_POOL
from gpuplane.controllers.manager import run_controller
from gpuplane.controllers.settings import ControllerSettings
from testbed import nvidia_files
from testbed.node.images import busybox_image
from testbed.nvidia_files import NvidiaFiles, toolkit_spec
from testbed.waiting import install_crds
from tests.kubelet.sides import NAMESPACE, RealSide, becomes
from tests.support import manifests
from tests.support.opener import Opener

pytestmark = pytest.mark.kubelet

CUDA_IMAGE = "localhost/cuda:test"
CONTROL = "/dev/nvidiactl"


class CdiNode(RealSide):
    async def start(self, real):
        await super().start(real)
        self.real = real
        # Not by way of /var/run, an absolute link that would lead out of the node.
        self.folder = real.sandbox.path("/run/cdi")

    async def kubectl(self, *arguments):
        return await asyncio.to_thread(self.real.plane.run, "kubectl", *arguments)

    def start_agent(self, injection):
        self._agent = self.real.sandbox.start(
            Path(sys.executable).with_name("gpuplane"),
            *("agent", "--node-name", self.name, "--kubeconfig", self.real.plane.kubeconfig),
            *("--hardware", "fake:H100-80GB:3", "--injection", injection),
        )

    def stop_agent(self):
        self.real.sandbox.kill(self._agent)

    async def assign(self, slot, pool, units):
        device = f"gpudevice/{names.device_name(self.name, slot_address(slot))}"
        await self.kubectl("wait", device, "--for=create", "--timeout=2m")
        await self.kubectl("annotate", device, "--overwrite", f"cluster.gpu.deckhouse.io/assignment={pool}")
        await self.shows(f"cluster.gpu.deckhouse.io/{pool}", capacity=units, allocatable=units)

    async def run_cuda(self, pool=None, units=1, *, resource=None):
        resource = resource or (pool and f"cluster.gpu.deckhouse.io/{pool}")
        command = ["sh", "-c", "trap exit TERM; sleep inf & wait"]
        main = manifests.container(
            {resource: str(units)} if resource else {}, image=CUDA_IMAGE, command=command
        )
        self.pods.append(pod := self.new_name())
        spec = {"containers": [main], "nodeName": self.name, "automountServiceAccountToken": False}
        await self.client.create(POD, manifests.pod(pod, NAMESPACE, **spec))
        await becomes(partial(self._restarts, pod), 0)
        return pod

    async def inside(self, pod, script):
        return (await self.kubectl("exec", pod, "--", "sh", "-c", script)).splitlines()

    async def sees(self, pod):
        """Its NVIDIA device nodes with their numbers, and the variables of its first process."""
        list_nodes = "find /dev -type c -path '*nvidia*' -exec stat -c '%n=%t:%T' {} +"
        lines = await self.inside(pod, rf"{list_nodes}; tr '\0' '\n' </proc/1/environ")
        found = dict(line.split("=", 1) for line in lines)
        nodes = {key: value for key, value in found.items() if key.startswith("/dev/")}
        gpus = sorted(value for key, value in found.items() if key.startswith("GPUPLANE_DEVICE_"))
        return nodes, gpus, found["NVIDIA_VISIBLE_DEVICES"]

    async def restart_container(self, pod):
        await self.end_container(pod)
        await becomes(partial(self._restarts, pod), 1)

    def names(self):
        specs = [json.loads(path.read_text()) for path in self.folder.glob("gpuplane-GPU*.json")]
        return sorted(device["name"] for spec in specs for device in spec["devices"])

    async def _restarts(self, pod):
        """Of its running container. Otherwise all that is known, for the failure to show."""
        status = await self.status(pod)
        return next((c["restartCount"] for c in await self._running(pod)), status)


@pytest.fixture(scope="module")
def cuda_image(module_node):
    image = busybox_image(module_node.busybox, CUDA_IMAGE)
    module_node.load(image._replace(config={"Env": ["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all"]}))


@pytest.fixture
def side(real, cuda_image):
    return Opener(lambda: CdiNode.running(real))


def nulls(*paths):
    return dict.fromkeys(paths, "1:3")


async def test_the_toolkits_files_and_one_partitions_nodes_reach_the_container(side, tmp_path):
    """The node's /proc has no NVIDIA driver, so the injector reads a copy of the node that has."""
    version = "580.95.05"
    on_node, copy = NvidiaFiles(side.real.sandbox.path("/")), NvidiaFiles(tmp_path)
    on_node.install_driver(version, real_nodes=True)
    copy.install_driver(version)
    copy.load_module()
    copy.publish(toolkit_spec(version, management=True))
    injector = CdiInjector(NvidiaEdits(tmp_path), side.folder, marker=tmp_path / "marker")
    layouts = {
        "GPU-a": (Partition("GPU-a", minor=0),),
        "GPU-b": (Partition("MIG-b", 4, minor=1, instance_id=2, compute_id=0, profile="1g.10gb+me"),),
        "GPU-c": (Partition("GPU-c", minor=2),),
    }
    assert await injector.prepare(layouts, version) == {}
    on_node.write("/run/cdi/gpuplane-GPU-c.json", "{rubbish")
    resource = f"example.com/{side.new_name()}"
    plugin = DevicePlugin(resource, injector=injector, on_sent=lambda: None, on_allocate=lambda ids: None)
    plugin.update(tuple(Serving(gpu, "pool", resource, layouts[gpu], 1, True) for gpu in ("GPU-a", "GPU-b")))
    await side.link.open(plugin)
    await side.shows(resource, capacity=2, allocatable=2)

    pod = await side.run_cuda(resource=resource, units=2)
    own = {"/dev/nvidia0": "3c:0", "/dev/nvidia1": "3c:1"}
    own |= {f"/dev/nvidia-caps/nvidia-cap{minor}": f"3d:{minor:x}" for minor in (156, 157)}
    assert await side.sees(pod) == (nulls(*nvidia_files.CONTROL_NODES) | own, ["GPU-a", "MIG-b"], "void")
    assert await side.inside(pod, "cat /usr/lib64/libcuda.so.*") == [f"CUDA of {version}"]
    assert side.real.sandbox.path(nvidia_files.HOOK_LOG).read_text() == "update-ldcache\n"
    await injector.prepare({}, version)


@asynccontextmanager
async def gpuplane_running(side):
    await install_crds(side.client)
    settings = ControllerSettings()
    side.scope.spawn(run_controller(client=side.client, settings=settings, identity="a", namespace=NAMESPACE))
    for pool, profile in {"cards": None, "other": None, "halves": "3g.40gb", "large": "4g.40gb"}.items():
        manifest = manifests.pool(pool, profile=profile, scheduling={"taintsEnabled": False})
        await side.client.create(CLUSTER_GPU_POOL, manifest)
    side.start_agent("cdi")
    try:
        yield
    finally:
        side.stop_agent()
        print(side.real.sandbox.log("gpuplane").read_text()[-4000:])


async def test_the_agents_specs_follow_mig_and_outlast_the_agent_and_its_setting(side):
    """One test, because each step needs the node as the step before left it."""
    first, second, third = side.gpus[:3]
    async with gpuplane_running(side):
        await side.assign(0, "cards", 1)
        await side.kubectl("annotate", "gpudevices", "--all", "cluster.gpu.deckhouse.io/assignment-")
        # Or the next assignment could be taken as done on the strength of the last.
        await side.shows("cluster.gpu.deckhouse.io/cards", capacity=0, allocatable=0)
        await becomes(lambda: asyncio.to_thread(os.listdir, side.folder), [])
        assert not (side.real.kubelet_dir / "device-plugins" / MARKER).exists()

        await side.assign(0, "cards", 1)
        await side.assign(1, "other", 1)
        card, other, tenant = await asyncio.gather(*map(side.run_cuda, ("cards", "other", None)))
        whole_card = nulls(CONTROL, "/dev/nvidia0"), [first], "void"
        assert await side.sees(card) == whole_card
        assert await side.sees(other) == (nulls(CONTROL, "/dev/nvidia1"), [second], "void")
        assert await side.sees(tenant) == ({}, [], "all")

        await side.delete(other)
        await side.assign(1, "halves", 2)
        assert side.names() == sorted([first, f"{second}_m0_3g.40gb", f"{second}_m4_3g.40gb"])
        halves = await asyncio.gather(side.run_cuda("halves"), side.run_cuda("halves"))
        (nodes, [one], _), (neighbours, [another], _) = [await side.sees(pod) for pod in halves]
        assert one != another and one.startswith("MIG-") and len(nodes) == len(neighbours) == 4
        assert nodes.keys() & neighbours.keys() == {CONTROL, "/dev/nvidia1"}

        await asyncio.gather(*map(side.delete, halves))
        await side.assign(1, "large", 1)
        assert side.names() == sorted([first, f"{second}_m0_4g.40gb"])
        large = await side.run_cuda("large")
        instance = nodes, [uuid], _ = await side.sees(large)
        assert uuid.startswith("MIG-") and len(nodes) == 4

        side.stop_agent()
        await side.restart_container(large)
        assert await side.sees(large) == instance

        # What a reboot does to the specs and to the kubelet, while the setting goes back to env.
        for path in side.folder.iterdir():
            path.unlink()
        await side.restart_kubelet()
        side.start_agent("env")
        await becomes(lambda: asyncio.to_thread(side.names), sorted([first, f"{second}_m0_4g.40gb"]))
        await side.restart_container(card)
        assert await side.sees(card) == whole_card
        await side.assign(2, "other", 1)
        by_variable = await side.run_cuda("other")

        side.stop_agent()
        side.start_agent("cdi")
        await side.restart_container(by_variable)
        assert await side.sees(by_variable) == ({}, [], third)
