"""What the DRA engine publishes, and what keeps it from publishing."""

import asyncio

import pytest

from agent.engines.dra.publisher import INHERITED_SECONDS
from agent.engines.dra.units import units_of
from agent.engines.interface import pool_tag
from agent.hardware.interface import Locality
from fakes.apiserver.dra import DraSupport
from gpuplane.api.core import NODE
from gpuplane.kube.errors import api_error
from tests.agent.dra_rig import FAULTED, A, B, node, serving
from tests.support.claims import SLICE, resource_slice

__all__ = ["node"]


async def test_a_node_that_never_had_a_dra_pool_asks_the_api_server_nothing_and_leaves_nothing(node):
    assert await node.holders() == []
    node.link.answers = False
    assert await node.holders() == []
    assert (node.link.plugin, node.link.saved) == (None, None)
    assert (node.traffic.reads, node.traffic.lists, node.traffic.watches, node.traffic.writes) == (0, 0, 0, 0)


async def test_a_slice_describes_its_units_and_belongs_to_the_node(node):
    await node.offer(serving(starts=[4], product="é" * 40, memory_mib=81920, locality=Locality(0)))
    [one] = await node.slices()
    assert one["spec"]["devices"] == [
        {
            "name": "gpu-aa-m4",
            "attributes": {
                "pool": {"string": "p"},
                "poolUID": {"string": "uid-p"},
                "uuid": {"string": A},
                "product": {"string": "é" * 32},
                "pciAddress": {"string": A},
                "profile": {"string": "1g.10gb"},
                "memoryMiB": {"int": 9984},
                "numaNode": {"int": 0},
            },
        }
    ]
    assert one["metadata"]["ownerReferences"] == [NODE.reference((await node.admin.get(NODE, "n1")).metadata)]


@pytest.mark.parametrize(
    ("pack", "order"),
    [
        (False, "aa-m0-s0 bb-m0-s0 aa-m1-s0 bb-m1-s0 aa-m0-s1 bb-m0-s1 aa-m1-s1 bb-m1-s1"),
        (True, "aa-m0-s0 aa-m0-s1 aa-m1-s0 aa-m1-s1 bb-m0-s0 bb-m0-s1 bb-m1-s0 bb-m1-s1"),
    ],
)
def test_the_first_free_unit_is_the_one_that_the_strategy_wants(pack, order):
    units = units_of("n1", [serving(gpu, slices=2, starts=[0, 1], pack=pack) for gpu in (B, A)])
    assert [key.device.removeprefix("gpu-") for key in units] == order.split()


async def test_the_largest_node_with_the_longest_names_is_published_in_one_write_a_slice(node):
    node.name = ".".join(["n" * 62] * 4)
    await node.admin.create(NODE, NODE.manifest(node.name))
    uuids = [f"GPU-{n:08x}-0000-0000-0000-{'f' * 12}" for n in range(8)]
    servings = [serving(uuid, "p" * 63, slices=64, starts=range(7), pack=True) for uuid in uuids]
    servings = [one._replace(pool_uid="uid") for one in servings]
    await node.restart(*servings)

    async def headers():
        pools = [one["spec"]["pool"] for one in await node.slices()]
        return {(pool["generation"], pool["resourceSliceCount"]) for pool in pools}

    assert (len(set(await node.devices())), node.traffic.writes, await headers()) == (3584, 28, {(1, 28)})
    assert all(map(node.engine.has_offered, servings))

    await node.offer(servings[0]._replace(failed_starts=(0,)), *servings[1:])
    assert (len(await node.devices()), node.traffic.writes, await headers()) == (3520, 29, {(1, 28)})
    await node.offer(*servings[:2])
    assert (len(await node.devices()), await headers()) == (896, {(2, 7)})


async def test_nothing_is_offered_until_the_kubelet_has_the_plugin_and_the_slice_is_stored(node):
    node.link.registers = False
    await node.offer(serving())
    assert (await node.devices(), node.engine.has_offered(serving())) == ([], False)
    node.engine.set_registered(False, "no answer")
    assert node.engine.hindrance(serving()).reason == "KubeletUnavailable"
    node.wire.disconnect()
    node.engine.set_registered(True)
    await asyncio.sleep(60)
    assert (node.engine.has_offered(serving()), node.engine.hindrance(serving())) == (False, None)
    node.wire.reconnect()
    await asyncio.sleep(60)
    assert (await node.devices(), node.engine.has_offered(serving())) == (["gpu-aa"], True)


async def test_a_wiped_slice_returns_with_the_kubelet_and_a_fault_leaves_without_it(node):
    await node.offer(serving(), serving(B, "q"))
    node.engine.set_registered(False)
    await node.admin.delete(SLICE, f"n1-gpuplane-{pool_tag('uid-q')}-000")
    await node.offer(FAULTED, serving(B, "q"))
    assert await node.devices() == []
    node.engine.set_registered(True)
    await asyncio.sleep(1)
    assert await node.devices() == ["gpu-bb"]


async def test_a_restart_writes_nothing_but_to_remove_what_is_no_longer_wanted(node):
    await node.offer(serving(), serving(B, "q"))
    for stranger in (resource_slice("x", "n2"), resource_slice("y", "n1", driver="example.com")):
        await node.admin.create(SLICE, stranger)
    writes = node.traffic.writes
    await node.restart(serving())
    assert node.traffic.writes == writes and node.engine.has_offered(serving())
    await asyncio.sleep(INHERITED_SECONDS)
    assert (node.traffic.writes, await node.devices()) == (writes + 1, ["gpu-aa", "unit-0", "unit-0"])


async def test_the_watch_ends_with_the_last_slice_but_the_plugin_stays(node):
    await node.offer(serving())
    await node.offer()
    watches = node.traffic.watches
    await asyncio.sleep(3 * 3600)
    assert (await node.slices(), node.traffic.watches, node.link.plugin) == ([], watches, node.engine)
    await node.offer(serving())
    assert await node.devices() == ["gpu-aa"]


async def test_a_cluster_without_dra_is_a_hindrance_that_costs_little_and_ends_by_itself(node):
    node.server.support_dra(DraSupport.NO_API)
    await node.offer(serving())
    await asyncio.sleep(600)
    problem = node.engine.hindrance(serving())
    assert problem.reason == "DRAUnavailable" and "resource.k8s.io/v1" in problem.message
    assert node.traffic.lists < 100 and await node.holders() == []
    node.server.support_dra(DraSupport.EXTENDED_RESOURCES)
    await asyncio.sleep(60)
    assert node.engine.hindrance(serving()) is None and node.engine.has_offered(serving())


async def test_a_role_that_is_too_old_is_named(node):
    await node.offer(serving())
    for _ in range(4):
        node.wire.fail_next(api_error(403, "Forbidden", "not you"))
    await node.offer(serving(), serving(B))
    assert "not you" in node.engine.hindrance(serving()).message
    await asyncio.sleep(60)
    assert (node.engine.hindrance(serving()), await node.devices()) == (None, ["gpu-aa", "gpu-bb"])


async def test_a_pool_is_held_back_while_the_kubelet_takes_its_name_for_a_device_plugins(node):
    node.plugin_resources[serving().resource_name] = []
    await node.offer(serving(), serving(B, "q"))
    assert (await node.devices(), node.engine.hindrance(serving()).reason) == (
        ["gpu-bb"],
        "StaleDevicePlugin",
    )
    node.plugin_resources.clear()
    await asyncio.sleep(10)
    assert node.engine.has_offered(serving()) and node.engine.hindrance(serving()) is None
