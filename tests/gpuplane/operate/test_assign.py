import pytest

from gpuplane.api import names
from gpuplane.api.core import POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.pool import PoolRef
from gpuplane.controllers.settings import ApprovalMode, ControllerSettings, DeviceApproval
from gpuplane.kube.errors import api_error
from gpuplane.operate import fleet, writing
from gpuplane.operate.errors import BadInput, Refused
from gpuplane.operate.gpu import is_model
from gpuplane.operate.maintenance import release_driver
from tests.support.operating import Operator


def moved(outcome):
    return [change.device for change in outcome.changes]


def in_the_way(outcome):
    return {pod.pod: pod.certain for pod in outcome.pods}


@pytest.mark.parametrize(
    ("model", "product", "mib", "matches"),
    [
        ("H100", "NVIDIA H100 80GB HBM3", 81559, True),
        ("h100-80gb", "NVIDIA H100 80GB HBM3", 81559, True),
        ("H100 80 GB", "NVIDIA H100 80GB HBM3", 81559, True),
        ("NVIDIA-H100-80GB-HBM3", "NVIDIA H100 80GB HBM3", 81559, True),
        ("A100-40GB", "NVIDIA A100-SXM4-40GB", 40960, True),
        ("A100-40GB", "NVIDIA A100-SXM4-80GB", 81920, False),
        ("nvidia t4 16GB", "Tesla T4", 15360, True),
        ("T4-32GB", "Tesla T4", 15360, False),
        ("L4", "NVIDIA L40S", 46068, False),
        ("A10", "NVIDIA A100-SXM4-40GB", 40960, False),
        ("-", "Tesla T4", 15360, False),
    ],
)
def test_a_model_is_matched_by_whole_words(model, product, mib, matches):
    assert is_model(model, product, mib) is matches


async def test_each_way_of_selecting_finds_its_gpus(cluster):
    await cluster.add_node("n1", gpus=2, labels={"rack": "a"})
    await cluster.add_node("n2", "T4", gpus=2)
    await cluster.add_pool("train", "team-a")
    await cluster.mark_device(1, node="n2", labels={"spare": "yes"})
    operator, name = Operator(cluster), cluster.device_name

    async def chosen(*devices, **selection):
        return moved(await operator.assign("train", *devices, dry_run=True, **selection))

    status = cluster.device(1).status
    for spelling in (
        name(1),
        name(1).upper(),
        status.inventory_id,
        status.hardware.uuid,
        f"gpudevice/{name(1)}",
    ):
        assert await chosen(spelling) == [name(1)]
    assert await chosen(nodes=("n1",)) == await chosen(node_labels="rack=a") == [name(0), name(1)]
    assert await chosen(models=("T4",)) == [name(0, "n2"), name(1, "n2")]
    assert await chosen(labels="spare") == await chosen(name(1, "n2"), labels="spare") == [name(1, "n2")]
    assert await chosen(models=("H100",), count=1) == [name(0)]
    with pytest.raises(Refused, match="--node-selector"):
        await chosen(labels="rack=a")
    assert operator.writes == []


async def test_an_unknown_name_comes_with_the_nearest_valid_one(cluster):
    await cluster.add_node("node-1", gpus=1)
    await cluster.add_pool("train", "team-a")
    operator = Operator(cluster)
    for pool, devices, selection, hint in [
        ("trian", [], {}, "did you mean train"),
        ("team-b/train", [], {}, "did you mean GPUPool team-a/train"),
        ("train", ["node-1-0000-1b-00-0"], {}, "did you mean node-1-0000-1a-00-0"),
        ("train", ["node-1"], {}, "is a node, not a GPU"),
        ("train", [], {"nodes": ("node1",)}, "did you mean node-1"),
        ("train", [], {"models": ("H1OO",)}, "H100 80GB HBM3"),
        ("train", [], {"nodes": ("a),b",)}, "cannot be the name of a node"),
        ("train", ["GPU-00000000-0000-0000-0000-000000000000"], {}, "no GPU has the UUID"),
    ]:
        with pytest.raises(BadInput, match=hint):
            await operator.assign(pool, *devices, **selection)


async def test_nothing_is_written_unless_every_named_gpu_suits(cluster):
    await cluster.add_node("n1", gpus=3, labels={"rack": "a"})
    await cluster.add_node("n2", "T4", gpus=1, labels={"rack": "a"})
    await cluster.add_node("n3", gpus=1)
    await cluster.add_pool("mig", profile="1g.10gb", limit=2, nodeSelector={"matchLabels": {"rack": "a"}})
    operator, name = Operator(cluster), cluster.device_name
    for devices, reason in [
        ([name(0), name(0, "n2")], "ProfileNotSupported"),
        ([name(0), name(0, "n3")], "NodeSelectorMismatch"),
        ([name(0), name(1), name(2)], "MaxDevicesPerNode"),
    ]:
        with pytest.raises(Refused, match=reason):
            await operator.assign("mig", *devices)
    assert operator.writes == []

    outcome = await operator.assign("mig", wait=60)
    assert moved(outcome) == [name(0), name(1)]
    assert [each.reason for each in outcome.skipped] == [
        "MaxDevicesPerNode",
        "ProfileNotSupported",
        "NodeSelectorMismatch",
    ]
    assert (cluster.states(), outcome.not_ready) == (["Assigned", "Assigned", "Ready"], [])


async def test_a_gpu_that_the_controller_has_not_seen_yet_counts_against_the_limit(cluster):
    await cluster.add_node()
    await cluster.add_pool("one", limit=1)
    await cluster.stop(cluster.world.controllers["controller-0"])
    cluster.check_at_end = False
    await Operator(cluster).assign("one", cluster.device_name(0))
    with pytest.raises(Refused, match="MaxDevicesPerNode"):
        await Operator(cluster).assign("one", count=1)


async def test_a_count_takes_only_free_healthy_gpus_and_all_or_none(cluster):
    node = await cluster.add_node(gpus=6)
    await cluster.add_pool("train")
    await cluster.add_pool("other")
    await cluster.assign("other", 0)
    node.machine.raise_xid(node.machine.gpus[1], 48)
    await cluster.mark_device(2, annotations={names.CORDONED: "true"})
    await cluster.mark_device(3, labels={names.IGNORE_LABEL: "true"})
    operator = Operator(cluster)
    with pytest.raises(Refused, match="to get 3 GPUs, and only 2"):
        await operator.assign("train", count=3)
    assert operator.writes == []
    assert moved(await operator.assign("train", count=2)) == [cluster.device_name(4), cluster.device_name(5)]


async def test_only_a_name_or_move_takes_a_gpu_from_another_pool(cluster):
    await cluster.add_node(gpus=3)
    await cluster.add_pool("old", "team-a")
    await cluster.add_pool("new")
    await cluster.assign("old", 0, 1)
    operator, name = Operator(cluster), cluster.device_name
    outcome = await operator.assign("new", nodes=("n1",))
    assert (moved(outcome), [each.device for each in outcome.skipped]) == ([name(2)], [name(0), name(1)])
    assert moved(await operator.assign("new", name(0))) == [name(0)]
    assert moved(await operator.assign("new", nodes=("n1",), move=True)) == [name(1)]
    await cluster.settle()
    assert (cluster.capacity("old")[0], cluster.capacity("new")[0]) == (0, 3)


@pytest.mark.parametrize(
    "controller_settings", [ControllerSettings(device_approval=DeviceApproval(mode=ApprovalMode.AUTOMATIC))]
)
async def test_an_unassigned_gpu_stays_out_until_it_is_assigned_again(cluster, controller_settings):
    await cluster.add_node(gpus=1, labels={"a": "b"})
    await cluster.add_pool("auto", deviceAssignment={"autoApproveSelector": {"matchLabels": {"a": "b"}}})
    operator = Operator(cluster)
    assert (await operator.unassign(pool=PoolRef("auto"), wait=60)).not_ready == []
    await cluster.settle()
    assert cluster.states() == ["Ready"]
    assert (await operator.unassign(cluster.device_name(0))).unchanged == 1
    await operator.assign("auto", cluster.device_name(0), wait=60)
    assert cluster.device(0).metadata.annotations == {names.CLUSTER_ASSIGNMENT: "auto"}


async def test_a_dry_run_foretells_the_totals(cluster):
    await cluster.add_node()
    await cluster.add_pool("old", slices=4)
    await cluster.add_pool("new", "team-a", profile="2g.20gb", slices=2)
    await cluster.assign("old", 0, 1)
    operator, devices = Operator(cluster), [cluster.device_name(1), cluster.device_name(2)]
    told = (await operator.assign("new", *devices, dry_run=True)).pools
    assert [(total.pool, total.before, total.after) for total in told] == [("old", 8, 4), ("new", 0, 12)]
    assert operator.writes == []
    await operator.assign("new", *devices)
    await cluster.settle()
    assert [cluster.capacity(total.pool)[0] for total in told] == [4, 12]


async def test_a_pod_is_said_to_hold_a_gpu_only_when_that_is_known(cluster):
    node = await cluster.add_node()
    await cluster.add_pool("a")
    await cluster.add_pool("b")
    await cluster.assign("a", 0, 1)
    await cluster.assign("b", 2)
    pod = (await cluster.run_pod("a")).metadata.key
    await cluster.run_pod("b")
    held = next(slot for slot in (0, 1) if node.machine.gpus[slot].all_processes())
    operator, name = Operator(cluster), cluster.device_name

    async def pods(*slots):
        return in_the_way(await operator.unassign(*map(name, slots), dry_run=True))

    assert await pods(0) == await pods(1) == {pod: False}
    assert await pods(0, 1) == {pod: True}
    await cluster.mark_device(held, annotations={names.CORDONED: "true"})
    assert (await pods(held), await pods(1 - held)) == ({pod: True}, {})

    await cluster.mark_device(held, annotations={names.CORDONED: None})
    await operator.unassign(name(held), wait=60)
    await cluster.settle()
    # The agent goes on naming the Pod on the GPU that has left.
    assert await pods(1 - held) == {}


async def test_a_pod_too_large_for_the_gpus_that_stay_is_certainly_in_the_way(cluster):
    await cluster.add_node()
    await cluster.add_pool("a")
    await cluster.assign("a", 0, 1)
    pod = await cluster.run_pod("a", 2)
    outcome = await Operator(cluster).unassign(cluster.device_name(0), dry_run=True)
    assert in_the_way(outcome) == {pod.metadata.key: True}


async def test_a_count_gives_up_broken_gpus_first_and_busy_ones_last(cluster):
    await cluster.add_pool("a")
    nodes = [await cluster.add_node(name, gpus=1) for name in ("n1", "n2", "n3")]
    await cluster.assign("a", 0, node="n3")
    await cluster.run_pod("a")
    await cluster.assign("a", 0, node="n1")
    await cluster.assign("a", 0, node="n2")
    nodes[0].machine.raise_xid(nodes[0].machine.gpus[0], 48)
    await cluster.settle()
    for count in (1, 2):
        outcome = await Operator(cluster).unassign(pool=PoolRef("a"), count=count, dry_run=True)
        assert moved(outcome) == [cluster.device_name(0, node) for node in ("n1", "n2")[:count]]


async def test_another_persons_assignment_is_kept_and_any_other_edit_is_no_obstacle(cluster):
    await cluster.add_node(gpus=3)
    await cluster.add_pool("mine")
    await cluster.add_pool("theirs")
    operator = Operator(cluster)
    plan = await operator.plan("mine", nodes=("n1",))
    await cluster.assign("theirs", 0)
    await cluster.mark_device(1, labels={"note": "x"})
    await cluster.assign("mine", 2)
    outcome = await operator.carry_out(plan, wait=60)
    assert [(each.device, each.reason) for each in outcome.failed] == [
        (cluster.device_name(0), "ChangedMeanwhile")
    ]
    assert [cluster.device(slot).status.pool_ref.name for slot in range(3)] == ["theirs", "mine", "mine"]


async def test_a_run_that_fails_in_part_is_finished_by_the_next(cluster):
    await cluster.add_node(gpus=40)
    await cluster.add_pool("a")
    operator = Operator(cluster)

    async def fail_after_five(request):
        if request.verb == "patch" and len(operator.writes) > 5:
            raise api_error(500, "InternalError", "failed calling webhook")

    operator.before_send = fail_after_five
    outcome = await operator.assign("a", nodes=("n1",))
    assert (len(outcome.changes), len(outcome.failed)) == (5, 35)
    assert {each.reason for each in outcome.failed} == {"InternalError", writing.NOT_TRIED}
    outcome = await Operator(cluster).assign("a", nodes=("n1",), wait=60)
    assert (len(outcome.changes), outcome.unchanged, set(cluster.states())) == (35, 5, {"Assigned"})


@pytest.mark.parametrize("few", [fleet.FEW, 0])
async def test_a_wait_ends_with_the_reason_of_each_gpu_that_is_not_there(cluster, monkeypatch, few):
    monkeypatch.setattr(writing, "FEW", few)
    node = await cluster.add_node(gpus=3)
    await cluster.add_pool("old")
    await cluster.add_pool("new")
    await cluster.assign("old", 0)
    await cluster.run_pod("old")
    node.machine.raise_xid(node.machine.gpus[1], 48)
    outcome = await Operator(cluster).assign("new", nodes=("n1",), move=True, wait=60)
    assert [each.reason for each in outcome.not_ready] == ["Draining", "DoubleBitECC"]


async def test_a_gpu_deleted_meanwhile_fails_alone(cluster):
    await cluster.add_node(gpus=2)
    await cluster.add_pool("a")
    operator = Operator(cluster)
    plan = await operator.plan("a", nodes=("n1",))
    await cluster.stop(cluster.world.controllers["controller-0"])
    cluster.check_at_end = False
    await cluster.client.delete(GPU_DEVICE, cluster.device_name(0))
    outcome = await operator.carry_out(plan)
    assert ([each.reason for each in outcome.failed], moved(outcome)) == (
        ["NotFound"],
        [cluster.device_name(1)],
    )


async def test_emptying_a_pool_spares_a_member_that_was_just_given_to_another(cluster):
    await cluster.add_node(gpus=2)
    await cluster.add_pool("old")
    await cluster.add_pool("new")
    await cluster.assign("old", 0, 1)
    await cluster.stop(cluster.world.controllers["controller-0"])
    cluster.check_at_end = False
    await cluster.assign("new", 1)
    assert moved(await Operator(cluster).unassign(pool=PoolRef("old"))) == [cluster.device_name(0)]


@pytest.mark.parametrize("faulted", [False, True])
async def test_unassign_waits_for_the_mig_mode(cluster, faulted):
    node = await cluster.serve(0, profile="1g.10gb")
    pod, gpu, name = await cluster.run_pod("p"), node.machine.gpus[0], cluster.device_name(0)
    if faulted:
        node.machine.raise_xid(gpu, 74)
        await cluster.settle()
    assert [each.reason for each in (await Operator(cluster).unassign(name, wait=60)).not_ready] == [
        "Draining"
    ]
    await cluster.client.delete(POD, pod.metadata.name, pod.metadata.namespace)
    assert (await Operator(cluster).unassign(name, wait=60)).not_ready == []
    assert not gpu.mig_enabled


@pytest.mark.parametrize("spec", [{}, {"profile": "1g.10gb"}])
async def test_unassign_is_not_done_until_the_agent_says_so(cluster, spec):
    node = await cluster.serve(0, **spec)
    await cluster.stop(node.agent)
    cluster.check_at_end = False
    outcome = await Operator(cluster).unassign(cluster.device_name(0), wait=60)
    assert [each.reason for each in outcome.not_ready] == ["AwaitingAgent"]


async def test_a_count_passes_over_a_gpu_that_would_have_to_wait(cluster):
    for node in ("n1", "n2", "n3"):
        await cluster.add_node(node, gpus=1)
    await cluster.add_pool("old")
    await cluster.add_pool("new")
    await cluster.assign("old", 0)
    await cluster.run_pod("old")
    await cluster.assign(None, 0)
    operator = Operator(cluster)
    await release_driver(operator.fleet, "n2", seconds=3600, timeout=60)
    with pytest.raises(Refused, match="1 Draining, 1 DriverReleased"):
        await operator.assign("new", count=2)
    outcome = await operator.assign("new", count=1, wait=60)
    assert (moved(outcome), outcome.not_ready) == ([cluster.device_name(0, "n3")], [])


async def test_a_pool_that_is_not_supported_is_refused(cluster):
    await cluster.add_node()
    await cluster.add_pool("a", backend="HAMi", profile="1g.10gb", slices=2)
    operator = Operator(cluster)
    for attempt in (
        lambda: operator.assign("a", cluster.device_name(0)),
        lambda: operator.assign("a", count=1),
        lambda: operator.apply("version: 1\npools: {a: {n1: all}}"),
    ):
        with pytest.raises(Refused, match="SlicedMigUnsupported"):
            await attempt()
    assert operator.writes == []


async def test_a_selection_that_cannot_be_meant_is_an_error_and_a_repeat_is_not(cluster):
    await cluster.serve(0, 1)
    await cluster.add_node("n2", "T4", gpus=2)
    await cluster.add_pool("other")
    await cluster.assign("p", 0, node="n2")
    await cluster.assign("other", 2)
    operator, pool, name = Operator(cluster), PoolRef("p"), cluster.device_name
    for devices, selection, cause in [
        ([name(0), name(2)], {"pool": pool}, f"{name(2)}: .* in other"),
        ([name(3)], {"pool": pool}, "in no pool"),
        ([name(0), name(0, "n2")], {"nodes": ("n1",)}, "T4 on n2"),
        ([], {"pool": pool, "models": ("H1000",)}, "model 'H1000'"),
        ([], {"pool": pool, "models": ("T4", "H1000")}, "model 'H1000'"),
    ]:
        with pytest.raises(BadInput, match=cause):
            await operator.unassign(*devices, **selection)
    with pytest.raises(BadInput, match="rule out"):
        await operator.assign("p", name(3), name(1, "n2"), nodes=("n1",), count=1)
    assert operator.writes == []
    for changed in (1, 0):
        assert len((await operator.unassign(name(0), pool=pool, wait=60)).changes) == changed
        assert len((await operator.unassign(pool=pool, models=("H100",), wait=60)).changes) == changed
