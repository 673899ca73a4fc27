"""The contract's admission rules, as the chart puts them in force and the webhook's process applies them."""

import asyncio
import json
import ssl
from base64 import b64decode, b64encode

import pytest

from gpuplane.api import names
from gpuplane.api.core import INSTALL_KINDS, NAMESPACE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.meta import Kind, Object
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL, PoolRef
from gpuplane.kube.client import Scope
from gpuplane.kube.errors import ApiError
from simulator.live.programs import ProgramFailed
from testbed.waiting import eventually
from tests.contract import test_admission as contract
from tests.contract.test_admission import WHOLE_POD, denial, requesting
from tests.e2e.observing import metric
from tests.e2e.visit import SECRET, SERVICE_ACCOUNT
from tests.support import manifests
from tests.support.cluster import condition
from tests.support.manifests import pod, pool

pytestmark = pytest.mark.real

DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments", Object, namespaced=True)


@pytest.fixture
def guarded(visit):
    return visit


test_labels = contract.test_a_pod_that_follows_its_namespace_and_pool_at_once_is_labelled
test_scheduling_hints = contract.test_the_server_accepts_the_scheduling_hints
test_labels_cannot_be_changed = contract.test_the_pool_labels_cannot_be_changed
test_labels_cannot_be_added = contract.test_the_pool_labels_cannot_be_added_later
test_pool_selectors = contract.test_a_pools_selector_is_checked_on_creation_and_on_change
test_assignment_and_hardware = contract.test_an_assignment_is_checked_against_the_stored_hardware


async def refused(write):
    try:
        await write
    except ApiError as error:
        return error.message


async def own_pods(visit, component):
    pods = await visit.client.list(POD, Scope(visit.installation.namespace))
    return [each for each in pods if each.metadata.name.startswith(f"gpuplane-{component}-")]


async def test_one_applied_file_leads_to_a_running_pod(visit):
    name = f"{visit.name}-applied"
    ref = PoolRef(name, name)
    # Its own account: the API server waits only a second or two for a new namespace's default one.
    account = {"serviceAccountName": "job"}
    objects = (
        manifests.namespace(name),
        SERVICE_ACCOUNT.manifest("job", namespace=name),
        pool(name, name),
        pod("job", name, {ref.claim.resource_name: "2"}, **account),
    )
    machine = await visit.add_node()
    visit.plane.run("kubectl", "apply", "-f-", stdin="\n---\n".join(map(json.dumps, objects)))

    await visit.assign(ref, 0, 1)
    job = await visit.shows(POD, "job", lambda p: p.status.phase == "Running", name)
    assert job.spec.node_name == visit.name
    assert [len(list(gpu.all_processes())) for gpu in machine.gpus] == [1, 1, 0, 0]
    await visit.capacity(ref, total=2, used=2)

    # The total is a rule, and what is in use is not.
    def ask(units):
        more = pod("more", name, {ref.claim.resource_name: units}, **account)
        return visit.client.create(POD, more, dry_run=True)

    await ask("2")
    assert "has 2 in all; request at most 2" in await eventually(lambda: refused(ask("3")))
    await visit.client.delete(POD, "job", name)
    await visit.capacity(ref, total=2, used=0)


async def test_an_init_container_or_a_sidecar_alone_counts_as_a_request(visit):
    await visit.add_node()
    ref = await visit.add_pool(visit.name, visit.name)
    await visit.assign(ref, 0, 1)
    await visit.capacity(ref, total=2)
    for used, where in enumerate(("init", "sidecar"), 1):
        manifest = requesting(where, ref.claim.resource_name, visit.name)
        manifest["metadata"]["name"] = where
        assert (await visit.client.create(POD, manifest)).metadata.labels[names.POOL_LABEL] == ref.name
        await visit.shows(POD, where, lambda p: p.status.phase == "Running", visit.name)
        await visit.capacity(ref, total=2, used=used)
        unknown = requesting(where, "gpu.deckhouse.io/unknown", visit.name)
        assert "create the pool" in await denial(visit.client.create(POD, unknown))


async def test_a_pod_tolerates_its_pools_taints_alone_and_a_second_call_adds_nothing(visit):
    scheduling = {"strategy": "Spread", "taints": [{"key": "own", "value": "v"}]}
    ref = await visit.add_pool(visit.name, scheduling=scheduling)
    await visit.add_pool(f"{visit.name}-2", scheduling={"taints": [{"key": "other"}]})
    first = await visit.client.create(
        WHOLE_POD, pod("job", visit.name, {ref.claim.resource_name: "1"}), dry_run=True
    )
    assert first["metadata"]["labels"][names.POOL_SCOPE_LABEL] == "cluster"
    keys = [toleration["key"] for toleration in first["spec"]["tolerations"]]
    assert [key for key in keys if not key.startswith("node.kubernetes.io/")] == ["nvidia.com/gpu", "own"]
    again = pod("job", visit.name, metadata={"labels": first["metadata"]["labels"]}, **first["spec"])
    assert (await visit.client.create(WHOLE_POD, again, dry_run=True))["spec"] == first["spec"]


async def test_an_empty_pool_admits_with_a_warning_and_no_hints(visit):
    ref = await visit.add_pool(visit.name, visit.name)
    manifest = json.dumps(pod("job", visit.name, {ref.claim.resource_name: "5"}))
    with pytest.raises(ProgramFailed, match=r"Warning: .* has no GPUs yet"):
        visit.plane.run(
            "kubectl", "create", "--warnings-as-errors", "--validate=false", "-f-", stdin=manifest
        )
    spec = (await visit.client.get(WHOLE_POD, "job", visit.name))["spec"]
    assert not {"affinity", "topologySpreadConstraints"} & spec.keys()


async def test_a_denied_pod_is_told_the_rule_and_the_remedy(visit):
    name, elsewhere = visit.name, f"{visit.name}-elsewhere"
    await visit.add_namespace(elsewhere)
    own, foreign = await visit.add_pool(name, name), await visit.add_pool(elsewhere, elsewhere)
    shared = await visit.add_pool(f"{name}-shared")

    async def told(remedy, *resources):
        manifest = pod("job", name, dict.fromkeys(resources, "1"))

        async def named():
            message = await denial(visit.client.create(POD, manifest))
            assert f"Pod {name}/job" in message
            # The hint about another pool comes from the cache.
            return remedy in message

        await eventually(named)

    await told("one pool only; keep one", own.claim.resource_name, shared.claim.resource_name)
    await told("create the pool, or correct its name", "gpu.deckhouse.io/unknown")
    await told("there is no ClusterGPUPool", "cluster.gpu.deckhouse.io/unknown")
    await told("serves another namespace only", foreign.claim.resource_name)
    await told(f"request {shared.claim.resource_name}", f"gpu.deckhouse.io/{shared.name}")


async def test_a_name_is_taken_once_and_a_twin_that_slips_past_admits_no_pod(visit):
    name, client = visit.name, visit.client
    await visit.add_pool(name, "default")
    created = (await client.get(GPU_POOL, name, "default")).metadata.creation_timestamp
    # Of two pools from the same second, either may win.
    await eventually(lambda: client.clock.timestamp() > created)
    for kind, twin in ((CLUSTER_GPU_POOL, pool(name)), (GPU_POOL, pool(name, name))):
        assert "choose another name" in await eventually(
            lambda kind=kind, twin=twin: refused(client.create(kind, twin, dry_run=True))
        )

    configurations = INSTALL_KINDS["ValidatingWebhookConfiguration"]
    index = [w["name"] for w in (await client.get(configurations, "gpuplane"))["webhooks"]].index(
        "validate-pool.gpu.deckhouse.io"
    )

    def exempt(selector):
        change = {"op": "replace", "path": f"/webhooks/{index}/objectSelector", "value": selector}
        return client.patch(configurations, "gpuplane", [change])

    visit.stack.push_async_callback(exempt, {})
    await exempt({"matchExpressions": [{"key": name, "operator": "DoesNotExist"}]})
    twin = pool(name, name)
    twin["metadata"]["labels"] = {name: ""}

    async def slips_past():
        return not await refused(client.create(GPU_POOL, twin))

    await eventually(slips_past)
    await visit.shows(
        GPU_POOL, name, lambda p: condition(p, "Configured") == ("False", "NameCollision"), name
    )
    job = pod("job", name, {f"gpu.deckhouse.io/{name}": "1"})
    message = await eventually(lambda: refused(client.create(POD, job, dry_run=True)))
    assert "is not configured (NameCollision)" in message


async def test_a_gpu_has_one_assignment_may_move_straight_on_and_takes_none_while_ignored(visit):
    name = visit.name
    own, shared = await visit.add_pool(name, name), await visit.add_pool(f"{name}-shared")
    await visit.client.create(GPU_DEVICE, GPU_DEVICE.manifest(visit.device(0)))

    def mark(**metadata):
        return visit.client.patch(GPU_DEVICE, visit.device(0), {"metadata": metadata})

    await visit.annotate(0, own)
    message = await denial(mark(annotations={names.CLUSTER_ASSIGNMENT: shared.name}))
    assert visit.device(0) in message and names.CLUSTER_ASSIGNMENT in message
    message = await denial(mark(annotations={names.ASSIGNMENT: shared.name}))
    assert f"use the annotation {names.CLUSTER_ASSIGNMENT}" in message
    await visit.annotate(0, shared)
    await mark(labels={names.IGNORE_LABEL: "true"})
    assert names.IGNORE_LABEL in await denial(visit.annotate(0, own))


async def test_an_agents_pod_bound_token_writes_its_own_node_only(visit):
    mine, other = visit.name, f"{visit.name}-other"
    await visit.add_node(agent=False)

    async def scheduled():
        return next((p for p in await own_pods(visit, "agent") if p.spec.node_name == mine), None)

    bound_to = (await eventually(scheduled)).metadata.name
    agent = visit.connect(await visit.token("gpuplane-agent", kind="Pod", name=bound_to))
    unbound = visit.connect(await visit.token("gpuplane-agent"))

    def create(client, name):
        return client.create(GPU_NODE_STATE, GPU_NODE_STATE.manifest(name, spec={"nodeName": name}))

    def report(client, name, version):
        status = {"status": {"report": {"driverVersion": version}}}
        return client.patch(GPU_NODE_STATE, name, status, subresource="status")

    await create(agent, mine)
    await report(agent, mine, "1")
    assert other in await denial(create(agent, other))
    await create(visit.client, other)
    visit.stack.push_async_callback(visit.client.delete, GPU_NODE_STATE, other)
    assert "its own node" in await denial(report(agent, other, "1"))
    assert "Pod-bound token" in await denial(report(unbound, mine, "2"))


async def test_with_no_webhook_the_policies_hold_and_our_own_pods_are_admitted(visit):
    await contract.test_an_outage_stops_gpu_pods_pools_and_assignments_and_nothing_else(visit)

    client, closed, system = visit.client, f"{visit.name}-closed", visit.installation.namespace
    await visit.add_namespace(closed, enabled=False)
    for where in ("app", "init", "sidecar"):
        for resource in ("gpu.deckhouse.io/p", "cluster.gpu.deckhouse.io/p"):
            message = await denial(client.create(POD, requesting(where, resource, closed)))
            assert f"Pod {closed}/job" in message and f"kubectl label namespace {closed}" in message

    def scale(component, replicas):
        patch = {"spec": {"replicas": replicas}}
        return client.patch(DEPLOYMENT, f"gpuplane-{component}", patch, namespace=system)

    # Even where the webhooks apply.
    await client.patch(NAMESPACE, system, {"metadata": {"labels": {names.ENABLED_LABEL: "true"}}})
    await visit.add_node(agent=False)
    for component in ("controller", "webhook"):
        visit.stack.push_async_callback(scale, component, 0)
        await scale(component, 1)

    async def all_run():
        pods = await client.list(
            POD, Scope(system, fields=f"spec.nodeName={visit.name},status.phase=Running")
        )
        return {each.metadata.name.split("-")[1] for each in pods} == {"agent", "controller", "webhook"}

    await eventually(all_run)
    await visit.start_webhooks()
    await client.create(POD, pod("new", visit.name, {f"gpu.deckhouse.io/{visit.name}": "1"}))


async def test_no_request_fails_while_the_certificate_is_replaced(visit):
    client, system = visit.client, visit.installation.namespace
    ref = await visit.add_pool(visit.name, visit.name)
    job = pod("job", visit.name, {ref.claim.resource_name: "1"})

    async def served():
        """On a new connection, unlike the API server's reviews, and with the trust that it has now."""
        configuration = await client.get(INSTALL_KINDS["MutatingWebhookConfiguration"], "gpuplane")
        bundle = b64decode(configuration["webhooks"][0]["clientConfig"]["caBundle"]).decode()
        _, writer = await asyncio.open_connection(
            "127.0.0.1",
            visit.installation.webhook_port,
            ssl=ssl.create_default_context(cadata=bundle),
            server_hostname=f"gpuplane-webhook.{system}.svc",
        )
        certificate = writer.get_extra_info("peercert")
        writer.close()
        await writer.wait_closed()
        return certificate

    async def replaced():
        await client.create(POD, job, dry_run=True)
        return await served() != before

    before = await served()
    (secret,) = await client.list(SECRET, Scope(system, fields="type=kubernetes.io/tls"))
    damage = {"data": {"tls.key": b64encode(b"damaged").decode()}}
    await client.patch(SECRET, secret["metadata"]["name"], damage, namespace=system)
    await eventually(replaced)
    await client.create(POD, job, dry_run=True)
    expiry = await metric(visit.webhook, "gpuplane_webhook_certificate_expiry_timestamp_seconds")
    assert expiry == ssl.cert_time_to_seconds((await served())["notAfter"])
