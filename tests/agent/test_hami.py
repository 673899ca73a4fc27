"""The HAMi backend, in a simulated cluster."""

import asyncio

import pytest

from agent.engines.hami import contract
from agent.engines.hami.sweeper import SWEEP_SECONDS
from agent.engines.injection import EnvironmentInjector
from agent.engines.interface import Serving
from agent.engines.plugin import DevicePlugin, backend_in, parse_device_id, placement_in
from agent.hardware.interface import Partition
from agent.hardware.nvml_card import Cards
from agent.run import run_agent
from fakes.nvml.backend import hardware_of
from gpuplane.api.pool import Backend
from tests.support import manifests
from tests.support.cluster import condition, message

UUID = "GPU-01234567-89ab-cdef-0123-456789abcdef"


def card(address, slices, memory=16000):
    return Serving(address, "uid", "a/b", (), slices, memory_mib=memory, pci_address=address)


def grants(node, pod):
    return node.kubelet.devices.bookings[pod.metadata.uid].grants


def numbered(envs, name):
    return [
        value for key, value in sorted(envs.items()) if key.rpartition("_")[0] == name and key[-1].isdigit()
    ]


async def sweeps(count=2):
    await asyncio.sleep(count * SWEEP_SECONDS + 1)


@pytest.mark.parametrize(
    ("slices", "memory", "compute"),
    [
        ([card("0000:01", 1)], ["16000m"], ["100"]),
        ([card("0000:01", 3)], ["5333m"], ["33"]),
        ([card("0000:01", 3)] * 3, ["16000m"], ["100"]),
        ([card("0000:01", 64, 63)], ["1m"], ["1"]),
        (
            [card("10000:00", 4, 400), card("ffff:00", 4), card("0000:c1", 4, 800), card("ffff:00", 4)],
            ["200m", "8000m", "100m"],
            ["25", "50", "25"],
        ),
    ],
)
def test_k_slices_of_a_card_are_k_shares_and_cards_are_numbered_by_the_bus(slices, memory, compute):
    envs = contract.variables(slices)
    assert numbered(envs, "CUDA_DEVICE_MEMORY_LIMIT") == memory
    assert numbered(envs, "CUDA_DEVICE_SM_LIMIT") == compute


@pytest.mark.parametrize("backend", [Backend.DEVICE_PLUGIN, Backend.HAMI])
async def test_the_longest_id_fits_and_tells_its_backend(backend):
    plugin = DevicePlugin("a/b", injector=EnvironmentInjector(), on_sent=list, on_allocate=list)
    plugin.update((Serving(UUID, "uid", "a/b", (Partition("MIG-a", 127),), 64, backend=backend),))
    unit = (await anext(plugin.list_and_watch()))[-1].id
    assert len(unit) <= 63
    assert (parse_device_id(unit)[0], placement_in(unit), backend_in(unit)) == (UUID, 127, backend)


@pytest.mark.parametrize("unit", [UUID, f"{UUID}::3", "MIG-a", "0000_deadbeef"])
def test_another_plugins_id_has_no_backend(unit):
    assert backend_in(unit) is None


async def test_a_pod_gets_its_share_and_counts_as_under_any_backend(cluster):
    node = await cluster.serve(0, model="T4", backend="HAMi", slices=4)
    [grant] = grants(node, await cluster.run_pod("p", 3))
    assert (grant.envs["CUDA_DEVICE_MEMORY_LIMIT_0"], grant.envs["CUDA_DEVICE_SM_LIMIT_0"]) == (
        "11520m",
        "75",
    )
    [files] = node.machine.hami_files.containers.values()
    assert grant.mounts == contract.mounts(files)
    assert (await cluster.run_pod("p", 2)).status.phase == "Pending"
    assert cluster.capacity("p") == (4, 3, 1)


async def test_a_gpu_is_offered_only_while_the_node_has_the_library(cluster):
    node = await cluster.serve(0, backend="HAMi", slices=2, prepare=lambda m: m.hami_files.set_library(False))
    missing = ("False", "HAMiLibraryMissing")
    assert (cluster.allocatable("p"), condition(cluster.device(0), "Assigned")) == (0, missing)
    node.machine.hami_files.set_library(True)
    await asyncio.sleep(20)
    pod = await cluster.run_pod("p")
    for present, units, assigned in ((False, 0, missing), (True, 2, ("True", "Offered"))) * 2:
        node.machine.hami_files.set_library(present)
        await asyncio.sleep(20)
        assert (len(cluster.ids("p")), condition(cluster.device(0), "Assigned")) == (units, assigned)
        assert ((await cluster.refresh(pod)).status.phase, cluster.capacity("p")) == ("Running", (2, 1, 1))


async def test_an_agent_that_was_given_no_library_names_the_setting(cluster):
    node = await cluster.serve(0, backend="HAMi")
    await cluster.stop(node.agent)
    client, hardware = cluster.world.admin, hardware_of(node.machine)
    cluster.world.scope.spawn(
        run_agent(client=client, node="n1", hardware=hardware, kubelet=node.kubelet.devices)
    )
    await asyncio.sleep(20)
    assert cluster.allocatable("p") == 0 and "agent.hami.library" in message(cluster.device(0), "Assigned")
    await cluster.assign(None, 0)


async def test_a_card_of_unknown_size_has_no_shares(cluster, monkeypatch):
    monkeypatch.setattr(Cards, "_memory_mib", lambda *_: 0)
    await cluster.serve(0, backend="HAMi", slices=2)
    assert (cluster.allocatable("p"), condition(cluster.device(0), "Assigned")) == (
        0,
        ("False", "MemoryUnknown"),
    )
    cluster.check_at_end = False


async def test_a_whole_mig_instance_needs_no_library(cluster):
    node = await cluster.serve(
        0, backend="HAMi", profile="3g.40gb", prepare=lambda m: m.hami_files.set_library(False)
    )
    [grant] = grants(node, await cluster.run_pod("p"))
    assert (list(grant.envs), grant.mounts) == (["NVIDIA_VISIBLE_DEVICES"], ())


async def test_slices_of_a_mig_instance_are_refused_before_the_gpu_is_touched(cluster):
    node = await cluster.serve(0, backend="HAMi", profile="3g.40gb", slices=2)
    assert condition(cluster.device(0), "Assigned") == ("False", "SlicedMigUnsupported")
    assert (cluster.allocatable("p"), node.machine.gpus[0].changes) == (0, 0)


async def test_a_container_gets_no_more_gpus_than_the_library_can_count(cluster):
    node = await cluster.add_node(model="T4", gpus=17)
    await cluster.add_pool("p", backend="HAMi")
    await cluster.assign("p", *range(17))
    refused = await cluster.run_pod("p", 17)
    assert (refused.status.phase, node.machine.hami_files.containers) == ("Failed", {})
    await cluster.finish(refused)
    assert (await cluster.run_pod("p", 16)).status.phase == "Running"


async def test_a_container_whose_files_cannot_be_made_does_not_start_without_limits(cluster, monkeypatch):
    node = await cluster.serve(0, backend="HAMi", slices=2)

    def full():
        raise OSError("no space left")

    monkeypatch.setattr(node.machine.hami_files, "create", full)
    pod = await cluster.run_pod("p")
    assert (pod.status.phase, node.machine.gpus[0].processes) == ("Failed", [])
    await cluster.finish(pod)


async def test_files_go_with_their_pod_though_the_next_has_the_same_slice(cluster):
    node = await cluster.serve(0, backend="HAMi")
    containers = node.machine.hami_files.containers
    for _ in range(3):
        pod = await cluster.run_pod("p")
        await sweeps()
        assert [contract.mounts(files) for files in containers.values()] == [grants(node, pod)[0].mounts]
        await cluster.finish(pod)
    await sweeps()
    assert containers == {}


async def test_files_outlast_restarts_and_withdrawal_and_go_though_their_pod_ended_unseen(cluster):
    node = await cluster.serve(0, backend="HAMi", slices=2)
    containers, devices = node.machine.hami_files.containers, node.kubelet.devices
    pod = await cluster.run_pod("p")
    before = dict(containers)

    async def stay():
        await sweeps(3)
        assert containers == before

    await cluster.restart_agent(node)
    await stay()
    devices.stop()
    await stay()
    devices.restart()
    await stay()
    devices.checkpoint_damage = "damaged"
    await stay()
    await cluster.assign(None, 0)
    await stay()
    await cluster.stop(node.agent)
    await cluster.finish(pod)
    cluster.world.start_agent(node)
    await sweeps()
    assert containers == {}


async def test_an_init_container_has_files_of_its_own_until_its_pod_ends(cluster):
    node = await cluster.serve(0, backend="HAMi")
    first = manifests.container({cluster.resource("p"): "1"}, "first")
    pod = await cluster.run_pod("p", initContainers=[first])
    await sweeps(3)
    assert len(node.machine.hami_files.containers) == 2
    await cluster.finish(pod)
    await sweeps()
    assert node.machine.hami_files.containers == {}


async def test_files_that_would_not_go_are_tried_again_without_the_kubelet(cluster, monkeypatch):
    node = await cluster.serve(0, backend="HAMi")
    files = node.machine.hami_files
    monkeypatch.setattr(files, "remove", lambda caches: asyncio.sleep(0))
    await cluster.finish(await cluster.run_pod("p"))
    await sweeps()
    version = node.kubelet.devices.last_written().version
    await sweeps()
    assert len(files.containers) == 1
    monkeypatch.undo()
    await sweeps(1)
    assert (files.containers, node.kubelet.devices.last_written().version) == ({}, version)


async def test_the_kubelet_is_left_alone_once_no_container_has_files(cluster, monkeypatch):
    node = await cluster.serve(0, backend="HAMi")
    await cluster.finish(await cluster.run_pod("p"))
    await sweeps()
    looks = []
    monkeypatch.setattr(node.machine.hami_files, "caches", lambda: looks.append("files"))
    monkeypatch.setattr(node.kubelet.devices, "held_devices", lambda: looks.append("kubelet"))
    await sweeps(10)
    assert looks == []
    monkeypatch.undo()
