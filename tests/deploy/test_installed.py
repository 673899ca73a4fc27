"""The chart on a real API server, in a namespace other than the default, with its processes running."""

import asyncio
import json
import os
import pty
import shutil
import subprocess
import sys
from base64 import b64decode
from contextlib import asynccontextmanager

import pytest
import yaml

from gpuplane.api import names
from gpuplane.api.core import NAMESPACE, NODE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.dra import DEVICE_CLASS
from gpuplane.api.meta import Kind
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import CLUSTER_GPU_POOL
from gpuplane.certificates.keeper import CONFIGURATIONS, SECRET
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError
from simulator.live.installation import Installation
from testbed.waiting import eventually
from tests.deploy.chart import CHART, EVERYTHING, STORAGE, blocks, pod_of
from tests.support import manifests
from tests.support.cluster import condition
from tests.support.opener import Opener

pytestmark = pytest.mark.real

HOME = "gpus"
QUOTA = Kind("v1", "ResourceQuota", "resourcequotas", dict, namespaced=True)
REVIEW = Kind(
    "authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews", dict, namespaced=False
)
# What the optional objects are, beyond Kubernetes' own kinds.
OTHERS_KINDS = {
    "Certificate",
    "Issuer",
    "NodeFeatureRule",
    "PodMonitor",
    "PrometheusRule",
    "VolumeSnapshotClass",
}


@pytest.fixture(scope="module")
def installation(plane):
    installation = Installation(plane, namespace=HOME)
    plane.start_controller_manager("resourcequota-controller,clusterrole-aggregation-controller")
    installation.start_controller()
    installation.start_webhook()
    installation.wait_admitting()
    for manifest in (manifests.namespace("team-a"), manifests.pool("shared")):
        plane.run("kubectl", "create", "-f-", stdin=json.dumps(manifest))
    return installation


@pytest.fixture
def client(installation):
    @asynccontextmanager
    async def connected():
        transport = installation.plane.transport()
        try:
            yield Client(transport, clock=Clock())
        finally:
            await transport.close()

    return Opener(connected)


async def refusal(request):
    """Its message, or "" if there is none."""
    try:
        await request
    except ApiError as error:
        return error.message
    return ""


async def passes(refused):
    return not await refused


def uninstall(plane, *flags, stdin=subprocess.DEVNULL):
    command = [sys.executable, "-m", "gpuplane", "uninstall", *flags]
    return subprocess.run(command, env=plane.environment(), stdin=stdin, capture_output=True, text=True)


@pytest.mark.parametrize("values", [None, STORAGE, EVERYTHING], ids=["defaults", "storage", "everything"])
def test_the_server_takes_every_object_with_no_unknown_field(installation, helm, values):
    objects = [
        each for (kind, _), each in helm.objects(values, "default").items() if kind not in OTHERS_KINDS
    ]
    flags = "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict", "--output=name"
    applied = installation.plane.run("kubectl", "apply", *flags, "-f-", stdin=yaml.safe_dump_all(objects))
    assert len(applied.splitlines()) == len(objects)


async def test_the_pod_security_levels_are_those_documented(client, helm):
    for level in ("restricted", "baseline", "privileged"):
        labels = {"pod-security.kubernetes.io/enforce": level, names.ENABLED_LABEL: "true"}
        await client.create(NAMESPACE, NAMESPACE.manifest(level, metadata={"labels": labels}))
    objects = helm.objects(STORAGE)

    async def refused(spec, level):
        return await refusal(client.create(POD, POD.manifest("p", namespace=level, spec=spec), dry_run=True))

    controller, webhook, agent = (
        pod_of(objects, each)["spec"] for each in ("controller", "webhook", "agent")
    )
    assert await refused(controller, "restricted") == await refused(webhook, "restricted") == ""
    for spec in (agent, *(pod_of(objects, each)["spec"] for each in ("csi-controller", "csi-node"))):
        assert "violates PodSecurity" in await refused(spec, "baseline")
        assert await refused(spec, "privileged") == ""
    controller["containers"][0]["resources"] = {"limits": {f"{names.CLUSTER_PREFIX}shared": 1}}
    assert await refused(controller, "restricted") == ""


async def test_each_role_allows_what_is_documented_and_no_more(client, installation):
    for user, role, scope in [
        ("tenant", "gpuplane-tenant", "team-a"),
        ("tenant", "gpuplane-cluster-pool-viewer", ""),
        ("editor", "edit", "team-a"),
        ("operator", "gpuplane-admin", ""),
    ]:
        binding = ["rolebinding", "--namespace", scope] if scope else ["clusterrolebinding"]
        installation.plane.run(
            "kubectl", "create", *binding, f"t-{role}", "--clusterrole", role, "--user", user
        )

    async def may(user, action):
        verb, target, *namespace = action.split()
        resource, _, subresource = target.partition("/")
        group = names.GROUP if "gpu" in resource else ""
        asked = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
        spec = {"user": user, "resourceAttributes": asked | {"namespace": "".join(namespace)}}
        return (await client.create(REVIEW, REVIEW.manifest("", spec=spec)))["status"]["allowed"]

    # The authorizer hears of roles and of each kind of binding apart. These are the last of each.
    await eventually(lambda: may("editor", "list gpupools team-a"))
    await eventually(lambda: may("operator", "patch gpudevices"))
    users = "editor", "tenant", "operator"
    expected = {
        "list gpupools team-a": users,
        "create gpupools team-a": ("tenant", "operator"),
        "list clustergpupools": ("tenant", "operator"),
        "list gpupools team-b": ("operator",),
        "create clustergpupools": ("operator",),
        "list gpudevices": ("operator",),
        "patch gpudevices": ("operator",),
        "list gpunodestates": ("operator",),
        "patch gpupools/status team-a": (),
        "update gpudevices/status": (),
        "patch gpunodestates/status": (),
        "patch namespaces team-a": (),
        "patch nodes": (),
        f"get secrets {HOME}": (),
    }
    for action, allowed in expected.items():
        assert tuple([user for user in users if await may(user, action)]) == allowed, action


async def test_the_sidecars_may_do_their_work_and_no_more(installation, helm):
    plane, account = installation.plane, "gpuplane-csi-controller"
    objects = helm.objects(STORAGE, "default")
    rbac = yaml.safe_dump_all(o for (kind, name), o in objects.items() if name == account and "Role" in kind)
    plane.run("kubectl", "create", "-f-", stdin=rbac)
    expected = {
        ("create", "", "persistentvolumes"): True,
        ("patch", "", "persistentvolumeclaims/status"): True,
        ("patch", "storage.k8s.io", "volumeattachments/status"): True,
        ("update", "snapshot.storage.k8s.io", "volumesnapshotcontents/status"): True,
        ("update", "coordination.k8s.io", "leases", "lun-gpu-deckhouse-io"): True,
        ("update", "coordination.k8s.io", "leases", "gpuplane-controller"): False,
        ("delete", "", "persistentvolumeclaims"): False,
        ("get", "", "secrets"): False,
        ("patch", "", "nodes"): False,
    }

    def review(verb, group, target, name=""):
        resource, _, subresource = target.partition("/")
        asked = {"verb": verb, "group": group, "resource": resource, "subresource": subresource, "name": name}
        user = f"system:serviceaccount:default:{account}"
        return REVIEW.manifest(
            "", spec={"user": user, "resourceAttributes": asked | {"namespace": "default"}}
        )

    reviews = yaml.safe_dump_all(review(*action) for action in expected)

    def once_in_force():
        said = plane.run("kubectl", "create", "-f-", "--output=jsonpath={.status.allowed} ", stdin=reviews)
        verdicts = dict(zip(expected, map(json.loads, said.split()), strict=True))
        return all(verdicts[action] for action in expected if expected[action]) and verdicts

    verdicts = await eventually(once_in_force)
    plane.run("kubectl", "delete", "-f-", stdin=rbac)
    assert verdicts == expected


def test_the_server_takes_the_storage_pages_claims(installation):
    documents = [each for block in blocks("storage.md", "yaml") for each in yaml.safe_load_all(block)]
    objects = [each for each in documents if each.get("kind") in ("PersistentVolumeClaim", "StorageClass")]
    flags = "--dry-run=server", "--validate=strict", "--output=name"
    created = installation.plane.run("kubectl", "create", *flags, "-f-", stdin=yaml.safe_dump_all(objects))
    assert len(created.splitlines()) == len(objects) > 0


async def test_an_agent_writes_only_its_own_node_in_this_namespace_too(client, installation):
    await client.create(NODE, NODE.manifest("mine"))
    transport = await installation.agent_transport(client, "mine")
    agent = Client(transport, clock=Clock())

    def create(node):
        return refusal(
            agent.create(GPU_NODE_STATE, GPU_NODE_STATE.manifest(node, spec={"nodeName": node}), dry_run=True)
        )

    try:
        assert "its own node" in await eventually(lambda: create("theirs"))
        assert await create("mine") == ""
    finally:
        await transport.close()


async def test_a_dra_pool_says_that_the_clusters_gate_is_off(client):
    await client.create(CLUSTER_GPU_POOL, manifests.pool("claimed", backend="DRA"))

    async def supported():
        return condition(await client.get(CLUSTER_GPU_POOL, "claimed"), "Supported")

    assert await eventually(supported) == ("False", "DRAExtendedResourceDisabled")
    assert await client.list(DEVICE_CLASS) == []


async def test_the_documented_quota_limits_a_pool(client):
    quota = yaml.safe_load(blocks("tenants.md", "yaml")[0])
    await client.create(QUOTA, quota)

    async def counted():
        return (await client.get(QUOTA, "gpus", "team-a"))["status"].get("used")

    def run(name, units):
        limits = {f"{names.CLUSTER_PREFIX}shared": units}
        return refusal(client.create(POD, manifests.pod(name, "team-a", limits)))

    await eventually(counted)
    assert await eventually(lambda: passes(run("three", 3)))
    assert "exceeded quota" in await run("two-more", 2)
    assert await run("one-more", 1) == ""


async def test_no_review_fails_while_the_certificate_is_replaced(client, installation):
    served = installation.plane.folder / "webhook-certificates/tls.crt"
    old = served.read_bytes()
    await client.delete(SECRET, "gpuplane-webhook-tls", HOME)
    while served.read_bytes() == old:
        await client.create(CLUSTER_GPU_POOL, manifests.pool("probe"), dry_run=True)
        await asyncio.sleep(0.05)
    secret = await client.get(SECRET, "gpuplane-webhook-tls", HOME)
    assert b64decode(secret["data"]["tls.crt"]) == served.read_bytes()

    # The API server still has a connection from before. A restart makes it check the new certificate.
    installation.plane.programs["webhook"].kill()
    installation.start_webhook().wait_ready()
    await client.create(CLUSTER_GPU_POOL, manifests.pool("probe"), dry_run=True)


async def test_a_bundle_that_is_reset_is_put_back(client):
    secret = await client.get(SECRET, "gpuplane-webhook-tls", HOME)
    for kind in CONFIGURATIONS:
        await client.patch(kind, "gpuplane", [{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}])

    async def restored():
        hooks = [hook for kind in CONFIGURATIONS for hook in (await client.get(kind, "gpuplane"))["webhooks"]]
        return {hook["clientConfig"].get("caBundle") for hook in hooks} == {secret["data"]["ca.crt"]}

    await eventually(restored)


async def test_uninstall_asks_on_a_terminal_and_prints_a_script_that_undoes_it(client, installation):
    plane = installation.plane
    node = await client.create(NODE, NODE.manifest("n1"))
    state = GPU_NODE_STATE.manifest("n1", spec={"nodeName": node.metadata.name})
    await client.create(GPU_NODE_STATE, state)
    gpus = [{"hardware": {"uuid": "GPU-1", "product": "T4", "pci": {"address": "0000:1a:00.0"}}}]
    report = {"gpus": gpus, "originalMigModes": [{"uuid": "GPU-1", "enabled": False}]}
    await client.patch(GPU_NODE_STATE, "n1", {"status": {"report": report}}, subresource="status")
    name = names.device_name("n1", "0000:1a:00.0")
    assign = {"metadata": {"annotations": {names.CLUSTER_ASSIGNMENT: "shared"}}}
    await eventually(lambda: passes(refusal(client.patch(GPU_DEVICE, name, assign))))

    async def held():
        device, node = await client.get(GPU_DEVICE, name), await client.get(NODE, "n1")
        return device.status.pool_ref and node.spec.taints and device.metadata.annotations

    before = await eventually(held)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    declined = uninstall(plane, stdin=terminal)
    os.close(keyboard), os.close(terminal)
    assert declined.returncode == 1 and plane.url in declined.stderr
    planned = uninstall(plane, "--dry-run", "-o", "json")
    assert planned.returncode == 0 and list(json.loads(planned.stdout)["undo"]) == [name]
    assert await held() == before

    stuck = uninstall(plane, "--timeout", "8s")
    assert stuck.returncode == 1 and "node n1" in stuck.stderr and "no agent Pod" in stuck.stderr
    restored = {"status": {"report": {"originalMigModes": []}}}
    await client.patch(GPU_NODE_STATE, "n1", restored, subresource="status")
    done = uninstall(plane)
    assert done.returncode == 0, done.stderr
    assert (await client.get(NODE, "n1")).spec.taints == ()

    await asyncio.to_thread(subprocess.run, ["sh", "-ec", done.stdout], env=plane.environment(), check=True)
    assert await eventually(held) == before


def test_uninstall_names_bad_input_and_missing_rights(installation):
    plane = installation.plane
    for flags, status, named in [
        (["--timeout", "soon"], 2, "soon"),
        (["--context", "elsewhere"], 2, "elsewhere"),
        (["--kubeconfig", str(plane.folder / "webhook.kubeconfig")], 1, "forbidden"),
    ]:
        done = uninstall(plane, *flags)
        assert done.returncode == status and named in done.stderr and "Traceback" not in done.stderr


# Last, as it ends the installation.
async def test_an_upgrade_updates_the_crds_and_removal_keeps_them(client, installation, tmp_path):
    plane = installation.plane

    def stored(*what):
        return json.loads(plane.run("kubectl", "get", *what, "--namespace", HOME, "--output=json"))

    def untouched():
        pods = [each["spec"]["template"] for each in stored("deployments,daemonsets")["items"]]
        hooks = stored("validatingwebhookconfiguration/gpuplane")["webhooks"]
        return pods, [hook["clientConfig"]["caBundle"] for hook in hooks]

    newer = shutil.copytree(CHART, tmp_path / "chart")
    crd, chart = newer / "files/crds/gpupools.yaml", newer / "Chart.yaml"
    crd.write_text(crd.read_text().replace("- gpup\n", "- gpl\n"))
    chart.write_text(yaml.safe_dump(yaml.safe_load(chart.read_text()) | {"version": "99.0.0"}))
    before = untouched()
    # Installation has changed the Service by hand, to lead to a local process.
    plane.run("kubectl", "delete", "service", "gpuplane-webhook", "--namespace", HOME)
    plane.run("helm", "upgrade", "gpuplane", newer, "--namespace", HOME, "--reset-then-reuse-values")
    assert stored(f"crd/gpupools.{names.GROUP}")["spec"]["names"]["shortNames"] == ["gpl"]
    assert untouched() == before

    plane.run("helm", "uninstall", "gpuplane", "--namespace", HOME)
    kinds = (
        "deployments,daemonsets,clusterroles,validatingwebhookconfigurations,validatingadmissionpolicies,crds"
    )
    left = stored(kinds, "--selector", "app.kubernetes.io/name=gpuplane")["items"]
    assert [each["kind"] for each in left] == ["CustomResourceDefinition"] * 4
    assert await client.find(CLUSTER_GPU_POOL, "shared")
    plane.run("helm", "install", "gpuplane", CHART, "--namespace", HOME)
    assert stored(f"crd/gpupools.{names.GROUP}")["spec"]["names"]["shortNames"] == ["gpup"]
