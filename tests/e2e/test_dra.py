"""DRA pools on the real control plane. The tests write what an agent would; tests/kubelet runs one."""

import json
from contextlib import suppress

import pytest
import yaml

from fakes.nvml.machine import slot_address
from gpuplane.api import dra, names
from gpuplane.api.core import EVENT, NODE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.meta import Kind
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.kube.client import Scope
from gpuplane.kube.errors import ApiError
from testbed.waiting import eventually
from tests.deploy.chart import blocks
from tests.e2e.visit import BATCH_SCHEDULER, GPUS
from tests.support import manifests
from tests.support.claims import CLAIM, CLASS, SLICE, TEMPLATE, exactly, first_available, resource_slice
from tests.support.cluster import condition

pytestmark = pytest.mark.real

QUOTA = Kind("v1", "ResourceQuota", "resourcequotas", dict, namespaced=True)
PRIORITY = Kind("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", dict, namespaced=False)
WHOLE_POD = POD.view(dict)
SLICES = 10
TOTAL = GPUS * SLICES


async def serve(visit, **spec):
    """The visit's node, with all its GPUs in a DRA pool of the visit's name."""
    client, name = visit.client, visit.name
    await visit.add_node(agent=False)
    await client.create(GPU_NODE_STATE, GPU_NODE_STATE.manifest(name, spec={"nodeName": name}))
    gpus = [
        {"hardware": {"uuid": f"GPU-{name}-{slot}", "product": "T4", "pci": {"address": slot_address(slot)}}}
        for slot in range(GPUS)
    ]

    async def report(**more):
        status = {"report": {"gpus": [gpu | more for gpu in gpus]}}
        await client.patch(GPU_NODE_STATE, name, {"status": status}, subresource="status")

    await report()
    ref = await visit.add_pool(name, name, backend="DRA", slices=SLICES, **spec)
    for slot in range(GPUS):
        await visit.shows(GPU_DEVICE, visit.device(slot), lambda device: device.status.hardware)
        await visit.annotate(slot, ref)
    await visit.capacity(ref, TOTAL)
    pool = await visit.shows(
        ref.kind, name, lambda p: condition(p, "Supported") == ("True", "Supported"), name
    )
    await client.create(SLICE, resource_slice(name, name, devices=TOTAL, pool_uid=pool.metadata.uid))
    visit.stack.push_async_callback(client.delete, SLICE, name)
    await report(offer={"poolUID": pool.metadata.uid})
    return ref


def pod(visit, name, units, *, init=0, **spec):
    resource = names.NAMESPACED_PREFIX + visit.name
    if init:
        spec["initContainers"] = [manifests.container({resource: init}, "init")]
    return manifests.pod(name, visit.name, {resource: units}, **spec)


def claimant(visit, name, claim):
    """It names no pool, so no webhook and no quota on the pool's resource sees it."""
    return manifests.pod(
        name,
        visit.name,
        resourceClaims=[{"name": "gpu", "resourceClaimName": claim}],
        tolerations=[{"operator": "Exists"}],
        nodeSelector={"kubernetes.io/hostname": visit.name},
    )


async def placed(visit, manifest):
    name = (await visit.client.create(POD, manifest)).metadata.name
    return await visit.shows(WHOLE_POD, name, lambda pod: pod["spec"].get("nodeName"), visit.name)


async def turned_away(visit, manifest, why):
    """The scheduler tried to place it, and failed for this reason."""
    name = (await visit.client.create(POD, manifest)).metadata.name
    found = await visit.shows(WHOLE_POD, name, lambda pod: why in json.dumps(pod["status"]), visit.name)
    assert "nodeName" not in found["spec"]
    await visit.client.delete(POD, name, visit.name)


async def claim_of(visit, bound):
    name = bound["status"]["extendedResourceClaimStatus"]["resourceClaimName"]
    return await visit.client.get(CLAIM, name, visit.name)


async def refusal(request):
    with pytest.raises(ApiError) as refused:
        await request
    assert refused.value.code == 403
    return refused.value.message


async def admitted(request):
    with suppress(ApiError):
        return await request


async def gone(visit, kind, name, namespace=""):
    async def missing():
        return await visit.client.find(kind, name, namespace) is None

    await eventually(missing)


async def test_admission_used_and_quotas_follow_what_the_scheduler_allocates(visit):
    client, name = visit.client, visit.name
    ref = await serve(visit)
    resource = ref.claim.resource_name
    assert "at most 32" in await refusal(client.create(POD, pod(visit, "large", 30, init=3)))
    assert "spec.nodeName" in await refusal(client.create(POD, pod(visit, "pinned", 1, nodeName=name)))

    # As a kubelet leaves it, once a device plugin has had the name.
    leftover = {field: {resource: "0"} for field in ("capacity", "allocatable")}
    await client.patch(NODE, name, {"status": leftover}, subresource="status")
    await visit.shows(NODE.view(dict), name, lambda node: resource not in json.dumps(node["status"]))

    [documented] = [block for block in blocks("tenants.md", "yaml") if "deviceclass" in block]
    quota = yaml.safe_load(documented.replace("train", name).replace("team-a", name))
    assert list(quota["spec"]["hard"].values()) == [32, 32]
    await client.create(QUOTA, quota)
    await visit.shows(QUOTA, "gpus", lambda quota: quota["status"].get("used"), name)

    # Admission refuses every Pod until its own cache has the quota's status.
    most = pod(visit, "most", 29, init=3)
    await eventually(lambda: admitted(client.create(POD, most, dry_run=True)))
    claim = await claim_of(visit, await placed(visit, most))
    assert len(claim["status"]["allocation"]["devices"]["results"]) == 32
    await visit.capacity(ref, TOTAL, used=32)
    # The quota on the resource has counted 29, and the one on the class 32.
    assert "exceeded quota" in await refusal(client.create(POD, pod(visit, "four", 4)))
    await turned_away(visit, pod(visit, "three", 3), "exceeded quota")

    # Left to itself, Kubernetes 1.34 keeps a finished Pod's claim for as long as the Pod exists.
    await client.delete(QUOTA, "gpus", name)
    await eventually(lambda: admitted(client.create(POD, pod(visit, "next", 9))))
    await visit.shows(WHOLE_POD, "next", lambda pod: "Unschedulable" in json.dumps(pod["status"]), name)
    await client.patch(POD, "most", {"status": {"phase": "Succeeded"}}, namespace=name, subresource="status")
    await gone(visit, CLAIM, claim["metadata"]["name"], name)
    await visit.capacity(ref, TOTAL, used=9)
    await client.delete(ref.kind, name, name)
    await gone(visit, CLASS, dra.class_name(name))


async def test_no_way_round_the_pools_resource_is_open_and_other_drivers_work(visit):
    client, name = visit.client, visit.name
    await serve(visit)
    ours, anything, theirs = dra.class_name(name), f"anything-{name}", f"theirs-{name}"
    await client.create(CLASS, CLASS.manifest(anything, spec={}))

    first = await placed(visit, pod(visit, "first", 1))
    generated = await claim_of(visit, first)
    generated_name = generated["metadata"]["name"]
    disguise = {key: generated["metadata"][key] for key in ("annotations", "ownerReferences")}
    for spec in (exactly(ours), first_available(theirs, ours)):
        by_hand = CLAIM.manifest("by-hand", namespace=name, metadata=disguise, spec=spec)
        assert "only a scheduler may claim" in await refusal(client.create(CLAIM, by_hand))
        template = TEMPLATE.manifest("by-hand", namespace=name, spec={"spec": spec})
        assert "only a scheduler may claim" in await refusal(client.create(TEMPLATE, template))
    implicit = {f"deviceclass.resource.kubernetes.io/{ours}": 1}
    for resources in ({"limits": implicit}, {"requests": implicit}):
        asking = manifests.pod("implicit", name, containers=[manifests.container({}, resources=resources)])
        assert "by the name of its DeviceClass" in await refusal(client.create(POD, asking))

    for claim, spec in (("wide", exactly(anything)), ("choosy", first_available(anything))):
        await client.create(CLAIM, CLAIM.manifest(claim, namespace=name, spec=spec))
        await turned_away(visit, claimant(visit, claim, claim), "through the DeviceClass of that pool")
    await turned_away(visit, claimant(visit, "second", generated_name), "no other may share it")
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "second", "uid": "another"}
    adopt = {"metadata": {"ownerReferences": [owner]}}
    assert "cannot gain an owner" in await refusal(client.patch(CLAIM, generated_name, adopt, namespace=name))

    # Without an owner the claim outlives its Pod, and is then deallocated. It is of no use to another.
    await client.patch(CLAIM, generated_name, {"metadata": {"ownerReferences": None}}, namespace=name)
    await client.delete(POD, "first", name, now=True)
    await visit.shows(CLAIM, generated_name, lambda claim: not claim["status"], name)
    await turned_away(visit, claimant(visit, "heir", generated_name), "no other may share it")

    held = (await claim_of(visit, await placed(visit, pod(visit, "held", 1))))["metadata"]["name"]
    await client.delete(CLAIM, held, name)
    await client.patch(CLAIM, held, {"metadata": {"finalizers": None}}, namespace=name)
    assert await client.find(CLAIM, held, name) is None

    selector = {"cel": {"expression": 'device.driver == "nic.example.com"'}}
    await client.create(CLASS, CLASS.manifest(theirs, spec={"selectors": [selector]}))
    await client.create(SLICE, resource_slice(theirs, name, driver="nic.example.com"))
    await client.create(TEMPLATE, TEMPLATE.manifest("nic", namespace=name, spec={"spec": exactly(theirs)}))
    await client.create(CLAIM, CLAIM.manifest("nic", namespace=name, spec=exactly(theirs)))
    await placed(visit, claimant(visit, "networked", "nic"))
    await placed(visit, pod(visit, "both", 1, resourceClaims=[{"name": "nic", "resourceClaimName": "nic"}]))


async def test_a_claim_or_a_template_that_requests_nothing_is_not_refused(visit):
    client, name = visit.client, visit.name
    await client.create(CLAIM, CLAIM.manifest("empty", namespace=name, spec={}))
    await client.create(TEMPLATE, TEMPLATE.manifest("empty", namespace=name, spec={"spec": {}}))
    await visit.add_node(agent=False)
    await placed(visit, claimant(visit, "modest", "empty"))


async def test_a_pod_of_higher_priority_preempts_none_that_holds_a_claim(visit):
    client, name = visit.client, visit.name
    await serve(visit)
    await client.create(PRIORITY, PRIORITY.manifest(name, value=1000))
    for holder in ("one", "other"):
        await placed(visit, pod(visit, holder, TOTAL // 2))
    await eventually(lambda: admitted(client.create(POD, pod(visit, "urgent", 1, priorityClassName=name))))
    waiting = await visit.shows(
        WHOLE_POD, "urgent", lambda pod: "preemption" in json.dumps(pod["status"]), name
    )
    assert "nominatedNodeName" not in waiting["status"]
    assert not any(pod.metadata.deletion_timestamp for pod in await client.list(POD, Scope(name)))


async def test_an_agent_writes_only_our_drivers_slices_of_its_own_node(visit):
    client, name = visit.client, visit.name
    await visit.add_node(agent=False)
    agent = visit.connect(await visit.token("gpuplane-agent", kind="Node", name=name))
    await agent.create(SLICE, resource_slice(name, name))
    await agent.patch(SLICE, name, {"spec": {"pool": {"generation": 2}}})
    await agent.delete(SLICE, name)

    everywhere = resource_slice(name, None)
    everywhere["spec"]["allNodes"] = True
    for foreign in (resource_slice(name, "elsewhere"), resource_slice(name, name, driver="a.b"), everywhere):
        assert "on its own node" in await refusal(agent.create(SLICE, foreign))
        await client.create(SLICE, foreign)
        assert "on its own node" in await refusal(agent.patch(SLICE, name, {"spec": {"devices": []}}))
        assert "on its own node" in await refusal(agent.delete(SLICE, name))
        await client.delete(SLICE, name)


async def test_a_pools_scheduler_places_its_pods_unless_they_name_another(visit):
    await serve(visit, scheduling={"schedulerName": BATCH_SCHEDULER})
    await visit.client.create(POD, pod(visit, "own", 1, schedulerName="elsewhere"))
    await placed(visit, pod(visit, "plain", 1))
    # The API server has filled in this name before any webhook sees a Pod, so it cannot be a choice.
    await placed(visit, pod(visit, "explicit", 1, schedulerName="default-scheduler"))

    async def schedulers():
        events = await visit.client.list(EVENT.view(dict), Scope(visit.name, fields="reason=Scheduled"))
        found = {event["involvedObject"]["name"]: event["reportingComponent"] for event in events}
        return len(found) > 1 and found

    assert await eventually(schedulers) == {"plain": BATCH_SCHEDULER, "explicit": BATCH_SCHEDULER}
    own = (await visit.client.get(WHOLE_POD, "own", visit.name))["spec"]
    assert (own["schedulerName"], own.get("nodeName")) == ("elsewhere", None)
