"""`gpuplane agent` as a process, between a real API server and the fake kubelet's sockets."""

import asyncio
import filecmp
import json
import os
import random
import shutil
import sys
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fakes.kubelet.grpc_front import GrpcFront
from fakes.kubelet.kubelet import Kubelet
from fakes.nvml.machine import Machine, slot_address
from fakes.nvml.models import MODELS
from gpuplane.api import names
from gpuplane.api.core import NAMESPACE, NODE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import GPU_POOL
from gpuplane.clock import Clock
from gpuplane.controllers.manager import run_controller
from gpuplane.controllers.settings import ControllerSettings
from gpuplane.kube.client import Client
from gpuplane.tasks import TaskScope
from simulator.live.programs import Program, free_port
from testbed.waiting import eventually
from tests.agent.test_hami_files import shared_library
from tests.support import manifests
from tests.support.bare_plane import bare_plane
from tests.support.cluster import condition, message
from tests.support.opener import Opener

pytestmark = pytest.mark.real

GPUPLANE = Path(sys.executable).with_name("gpuplane")


@pytest.fixture(scope="module")
def plane():
    with bare_plane() as plane:
        yield plane


class Node:
    """Its name also serves for its namespace and its pool."""

    def __init__(self, plane, stack, kubelet_dir, folder):
        self.plane, self.stack, self.kubelet_dir, self.folder = plane, stack, kubelet_dir, folder
        self.name = f"n{uuid.uuid4().hex[:12]}"
        self.resource = f"gpu.deckhouse.io/{self.name}"
        self.machine = Machine(self.name, MODELS["H100-80GB"], 8)

    async def start(self):
        transport = self.plane.transport()
        self.stack.push_async_callback(transport.close)
        client = self.client = Client(transport, clock=Clock())
        self.http = await self.stack.enter_async_context(aiohttp.ClientSession())
        await client.create(NAMESPACE, manifests.namespace(self.name))
        await client.create(GPU_POOL, manifests.pool(self.name, self.name, slices=2))
        scope = await self.stack.enter_async_context(TaskScope())
        settings = ControllerSettings()
        scope.spawn(run_controller(client=client, settings=settings, identity="a", namespace=self.name))
        self.kubelet = Kubelet(self.machine, client=client, scope=scope, labels={}, rng=random.Random(1))
        await self.kubelet.register()
        self.front = await self.stack.enter_async_context(GrpcFront(self.kubelet.devices, self.kubelet_dir))

    def start_agent(self, *flags, hardware="fake:H100-80GB:8", kubeconfig=None):
        self.port = free_port()
        settings = {
            "GPUPLANE_NODE_NAME": self.name,
            "GPUPLANE_HARDWARE": hardware,
            "GPUPLANE_KUBELET_DIR": str(self.kubelet_dir),
            "GPUPLANE_KUBECONFIG": str(kubeconfig or self.plane.kubeconfig),
            "GPUPLANE_METRICS_ADDRESS": f"127.0.0.1:{self.port}",
        }
        command = [GPUPLANE, "agent", *flags]
        self.agent = Program("agent", command, folder=self.folder, env=os.environ | settings)
        self.stack.callback(self.agent.kill)

    async def stop_agent(self):
        self.agent.process.terminate()
        return await asyncio.to_thread(self.agent.process.wait)

    def logged(self):
        return [json.loads(line)["message"] for line in self.agent.log.read_text().splitlines()]

    async def get(self, path):
        self.agent.check()
        try:
            async with self.http.get(f"http://127.0.0.1:{self.port}{path}") as response:
                return response.status, await response.text()
        except aiohttp.ClientConnectionError:
            return None

    def readiness(self, status, saying=""):
        async def answers():
            answer = await self.get("/readyz")
            return answer and answer[0] == status and saying in answer[1]

        return eventually(answers)

    async def metrics(self, name):
        families = text_string_to_metric_families((await self.get("/metrics"))[1])
        return [(s.labels, s.value) for family in families for s in family.samples if s.name == name]

    def shows(self, kind, name, test, namespace=""):
        async def holds():
            self.agent.check()
            found = await self.client.find(kind, name, namespace)
            return found and test(found) and found

        return eventually(holds)

    def device(self, slot):
        return names.device_name(self.name, slot_address(slot))

    async def assign(self, *slots, pool=True):
        for slot in slots:
            await self.shows(GPU_DEVICE, self.device(slot), lambda d: d.status.hardware)
            patch = {"metadata": {"annotations": {names.ASSIGNMENT: self.name if pool else None}}}
            await self.client.patch(GPU_DEVICE, self.device(slot), patch)

    def assigned(self, slot, reason="Offered"):
        return self.shows(GPU_DEVICE, self.device(slot), lambda d: reason in (condition(d, "Assigned") or ()))

    def units(self):
        return self.kubelet.devices.devices.get(self.resource, {})

    async def run_pod(self, name, units):
        await self.client.create(
            POD, manifests.pod(name, self.name, {self.resource: units}, nodeName=self.name)
        )
        return await self.shows(POD, name, lambda p: p.status.phase != "Pending", self.name)


@pytest.fixture
def node(plane, kubelet_dir, tmp_path):
    @asynccontextmanager
    async def open_node():
        async with AsyncExitStack() as stack:
            node = Node(plane, stack, kubelet_dir, tmp_path)
            await node.start()
            yield node

    return Opener(open_node)


async def test_a_pod_gets_its_gpu_and_the_metrics_and_the_log_say_so(node):
    node.start_agent()
    await node.assign(0)
    await node.assigned(0)
    assert (await node.run_pod("job", "2")).status.phase == "Running"
    gpu, name = node.machine.gpus[0], node.name
    assert [process.owner for process in gpu.processes] == [f"{name}/job"]

    held = [({"uuid": gpu.uuid, "pool": name, "pod_namespace": name, "pod": "job"}, 2)]
    assert await node.metrics("gpuplane_gpu_pod_units") == held
    first, *others = [labels for labels, _ in await node.metrics("gpuplane_gpu_info")]
    assert first == {
        "uuid": gpu.uuid,
        "node": name,
        "device": node.device(0),
        "product": gpu.model.product,
        "pool": name,
        "pool_namespace": name,
    }
    assert [labels["pool"] for labels in others] == [""] * 7
    assert await node.metrics("gpuplane_gpu_healthy") == [({"uuid": g.uuid}, 1) for g in node.machine.gpus]

    await node.assign(0, pool=False)
    await eventually(lambda: not node.units() and "withdrew" in node.logged()[-1])
    assert await node.metrics("gpuplane_gpu_pod_units") == held
    assert [line.split()[0] for line in node.logged() if gpu.uuid in line] == ["found", "offered", "withdrew"]
    assert sum(line.startswith(f"registered {node.resource}") for line in node.logged()) == 1


async def test_the_hami_flags_lead_to_the_nodes_library_and_to_a_containers_files(node, tmp_path):
    await node.client.delete(GPU_POOL, node.name, node.name)
    await node.client.create(GPU_POOL, manifests.pool(node.name, node.name, slices=2, backend="HAMi"))
    library = shutil.copyfile(shared_library(), tmp_path / "libvgpu.so")
    node.start_agent(
        "--host-root", tmp_path, "--hami-library", "/libvgpu.so", "--hami-dir", tmp_path / "hami"
    )
    await node.assign(0)
    await node.assigned(0)
    await node.run_pod("job", "1")
    [process] = node.machine.gpus[0].processes
    [copy] = (tmp_path / "hami").glob("containers/*/libvgpu.so")
    assert ("/usr/local/vgpu/libvgpu.so", str(copy)) in process.mounts
    assert filecmp.cmp(copy, library, shallow=False)
    assert [value for _, value in await node.metrics("gpuplane_gpu_pod_units")] == [1]


async def test_restarts_of_either_side_keep_the_ids_the_pod_and_the_devices_status(node):
    node.start_agent()
    await node.assign(0)
    device = await node.assigned(0)
    await node.run_pod("first", "1")
    units = dict(node.units())

    await node.front.restart()
    await eventually(lambda: node.units() == units)
    assert await node.stop_agent() == 0
    await eventually(lambda: node.units() == dict.fromkeys(units, False))
    node.start_agent()
    await eventually(lambda: node.units() == units)
    node.agent.kill()
    await eventually(lambda: not any(node.units().values()))
    node.start_agent()
    await eventually(lambda: node.units() == units)

    assert len(list(node.front.directory.plugins.glob("gpuplane-*"))) == 1
    assert (await node.run_pod("second", "1")).status.phase == "Running"
    assert len(node.machine.gpus[0].processes) == 2
    assert await node.client.get(GPU_DEVICE, node.device(0)) == device


async def test_a_missing_kubelet_is_named_by_the_device_and_the_agent_stays_ready(node):
    await node.front.stop()
    node.start_agent()
    await node.assign(0)
    assert "pod-resources/kubelet.sock" in message(await node.assigned(0, "KubeletUnavailable"), "Assigned")
    await node.readiness(200)
    assert (await node.get("/metrics"))[0] == 200

    await node.front.start()
    node.front.directory.registration.unlink()
    missing = str(node.front.directory.registration)
    await node.shows(GPU_DEVICE, node.device(0), lambda d: missing in message(d, "Assigned"))
    await node.front.restart()
    await node.assigned(0)


async def test_without_a_driver_it_is_ready_says_so_and_recovers_when_one_arrives(node, host):
    def driver(reason):
        return node.shows(GPU_NODE_STATE, node.name, lambda s: reason in (condition(s, "DriverReady") or ()))

    node.start_agent("--host-root", host.root, hardware="nvml")
    await driver("DriverMissing")
    await node.readiness(200)
    for metric in ("gpuplane_agent_driver_ready", "gpuplane_agent_toolkit_ready"):
        assert await node.metrics(metric) == [({}, 0)]

    host.install_toolkit()
    host.module.write_text("1.0")
    host.install_library("1.0")
    await driver("True")
    await node.assign(0)
    await node.assigned(0)
    for metric in ("gpuplane_agent_driver_ready", "gpuplane_agent_toolkit_ready"):
        assert await node.metrics(metric) == [({}, 1)]
    assert [line[:10] for line in node.logged() if line.startswith("driver")] == ["driver: NV", "driver 1.0"]


async def test_it_unloads_a_containerised_driver_for_an_upgrade_and_loads_the_next(node, host):
    async def label(value):
        labels = {"nvidia.com/gpu.deploy.container-toolkit": value}
        await node.client.patch(NODE, node.name, {"metadata": {"labels": labels}})

    def has_loaded(version):
        return f"libnvidia-ml.so.{version}" in Path(f"/proc/{node.agent.process.pid}/maps").read_text()

    host.install_toolkit()
    host.install_library("1.0")
    host.module.write_text("1.0")
    node.start_agent("--host-root", host.root, hardware="nvml")
    await node.assign(0)
    await node.assigned(0)
    assert has_loaded("1.0")
    await label("paused-for-driver-upgrade")
    await node.assigned(0, "DriverUpgrade")
    assert not has_loaded("1.0") and not any(node.units().values())

    host.install_library("2.0")
    host.module.write_text("2.0")
    await label("true")
    await node.assigned(0)
    assert has_loaded("2.0") and all(node.units().values())


async def test_sigterm_stops_it_cleanly_while_nvml_hangs(node, host):
    host.install_toolkit()
    host.install_library("1.0")
    host.module.write_text("1.0")
    node.start_agent("--host-root", host.root, hardware="nvml")
    await node.assign(0)
    await node.assigned(0)
    host.module.write_text("hang")
    await node.client.patch(GPU_DEVICE, node.device(0), {"metadata": {"annotations": {names.RECHECK: "1"}}})
    await eventually(lambda: not host.module.exists())
    assert (await node.get("/metrics"))[0] == 200
    assert await node.stop_agent() == 0
    assert (node.logged()[-2:], len(node.units())) == (["stopping", "stopped"], 2)


async def test_it_is_not_ready_until_its_node_exists(node):
    node.start_agent("--node-name", f"{node.name}-late")
    await node.readiness(503, "not found; check --node-name")
    await node.client.create(NODE, NODE.manifest(f"{node.name}-late"))
    await node.readiness(200)


async def test_it_is_alive_but_not_ready_until_the_api_server_answers(node):
    nowhere = f"https://127.0.0.1:{free_port()}"
    node.start_agent(
        kubeconfig=node.plane.write_kubeconfig(node.folder / "k", {"token": "t"}, server=nowhere)
    )
    assert (await eventually(lambda: node.get("/healthz")))[0] == 200
    assert (await node.get("/readyz"))[0] == 503
    assert await node.metrics("gpuplane_agent_driver_ready") == []
    assert await node.stop_agent() == 0


async def test_an_agent_that_serves_eight_gpus_stays_under_80_mib(node):
    node.start_agent()
    await node.assign(*range(8))
    await eventually(lambda: len(node.units()) == 16)
    await node.get("/metrics")
    agent = psutil.Process(node.agent.process.pid)
    assert agent.memory_info().rss < 80 << 20
    assert [m.path for m in agent.memory_maps() if "pydantic" in m.path] == []
