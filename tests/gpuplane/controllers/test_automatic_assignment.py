import pytest

from gpuplane.api import names
from gpuplane.api.core import NODE
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.selectors import LabelSelector
from gpuplane.controllers.pool import automatic
from gpuplane.controllers.settings import ApprovalMode, ControllerSettings, DeviceApproval
from testbed.waiting import eventually

RACK = {"rack": "a"}
TAKES_RACK = {"autoApproveSelector": {"matchLabels": RACK}}


def approval(mode, **fields):
    return pytest.mark.parametrize(
        "controller_settings", [ControllerSettings(DeviceApproval(mode, **fields))]
    )


def pools_of(cluster, gpus=2, node="n1"):
    return [(ref := cluster.device(slot, node).status.pool_ref) and ref.name for slot in range(gpus)]


async def test_by_default_no_gpu_is_taken(cluster):
    await cluster.add_pool("p", deviceAssignment=TAKES_RACK)
    await cluster.add_node(gpus=2, labels=RACK)
    assert pools_of(cluster) == [None, None]


@approval(ApprovalMode.AUTOMATIC, namespaces=("team-a",))
@pytest.mark.parametrize(
    ("namespace", "rules", "taken"),
    [
        ("", TAKES_RACK, True),
        ("team-a", TAKES_RACK, True),
        ("", {"autoApproveSelector": {"matchExpressions": [{"key": "rack", "operator": "Exists"}]}}, True),
        ("team-b", TAKES_RACK, False),
        ("", {**TAKES_RACK, "requireAnnotation": True}, False),
        ("", {"autoApproveSelector": {}}, False),
        ("", {"autoApproveSelector": {"matchLabels": {"rack": "b"}}}, False),
    ],
)
async def test_the_pool_must_ask_and_be_allowed_to(cluster, namespace, rules, taken):
    await cluster.add_node(gpus=2, labels=RACK)
    await cluster.add_pool("p", namespace, deviceAssignment=rules)
    assert cluster.states() == ["Assigned" if taken else "Ready"] * 2
    assert list(cluster.device(0).metadata.annotations.values()) == ["p"] * taken


@approval(ApprovalMode.SELECTOR, selector=LabelSelector({"approved": "yes"}))
async def test_the_administrators_selector_may_match_the_gpu_or_its_node(cluster):
    await cluster.add_pool("p", deviceAssignment=TAKES_RACK)
    await cluster.add_node(gpus=2, labels=RACK)
    await cluster.add_node("n2", gpus=2, labels={**RACK, "approved": "yes"})
    await cluster.mark_device(1, labels={"approved": "yes"})
    assert (pools_of(cluster), pools_of(cluster, node="n2")) == ([None, "p"], ["p", "p"])


@approval(ApprovalMode.AUTOMATIC)
async def test_the_oldest_pool_with_room_wins_within_the_write_budget(cluster):
    await cluster.add_pool("unsuited", profile="1g.5gb", deviceAssignment=TAKES_RACK)
    await cluster.add_pool("older", limit=1, deviceAssignment=TAKES_RACK)
    await cluster.add_pool("newer", deviceAssignment=TAKES_RACK)
    await cluster.add_node(gpus=3, labels=RACK)
    assert pools_of(cluster, 3) == ["older", "newer", "newer"]
    assert max(cluster.world.ledger.by_device.values()) <= 4


@approval(ApprovalMode.AUTOMATIC)
async def test_an_opted_out_gpu_stays_out_but_can_be_assigned_by_hand(cluster):
    await cluster.add_pool("p", deviceAssignment=TAKES_RACK)
    await cluster.add_node(gpus=2, labels=RACK)
    await cluster.assign(None, 0)
    await cluster.mark_device(1, annotations={names.CLUSTER_ASSIGNMENT: None, names.AUTO_ASSIGN: "false"})
    assert pools_of(cluster) == ["p", None]
    await cluster.assign("p", 1)
    assert pools_of(cluster) == ["p", "p"]


@approval(ApprovalMode.AUTOMATIC)
async def test_an_assignment_that_the_webhook_cannot_judge_delays_no_other_gpu(cluster):
    await cluster.add_node(gpus=2)
    await cluster.add_pool("manual")
    await cluster.add_pool("p", deviceAssignment=TAKES_RACK)
    await cluster.assign("manual", 1)
    services = cluster.world.server.admission.services
    endpoint = services.popitem()
    await cluster.client.patch(NODE, "n1", {"metadata": {"labels": RACK}})
    leave = {"annotations": {names.CLUSTER_ASSIGNMENT: None, names.AUTO_ASSIGN: "false"}}
    await cluster.client.patch(GPU_DEVICE, cluster.device_name(1), {"metadata": leave})
    await eventually(lambda: cluster.allocatable("manual") == 0)
    services.update([endpoint])
    await cluster.settle()
    assert pools_of(cluster) == ["p", None]


@approval(ApprovalMode.AUTOMATIC)
async def test_a_gpu_is_tried_only_against_pools_that_could_match(cluster, monkeypatch):
    for number in range(20):
        tenant = {"key": "tenant", "operator": "In", "values": [f"t{number}", "spare"]}
        selector = {"matchLabels": RACK, "matchExpressions": [tenant]}
        await cluster.add_pool(f"p{number}", deviceAssignment={"autoApproveSelector": selector})
    tried = set()
    monkeypatch.setattr(
        automatic, "selects_gpu", lambda selector, *_: tried.add(selector.match_expressions) or True
    )
    await cluster.add_node(gpus=2, labels={**RACK, "tenant": "t7"})
    assert (pools_of(cluster), len(tried)) == (["p7", "p7"], 1)
