"""What reaches a container under HAMi, on a real kubelet and runtime, with a stand-in for HAMi-core."""

import asyncio
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from agent.cdi.injector import CdiInjector
from agent.engines.hami import folder, sweeper
from agent.engines.hami.folder import HamiFolder
from agent.hardware.nvml import NvmlHardware
from agent.run import run_agent
from fakes.nvml.cdi import FakeEdits
from fakes.nvml.library import FakeNvml
from gpuplane.api.core import POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.pool import CLUSTER_GPU_POOL
from testbed.node.images import busybox_image
from testbed.waiting import eventually
from tests.kubelet.sides import NAMESPACE, RealSide, becomes
from tests.kubelet.test_agent import annotate, install
from tests.support import manifests
from tests.support.cluster import condition
from tests.support.opener import Opener

pytestmark = pytest.mark.kubelet

IMAGE = "localhost/hami-job:test"
RESOURCE = "cluster.gpu.deckhouse.io/shared"
COMMON = {
    "CUDA_DEVICE_MEMORY_SHARED_CACHE": "/usr/local/vgpu/usage.cache",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    "GPU_CORE_UTILIZATION_POLICY": "force",
}


def build_library(path, version):
    source = Path(__file__).with_name("stand_in_hami.c")
    subprocess.run(["cc", "-shared", "-fPIC", f'-DVERSION="{version}"', "-o", path, source], check=True)


@pytest.fixture(scope="module")
def image(module_node, tmp_path_factory):
    """Its `job` does nothing, but is linked dynamically, and so loads what /etc/ld.so.preload names."""
    if not shutil.which("cc"):
        pytest.skip("no C compiler, to build a stand-in for HAMi-core")
    job = tmp_path_factory.mktemp("job") / "job"
    subprocess.run(["cc", "-xc", "-o", job, "-"], input="int main(void) {}", text=True, check=True)
    needed = re.findall(
        r"/\S+", subprocess.run(["ldd", job], capture_output=True, text=True, check=True).stdout
    )
    base = busybox_image(module_node.busybox, IMAGE)
    module_node.load(
        base._replace(files={**base.files, "/bin/job": job, **{lib: Path(lib) for lib in needed}})
    )


class HamiNode(RealSide):
    async def start(self, real, root):
        await super().start(real)
        self.real, self.root, self.library = real, root / "hami", root / "libvgpu.so"
        self._agent = None

    async def start_agent(self, injector=None):
        if self._agent:
            self._agent.cancel()
            await eventually(self._agent.done)
        self._agent = self.scope.spawn(
            run_agent(
                client=self.client,
                node=self.name,
                hardware=NvmlHardware(FakeNvml(self.machine), self.machine),
                kubelet=self.link,
                injector=injector,
                hami_files=HamiFolder(self.root, library=self.library),
            )
        )

    async def run_job(self, units, *, user, init=0):
        """Without privileges, and with no writable file of its own."""

        def container(name, units, script):
            guarded = {"runAsUser": user, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
            return manifests.container(
                {RESOURCE: str(units)},
                name,
                image=IMAGE,
                command=["sh", "-c", script],
                securityContext=guarded,
            )

        spec = {
            "containers": [container("main", units, "trap exit TERM; job; sleep inf & wait")],
            "initContainers": [container("first", init, "job")] if init else [],
            "nodeName": self.name,
            "automountServiceAccountToken": False,
        }
        self.pods.append(pod := self.new_name())
        await self.client.create(POD, manifests.pod(pod, NAMESPACE, **spec))
        await becomes(partial(self.phase, pod), "Running")
        return pod

    async def told(self, pod, container="main"):
        """What the library printed as the container started."""
        log = await eventually(partial(self._log, pod, container))
        return dict(line.split("=", 1) for line in log.splitlines())

    async def inside(self, pod, script):
        return await asyncio.to_thread(self.real.plane.run, "kubectl", "exec", pod, "--", "sh", "-c", script)

    async def restart_container(self, pod):
        async def restarts():
            return [container["restartCount"] for container in await self._running(pod)]

        await self.end_container(pod)
        await becomes(restarts, [1])

    async def folders(self):
        return len(list((self.root / "containers").iterdir()))

    async def reason(self, device):
        return (condition(await self.client.get(GPU_DEVICE, device), "Assigned") or (None, None))[1]


@pytest.fixture
def side(real, image, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeper, "SWEEP_SECONDS", 0.5)
    monkeypatch.setattr(folder, "LOOK_SECONDS", 0.1)
    monkeypatch.setattr("agent.configurator.REPAIR_POLL_SECONDS", 0.3)
    return Opener(lambda: HamiNode.running(real, tmp_path))


def limits(*shares):
    """Each share is one GPU's MiB and percent."""
    told = COMMON | {
        "CUDA_DEVICE_MEMORY_LIMIT": f"{min(shares)[0]}m",
        "CUDA_DEVICE_SM_LIMIT": str(min(shares)[1]),
    }
    for index, (mib, percent) in enumerate(shares):
        told |= {
            f"CUDA_DEVICE_MEMORY_LIMIT_{index}": f"{mib}m",
            f"CUDA_DEVICE_SM_LIMIT_{index}": str(percent),
        }
    return told


async def test_each_container_gets_its_limits_and_files_for_as_long_as_its_pod_lives(side):
    """One test, because each step needs the node as the step before left it."""
    first, second = side.machine.gpus[:2]
    await install(side)
    pool = manifests.pool("shared", slices=4, backend="HAMi", scheduling={"taintsEnabled": False})
    await side.client.create(CLUSTER_GPU_POOL, pool)
    await side.start_agent()
    device = await annotate(side, first, "shared")
    await becomes(partial(side.reason, device), "HAMiLibraryMissing")
    build_library(side.library, "old")
    await side.shows(RESOURCE, capacity=4, allocatable=4)

    # The init container's slice is the main container's too, and yet they share no cache.
    staged = await side.run_job(3, user=1000, init=1)
    loaded = {"library": "old", "processes": "1", "NVIDIA_VISIBLE_DEVICES": first.uuid}
    assert await side.told(staged, "first") == limits((20389, 25)) | loaded
    assert await side.told(staged) == limits((61169, 75)) | loaded
    assert await side.folders() == 2
    # A kubelet that restarts would fail this Pod, should it admit it before the agent has registered again.
    await side.delete(staged)
    await becomes(side.folders, 0)

    early = await side.run_job(3, user=1000)
    assert await side.told(early) == limits((61169, 75)) | loaded
    attempts = "for f in /etc/ld.so.preload /usr/local/vgpu/libvgpu.so; do echo >$f || echo refused; done"
    assert (await side.inside(early, attempts)).split() == ["refused"] * 2

    # Another agent, injection and library, and a kubelet that has only its checkpoint to go by.
    build_library(side.library, "new")
    await side.restart_kubelet()
    await side.start_agent(
        CdiInjector(FakeEdits(), side.real.sandbox.path("/run/cdi"), marker=side.root / "m")
    )
    await annotate(side, second, "shared")
    await side.shows(RESOURCE, capacity=8, allocatable=8)
    late = await side.run_job(5, user=2000)
    assert await side.told(late) == limits((20389, 25), (81559, 100)) | {
        "library": "new",
        "processes": "1",
        "NVIDIA_VISIBLE_DEVICES": "void",
        "GPUPLANE_DEVICE_0": first.uuid,
        "GPUPLANE_DEVICE_1": second.uuid,
    }
    assert await side.folders() == 2

    await side.delete(late)
    await becomes(side.folders, 1)
    side.library.unlink()
    await side.shows(RESOURCE, capacity=0, allocatable=0)
    await becomes(partial(side.reason, device), "HAMiLibraryMissing")
    await side.restart_container(early)
    assert await side.told(early) == limits((61169, 75)) | loaded | {"processes": "2"}
    assert not side.library.exists()
    await side.delete(early)
    await becomes(side.folders, 0)
