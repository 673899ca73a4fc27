import pytest

from gpuplane.controllers.settings import ControllerSettings

COMMON = ("nvidia.com/gpu", "", "NoSchedule")
OWN = {"taints": [{"key": "team", "value": "red"}]}


async def test_a_hosting_node_has_one_common_taint_until_its_last_gpu_leaves(cluster):
    await cluster.add_node()
    await cluster.add_pool("a")
    await cluster.add_pool("b", "team-a")
    assert cluster.taints() == []
    await cluster.assign("a", 0)
    await cluster.assign("b", 1)
    await cluster.assign(None, 0)
    assert cluster.taints() == [COMMON]
    await cluster.edit_node(spec={"taints": None})
    assert cluster.taints() == [COMMON]
    await cluster.edit_pool("b", scheduling={"taintsEnabled": False})
    assert cluster.taints() == []


async def test_a_pools_own_taints_stand_only_while_it_is_alone(cluster):
    await cluster.add_node()
    await cluster.add_pool("a", scheduling=OWN)
    await cluster.add_pool("b")
    await cluster.assign("a", 0)
    assert cluster.taints() == [COMMON, ("team", "red", "NoSchedule")]
    assert (await cluster.run_pod("a")).status.phase == "Running"
    await cluster.assign("b", 1)
    assert cluster.taints() == [COMMON]
    assert (await cluster.run_pod("b")).status.phase == "Running"


async def test_taints_that_others_added_are_never_removed(cluster):
    theirs = [("nvidia.com/gpu", "present", "NoSchedule"), ("slow", "", "PreferNoSchedule")]
    await cluster.add_node()
    await cluster.edit_node(spec={"taints": [{"key": k, "value": v, "effect": e} for k, v, e in theirs]})
    await cluster.add_pool("a", scheduling=OWN)
    await cluster.assign("a", 0)
    assert (await cluster.run_pod("a")).status.phase == "Running"
    await cluster.assign(None, 0)
    assert cluster.taints() == theirs


@pytest.mark.parametrize("controller_settings", [ControllerSettings(taint_key="example.com/pooled")])
async def test_the_common_key_is_a_setting(cluster):
    await cluster.add_node()
    await cluster.add_pool("a")
    await cluster.assign("a", 0)
    assert cluster.taints() == [("example.com/pooled", "", "NoSchedule")]
    assert (await cluster.run_pod("a")).status.phase == "Running"


async def test_a_taint_of_ours_that_is_overwritten_becomes_theirs(cluster):
    await cluster.add_node()
    await cluster.add_pool("a")
    await cluster.assign("a", 0)
    await cluster.edit_node(
        spec={"taints": [{"key": "nvidia.com/gpu", "value": "mine", "effect": "NoSchedule"}]}
    )
    await cluster.assign(None, 0)
    assert cluster.taints() == [("nvidia.com/gpu", "mine", "NoSchedule")]
