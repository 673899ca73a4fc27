"""The inventory and bootstrap controllers, fed by a real agent."""

import msgspec
import pynvml
import pytest

from fakes.nvml.machine import FakeGpu, slot_address
from fakes.nvml.models import MODELS
from gpuplane.api import names
from gpuplane.api.core import NODE
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.controllers.settings import ControllerSettings
from tests.support.cluster import condition, message


async def test_each_gpu_becomes_a_ready_device(cluster):
    node = await cluster.add_node(model="A30", gpus=2)
    device = cluster.device(1)
    assert (device.metadata.name, device.metadata.labels[names.NODE_LABEL]) == ("n1-0000-1d-00-0", "n1")
    status = device.status
    assert (status.node_name, status.inventory_id) == ("n1", "n1-0000:1d:00.0")
    assert (status.state, status.managed, status.auto_attach, status.pool_ref) == ("Ready", True, False, None)
    hardware = msgspec.to_builtins(status.hardware)
    assert {t["name"]: t["count"] for t in hardware.pop("mig")["types"]} == {
        "1g.6gb": 4,
        "1g.6gb+me": 1,
        "2g.12gb": 2,
        "2g.12gb+me": 1,
        "4g.24gb": 1,
    }
    assert hardware == {
        "uuid": node.machine.gpus[1].uuid,
        "product": "NVIDIA A30",
        "memoryMiB": 24576,
        "pci": {"address": "0000:1d:00.0", "vendor": "10de", "device": "20b7", "class": "0302"},
    }
    assert {c.type: (c.status, c.observed_generation) for c in cluster.node_state().status.conditions} == {
        "InventoryComplete": ("True", 1),
        "DriverReady": ("True", 1),
        "ToolkitReady": ("True", 1),
        "ReadyForPooling": ("True", 1),
        "BackendConflict": ("False", 1),
    }


async def test_a_node_with_the_longest_name_works(cluster):
    name = ".".join(["x" * 60] * 5)[:253]
    await cluster.add_node(name, gpus=1)
    await cluster.add_pool("p")
    await cluster.assign("p", 0, node=name)
    assert cluster.states(name) == ["Assigned"]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "DriverMissing"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "DriverNotLoaded"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "DriverVersionMismatch"),
        (pynvml.NVML_ERROR_NO_PERMISSION, "NoPermission"),
    ],
)
async def test_a_node_says_what_is_wrong_with_its_driver_and_recovers(cluster, error, reason):
    node = await cluster.add_node(gpus=1, prepare=lambda machine: setattr(machine, "driver_error", error))
    assert condition(cluster.node_state(), "DriverReady") == ("False", reason)
    assert condition(cluster.node_state(), "ReadyForPooling") == ("False", reason)
    node.machine.driver_error = 0
    await cluster.settle()
    assert cluster.states() == ["Ready"]


async def test_nothing_is_offered_until_the_toolkit_is_there(cluster):
    node = await cluster.add_node(
        gpus=1, prepare=lambda machine: setattr(machine, "toolkit_installed", False)
    )
    assert cluster.states() == ["Discovered"]
    assert condition(cluster.node_state(), "ToolkitReady") == ("False", "ToolkitMissing")
    await cluster.add_pool("p")
    await cluster.assign("p", 0)
    assert (condition(cluster.device(0), "Assigned"), cluster.allocatable("p")) == (
        ("False", "ToolkitMissing"),
        0,
    )
    node.machine.toolkit_installed = True
    await cluster.settle()
    assert cluster.allocatable("p") == 1


async def test_devices_and_their_pool_outlive_a_broken_driver(cluster):
    node = await cluster.add_node(gpus=2)
    await cluster.add_pool("p")
    await cluster.assign("p", 0, 1)
    node.machine.driver_error = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    await cluster.restart_agent(node)
    assert cluster.states() == ["Faulted"] * 2
    assert (cluster.capacity("p"), cluster.allocatable("p")) == ((2, 0, 2), 0)
    assert condition(cluster.pool("p"), "Degraded") == ("True", "MembersFaulted")
    node.machine.driver_error = 0
    await cluster.settle()
    assert cluster.states() == ["Assigned"] * 2
    assert condition(cluster.pool("p"), "Degraded") == ("False", "NoFaults")


async def test_devices_and_the_node_state_go_with_their_node(cluster):
    node = await cluster.add_node()
    await cluster.add_pool("p")
    await cluster.assign("p", 0)
    await cluster.stop(node.agent)
    await cluster.client.delete(NODE, "n1")
    await cluster.settle()
    assert not await cluster.client.list(GPU_DEVICE) and not await cluster.client.list(GPU_NODE_STATE)
    assert cluster.capacity("p") == (0, 0, 0)


async def test_what_is_deleted_or_edited_by_hand_comes_back(cluster):
    await cluster.add_node(gpus=2)
    await cluster.client.delete(GPU_DEVICE, cluster.device_name(0))
    await cluster.client.delete(GPU_NODE_STATE, "n1")
    await cluster.mark_device(1, labels={names.NODE_LABEL: None})
    assert cluster.states() == ["Ready"] * 2
    assert cluster.device(1).metadata.labels[names.NODE_LABEL] == "n1"
    assert condition(cluster.node_state(), "ReadyForPooling") == ("True", "Ready")


async def test_an_absent_card_says_so_and_its_device_can_be_deleted(cluster):
    node = await cluster.add_node(gpus=2)
    del node.machine.gpus[1]
    await cluster.restart_agent(node)
    assert condition(cluster.device(1), "Healthy") == ("False", "Absent")
    await cluster.client.delete(GPU_DEVICE, cluster.device_name(1))
    await cluster.settle()
    assert len(await cluster.client.list(GPU_DEVICE)) == 1


@pytest.mark.parametrize("controller_settings", [ControllerSettings(), ControllerSettings(qps=1, burst=1)])
async def test_a_replaced_card_is_checked_against_the_pools_selector(cluster):
    node = await cluster.add_node(model="L4", gpus=1)
    await cluster.add_pool("p", deviceSelector={"include": {"products": ["NVIDIA L4"]}})
    await cluster.assign("p", 0)
    node.machine.gpus[0] = FakeGpu(MODELS["T4"], slot_address(0), "GPU-new")
    registrations = node.kubelet.devices.registrations
    await cluster.restart_agent(node)
    assert (cluster.states(), cluster.capacity("p")) == (["Ready"], (0, 0, 0))
    assert "Tesla T4" in message(cluster.device(0), "Assigned")
    assert node.kubelet.devices.registrations == registrations


async def test_a_gpu_that_cannot_be_identified_leaves_the_inventory_incomplete(cluster):
    await cluster.add_node(gpus=2, prepare=lambda machine: setattr(machine.gpus[1], "lost", True))
    assert condition(cluster.node_state(), "InventoryComplete") == ("False", "UnreadableGPUs")
    assert cluster.device(0).status.state == "Ready"


@pytest.mark.parametrize("damage", [{"state": "Faulted"}, {"poolUID": "x", "memberUUID": "y"}])
async def test_a_free_devices_status_is_put_right_after_another_has_written_it(cluster, damage):
    await cluster.add_node(gpus=1)
    before = cluster.device(0)
    await cluster.client.patch(GPU_DEVICE, before.metadata.name, {"status": damage}, subresource="status")
    await cluster.settle()
    assert cluster.device(0).status == before.status
