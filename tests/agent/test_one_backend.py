"""A node runs one backend, for every ordered pair of them."""

import asyncio
from itertools import permutations

import pytest

from fakes.kubelet.devices import GRACE_SECONDS
from gpuplane.api.pool import Backend
from tests.support.cluster import condition, message

CONFLICT, OFFERED = ("False", "BackendConflict"), ("True", "Offered")

pytestmark = pytest.mark.parametrize(("old", "new"), list(permutations(map(str, Backend), 2)))


async def begin(cluster, old, new, *slots):
    """The pool p serves these slots under the old backend, and q is of the new."""
    node = await cluster.serve(*slots, backend=old)
    await cluster.add_pool("q", backend=new)
    return node


async def calm(cluster):
    """A GPU leaves a DRA pool only after a wait in which nothing is written."""
    await asyncio.sleep(30)
    await cluster.settle()


async def restart_everything(cluster, node):
    cluster.world.start_controller("standby")
    await cluster.stop(cluster.world.controllers["controller-0"])
    await cluster.restart_agent(node)
    await calm(cluster)


def assigned(cluster, *slots):
    return [condition(cluster.device(slot), "Assigned") for slot in slots]


def conflicts(cluster):
    return [(name, count) for name, reason, count in cluster.events() if reason == "BackendConflict"]


async def phases(cluster, *pods):
    return [(await cluster.refresh(pod)).status.phase for pod in pods]


async def test_an_assignment_waits_for_the_old_backends_members_and_then_for_its_pods(cluster, old, new):
    node = await begin(cluster, old, new, 2, 3)
    first = await cluster.run_pod("p")
    await cluster.assign("q", 0)
    await restart_everything(cluster, node)
    assert assigned(cluster, 0, 2, 3) == [CONFLICT, OFFERED, OFFERED]
    assert condition(cluster.node_state(), "BackendConflict") == ("True", "BackendConflict")
    second, waiting = await cluster.run_pod("p"), await cluster.run_pod("q")

    await cluster.assign(None, 2, 3)
    await calm(cluster)
    await cluster.finish(first)
    await cluster.restart_agent(node)
    await calm(cluster)
    assert assigned(cluster, 0) == [CONFLICT]
    assert f"under {old} by {second.metadata.key};" in message(cluster.device(0), "Assigned")
    assert second.metadata.key in message(cluster.node_state(), "BackendConflict")
    assert await phases(cluster, second, waiting) == ["Running", "Pending"]

    await cluster.finish(second)
    await calm(cluster)
    assert (assigned(cluster, 0), await phases(cluster, waiting)) == ([OFFERED], ["Running"])
    assert condition(cluster.node_state(), "BackendConflict") == ("False", "NoConflict")
    # One Event for the members, one for their Pods, and none for a restart or a Pod that ends.
    assert conflicts(cluster) == [(cluster.device_name(0), 1)] * 2


async def test_all_gpus_reassigned_at_once_wait_for_the_one_that_is_busy(cluster, old, new):
    node = await begin(cluster, old, new, 0, 1)
    pod = await cluster.run_pod("p")
    await cluster.assign("q", 0, 1)
    waiting = await cluster.run_pod("q")
    await restart_everything(cluster, node)
    assert (assigned(cluster, 0, 1), await phases(cluster, pod, waiting)) == (
        [CONFLICT] * 2,
        ["Running", "Pending"],
    )
    assert sorted(conflicts(cluster)) == [(cluster.device_name(slot), 1) for slot in (0, 1)]
    await cluster.finish(pod)
    await calm(cluster)
    assert (assigned(cluster, 0, 1), await phases(cluster, waiting)) == ([OFFERED] * 2, ["Running"])


async def test_a_pool_created_again_under_another_backend_waits_for_its_old_pods(cluster, old, new):
    await cluster.serve(0, 1, backend=old)
    pod = await cluster.run_pod("p")
    await cluster.delete_pool("p")
    await cluster.add_pool("p", backend=new)
    await calm(cluster)
    assert (assigned(cluster, 0, 1), await phases(cluster, pod)) == ([CONFLICT] * 2, ["Running"])
    await cluster.finish(pod)
    if new == "DRA":
        # Until then the kubelet takes the resource for a device plugin's.
        await asyncio.sleep(GRACE_SECONDS)
    await calm(cluster)
    assert assigned(cluster, 0, 1) == [OFFERED] * 2
    assert await phases(cluster, await cluster.run_pod("p")) == ["Running"]


async def test_the_nodes_only_gpu_moves_within_its_backend_without_losing_the_node(cluster, old, new):
    await begin(cluster, old, new, 3)
    await cluster.add_pool("r", backend=old)
    await cluster.assign("q", 0)
    await cluster.assign("r", 3)
    await calm(cluster)
    assert assigned(cluster, 0, 3) == [CONFLICT, OFFERED]


async def test_a_reassignment_that_is_taken_back_leaves_the_node_as_it_was(cluster, old, new):
    await begin(cluster, old, new, 0, 1)
    pod = await cluster.run_pod("p")
    await cluster.assign("q", 0, 1)
    await cluster.assign("p", 0, 1)
    await calm(cluster)
    assert assigned(cluster, 0, 1) == [OFFERED] * 2
    assert await phases(cluster, pod, await cluster.run_pod("p")) == ["Running"] * 2
