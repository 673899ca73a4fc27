"""The chart's storage Pods on a real node, whose kubelet stages and mounts their volumes into Pods."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import psutil
import pytest

from agent.storage.lun import file as file_group
from gpuplane.api.core import POD
from gpuplane.clock import Clock
from gpuplane.kube.client import Client, Scope
from gpuplane.tasks import TaskScope
from simulator.live.programs import ProgramFailed
from testbed.node.images import BUSYBOX
from testbed.node.product_image import product_image
from testbed.storage import programs
from testbed.storage.scratch import scratch_folder
from testbed.waiting import eventually
from tests.deploy.chart import CHART, or_skip
from tests.kubelet.sidecars import ControllerSidecars, idle_image, registered
from tests.kubelet.sides import RAW_POD, becomes
from tests.support.opener import Opener

pytestmark = pytest.mark.kubelet

SYSTEM = "kube-system"
SIZE = 64 * 2**20
SIDECARS = "provisioner", "attacher", "resizer", "snapshotter", "registrar", "livenessProbe"
# Each number is flushed to a file and to a device before it is printed. Any error ends the Pod.
WRITER = """trap exit TERM; n=0
while n=$((n + 1)); do
  echo $n | dd of=/files/numbers oflag=append conv=notrunc,fsync status=none
  echo $n | dd of=/dev/disk bs=512 seek=$n conv=sync,notrunc,fsync status=none
  echo $n; sleep 0.1
done"""
READER = r"cat /files/numbers; echo; head -c 8388608 /dev/disk | tr -d '\0'"


class Cluster:
    def __init__(self, real, client):
        self.real, self.client = real, client

    async def kubectl(self, *arguments, stdin=""):
        return await asyncio.to_thread(self.real.plane.run, "kubectl", *arguments, stdin=stdin)

    async def driver_pods(self, role):
        pods = await self.client.list(RAW_POD, Scope(SYSTEM))
        return [pod for pod in pods if pod["metadata"]["name"].startswith(f"gpuplane-csi-{role}")]

    async def ready_driver(self, role):
        async def ready():
            for pod in await self.driver_pods(role):
                statuses = pod["status"].get("containerStatuses", [])
                assert not any(each["restartCount"] for each in statuses)
                return statuses and all(each["ready"] for each in statuses) and pod
            return None

        return await eventually(ready, within=180)

    async def keep_node_driver_away(self, away):
        patch = {"spec": {"template": {"spec": {"nodeSelector": {"away": "yes" if away else None}}}}}
        await self.kubectl("patch", "daemonset/gpuplane-csi-node", "-n", SYSTEM, "-p", json.dumps(patch))

    async def run(self, name, script, files, disk, *, until):
        main = {
            "name": "main",
            "image": BUSYBOX,
            "command": ["sh", "-ec", script],
            "volumeMounts": [{"name": files, "mountPath": "/files"}],
            "volumeDevices": [{"name": disk, "devicePath": "/dev/disk"}],
        }
        volumes = [{"name": each, "persistentVolumeClaim": {"claimName": each}} for each in (files, disk)]
        spec = {"containers": [main], "volumes": volumes, "restartPolicy": "Never"}
        await self.client.create(POD, POD.manifest(name, namespace="default", spec=spec))
        await becomes(partial(self.phase, name), until, within=180)

    async def phase(self, name):
        return (await self.client.get(RAW_POD, name, "default"))["status"]["phase"]

    async def written(self):
        assert await self.phase("writer") == "Running"
        return int(await self.kubectl("logs", "writer", "--tail=1") or 0)

    async def sees_writes(self):
        before = await self.written()

        async def more():
            return await self.written() >= before + 5

        await eventually(more)


@pytest.fixture
def cluster(real):
    real.load(product_image("localhost/gpuplane:1", real.busybox))
    real.load(idle_image(real.busybox, "localhost/idle:1"))

    @asynccontextmanager
    async def opened():
        transport = real.plane.transport()
        try:
            yield Cluster(real, Client(transport, clock=Clock()))
        finally:
            await transport.close()

    yield Opener(opened)
    for log in sorted(real.sandbox.folder.glob("log/pods/*/driver/*.log")):
        print(log, *log.read_text().splitlines()[-20:], sep="\n")


@pytest.fixture(scope="module")
def storage_programs():
    """Fetched before the test enters the node's network."""
    return or_skip(programs.folder)


@pytest.fixture
def objects(storage_programs, real):
    """The storage driver's alone, so that the node need not start five more Pods."""
    # In place of installing the programs on the node.
    own = {"extraEnv": [{"name": "PATH", "value": f"/opt/gpuplane/bin:{storage_programs}:/usr/bin"}]}
    with scratch_folder() as state:
        csi = {
            "enabled": True,
            "trialFileSize": "1Gi",
            "growth": "16Mi",
            "stateDir": str(state),
            "sidecars": {"registry": "localhost"} | dict.fromkeys(SIDECARS, "idle:1"),
            "snapshots": {"enabled": False},
            "controller": own,
            "node": own,
        }
        values = json.dumps({"image": {"repository": "localhost/gpuplane", "tag": "1"}, "csi": csi})
        only = [f"--show-only=templates/{file.name}" for file in CHART.glob("templates/csi-*")]
        yield real.plane.run("helm", "template", CHART, "-n", SYSTEM, *only, "--values=-", stdin=values)
        stop_using(real, state)


def stop_using(real, state):
    """Loop devices are the whole machine's, so they must not be left to the node's end, even on a failure."""
    with suppress(ProgramFailed):
        real.plane.run("kubectl", "delete", "pods", "--all", "--timeout=1m")
    real.stop_kubelet()
    for process in psutil.Process(real.sandbox.pid).children(recursive=True):
        with suppress(psutil.Error):
            if process.environ().get("GPUPLANE_STATE_DIR") == str(state):
                process.kill()
    # Those that a container attached show no path on this machine, so the scratch folder would miss them.
    asyncio.run(file_group.detach(state / "trial-lun"))


async def test_a_pod_writes_on_while_its_driver_is_replaced_and_a_snapshot_has_it_all(cluster, objects):
    kubelet_dir = cluster.real.kubelet_dir
    await cluster.kubectl("create", "-f-", stdin=objects)
    controller, first = await cluster.ready_driver("controller"), await cluster.ready_driver("node")
    [registrar] = [each for each in first["spec"]["containers"] if each["name"] == "registrar"]
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(registered(kubelet_dir, registrar))
        sidecars = await stack.enter_async_context(
            ControllerSidecars.beside(controller, cluster.client, kubelet_dir)
        )
        (await stack.enter_async_context(TaskScope())).spawn(sidecars.attach_and_detach())
        caller, free = sidecars.caller, await sidecars.caller.free()

        files = await sidecars.provision("files", SIZE)
        disk = await sidecars.provision("disk", SIZE, block=True)
        await cluster.run("writer", WRITER, "files", "disk", until="Running")
        await cluster.sees_writes()

        await cluster.keep_node_driver_away(True)
        await becomes(partial(cluster.driver_pods, "node"), [])
        await cluster.sees_writes()
        await cluster.keep_node_driver_away(False)
        await cluster.ready_driver("node")
        await cluster.sees_writes()

        # Only a driver that has taken its predecessor's daemons over can cut these.
        flushed, snapshot = await cluster.written(), await caller.snapshot("live", files)
        await sidecars.provision("restored", SIZE, snapshot=snapshot)
        await sidecars.provision("clone", SIZE, block=True, clone=disk.id)
        await cluster.run("reader", READER, "restored", "clone", until="Succeeded")
        in_file, on_device = (await cluster.kubectl("logs", "reader")).split("\n\n")
        expected = [str(n + 1) for n in range(flushed)]
        assert in_file.split()[:flushed] == on_device.split()[:flushed] == expected
        await cluster.sees_writes()

        await cluster.kubectl("delete", "pods", "writer", "reader")
        await eventually(lambda: not sidecars.attached, within=180)
        await caller.delete_snapshot(snapshot)
        for claim in sidecars.claims.values():
            await caller.delete(claim)
        await becomes(caller.free, free)
