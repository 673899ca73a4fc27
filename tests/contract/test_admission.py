"""Both servers evaluate the shipped policies and match conditions, and call the handlers alike."""

import pytest

from gpuplane.admission.manifests import AGENT_USER, NODE_NAME_CLAIM
from gpuplane.api import names
from gpuplane.api.core import NAMESPACE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL
from gpuplane.kube.errors import ApiError
from testbed.waiting import eventually
from tests.support import manifests
from tests.support.manifests import container, pod, pool

WHOLE_POD = POD.view(dict)


async def own_pool(api, **spec):
    await api.client.create(GPU_POOL, pool(api.name, api.name, **spec))
    return f"gpu.deckhouse.io/{api.name}"


def requesting(where, resource, namespace):
    asking = container({resource: "1"}, "asks")
    return {
        "app": pod("job", namespace, {resource: "1"}),
        "init": pod("job", namespace, initContainers=[asking]),
        "sidecar": pod("job", namespace, initContainers=[{**asking, "restartPolicy": "Always"}]),
    }[where]


async def denial(write):
    with pytest.raises(ApiError) as refusal:
        await write
    assert refusal.value.code == 403
    return refusal.value.message


@pytest.mark.parametrize("where", ["app", "init", "sidecar"])
async def test_a_pod_that_follows_its_namespace_and_pool_at_once_is_labelled(guarded, where):
    resource = await own_pool(guarded)
    stored = await guarded.client.create(WHOLE_POD, requesting(where, resource, guarded.name))
    assert stored["metadata"]["labels"] == {
        names.POOL_LABEL: guarded.name,
        names.POOL_SCOPE_LABEL: "namespaced",
    }
    assert {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"} in stored["spec"][
        "tolerations"
    ]


@pytest.mark.parametrize(
    ("strategy", "field"), [("Spread", "topologySpreadConstraints"), ("BinPack", "affinity")]
)
async def test_the_server_accepts_the_scheduling_hints(guarded, strategy, field):
    scheduling = {"strategy": strategy, "schedulerName": "volcano", "taints": [{"key": "k", "value": "v"}]}
    await guarded.client.create(CLUSTER_GPU_POOL, pool(guarded.name, scheduling=scheduling))
    limits = {f"cluster.gpu.deckhouse.io/{guarded.name}": "1"}
    spec = (await guarded.client.create(WHOLE_POD, pod("job", guarded.name, limits)))["spec"]
    assert spec[field] and spec["schedulerName"] == "volcano"
    assert {"key": "k", "operator": "Equal", "value": "v", "effect": "NoSchedule"} in spec["tolerations"]


async def test_a_request_past_the_total_is_denied_however_it_is_spelled(guarded):
    resource, client = await own_pool(guarded), guarded.client
    status = {"status": {"capacity": {"total": 999}}}
    await client.patch(GPU_POOL, guarded.name, status, namespace=guarded.name, subresource="status")

    async def cached():
        try:
            await client.create(POD, pod("job", guarded.name, {resource: 1000}), dry_run=True)
        except ApiError:
            return True

    await eventually(cached)
    for quantity in ("1k", "1e3", "1Ki"):
        assert "has 999 in all" in await denial(
            client.create(POD, pod("job", guarded.name, {resource: quantity}))
        )
    await client.create(POD, pod("job", guarded.name, {resource: "+999"}))


@pytest.mark.parametrize("where", ["app", "init", "sidecar"])
@pytest.mark.parametrize("resource", ["gpu.deckhouse.io/p", "cluster.gpu.deckhouse.io/p"])
async def test_the_policy_keeps_pools_from_other_namespaces_with_no_webhook(guarded, where, resource):
    closed = f"{guarded.name}-closed"
    await guarded.client.create(NAMESPACE, manifests.namespace(closed, enabled=False))
    await guarded.stop_webhooks()
    message = await denial(guarded.client.create(POD, requesting(where, resource, closed)))
    assert f"Pod {closed}/job" in message and f"kubectl label namespace {closed}" in message


async def test_an_outage_stops_gpu_pods_pools_and_assignments_and_nothing_else(guarded):
    client, name = guarded.client, guarded.name
    resource = await own_pool(guarded)
    await client.create(
        GPU_DEVICE, GPU_DEVICE.manifest(name, metadata={"annotations": {names.ASSIGNMENT: name}})
    )
    await client.create(POD, pod("old", name, {resource: "1"}, metadata={"finalizers": ["example.com/hold"]}))
    await guarded.stop_webhooks()

    def annotate(**annotations):
        return client.patch(GPU_DEVICE, name, {"metadata": {"annotations": annotations}})

    for write in (
        client.create(POD, pod("new", name, {resource: "1"})),
        client.create(GPU_POOL, pool(f"{name}-2", name)),
        annotate(**{names.ASSIGNMENT: "other"}),
    ):
        with pytest.raises(ApiError, match="failed calling webhook"):
            await write
    await client.create(POD, pod("cpu", name, {"cpu": "1"}))
    await client.create(POD, pod("zero", name, {resource: 0}))
    await client.patch(GPU_POOL, name, {"metadata": {"labels": {"a": "b"}}}, namespace=name)
    await annotate(note="kept")
    await annotate(**{names.ASSIGNMENT: None})
    await client.delete(POD, "old", name)
    await client.patch(POD, "old", {"metadata": {"finalizers": None}}, namespace=name)
    assert await client.find(POD, "old", name) is None


@pytest.mark.parametrize("subresource", ["", "status"])
@pytest.mark.parametrize(
    "change", [{names.POOL_LABEL: "x"}, {names.POOL_LABEL: None}, {names.POOL_SCOPE_LABEL: "cluster"}]
)
async def test_the_pool_labels_cannot_be_changed(guarded, subresource, change):
    client, name = guarded.client, guarded.name
    await client.create(POD, pod("job", name, {await own_pool(guarded): "1"}))

    def relabel(labels):
        return client.patch(
            POD, "job", {"metadata": {"labels": labels}}, namespace=name, subresource=subresource
        )

    assert "cannot be changed" in await denial(relabel(change))
    assert (await relabel({"app": "web"})).metadata.labels["app"] == "web"


async def test_the_pool_labels_cannot_be_added_later(guarded):
    await guarded.client.create(POD, pod("job", guarded.name))
    patch = {"metadata": {"labels": {names.POOL_LABEL: ""}}}
    assert "cannot be changed" in await denial(
        guarded.client.patch(POD, "job", patch, namespace=guarded.name)
    )


async def test_an_agent_writes_its_own_nodes_state_only(guarded):
    mine, other = f"{guarded.name}-mine", f"{guarded.name}-other"
    agent = guarded.connect(AGENT_USER, {NODE_NAME_CLAIM: mine})

    def state(name):
        return GPU_NODE_STATE.manifest(name, spec={"nodeName": name})

    report = {"status": {"report": {"driverVersion": "1"}}}
    await agent.create(GPU_NODE_STATE, state(mine))
    await agent.patch(GPU_NODE_STATE, mine, report, subresource="status")
    assert other in await denial(agent.create(GPU_NODE_STATE, state(other)))
    await guarded.client.create(GPU_NODE_STATE, state(other))
    assert "its own node" in await denial(agent.patch(GPU_NODE_STATE, other, report, subresource="status"))
    assert "its own node" in await denial(agent.delete(GPU_NODE_STATE, other))
    assert "Pod-bound token" in await denial(guarded.connect(AGENT_USER).delete(GPU_NODE_STATE, mine))


async def test_a_pools_selector_is_checked_on_creation_and_on_change(guarded):
    broken = {"nodeSelector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}
    assert "needs at least one value" in await denial(own_pool(guarded, **broken))
    await own_pool(guarded)
    write = guarded.client.patch(GPU_POOL, guarded.name, {"spec": broken}, namespace=guarded.name)
    assert "spec.nodeSelector" in await denial(write)


async def test_an_assignment_is_checked_against_the_stored_hardware(guarded):
    client, name = guarded.client, guarded.name
    await client.create(GPU_DEVICE, GPU_DEVICE.manifest(name))
    hardware = {"product": "Tesla T4", "pci": {"address": "0000:1a:00.0"}}
    await client.patch(GPU_DEVICE, name, {"status": {"hardware": hardware}}, subresource="status")
    annotation = {"metadata": {"annotations": {names.ASSIGNMENT: name}}}
    assert "create the pool first" in await denial(client.patch(GPU_DEVICE, name, annotation))
    await own_pool(guarded, deviceSelector={"exclude": {"products": ["Tesla T4"]}})
    assert "exclude.products" in await denial(client.patch(GPU_DEVICE, name, annotation))
    await client.patch(GPU_POOL, name, {"spec": {"deviceSelector": None}}, namespace=name)
    assert (await client.patch(GPU_DEVICE, name, annotation)).metadata.annotations == {names.ASSIGNMENT: name}
