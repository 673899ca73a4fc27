"""The handlers, called with reviews. tests/contract has them behind an API server."""

import asyncio
import base64
import json

import jsonpatch
import pytest

from gpuplane.admission import lookup
from gpuplane.admission.webhook import BadReview, Webhook
from gpuplane.api import names
from gpuplane.api.core import NAMESPACE
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL
from gpuplane.kube.errors import ApiError
from tests.support import manifests
from tests.support.manifests import container, pod, pool

CLUSTER_P = {"cluster.gpu.deckhouse.io/p": "1"}


async def webhook_of(cluster, *, following=True):
    """One that is not `following` has empty caches, as if every watch lagged."""
    webhook = Webhook(client=cluster.client)
    if following:
        cluster.world.scope.spawn(webhook.run())
        await webhook.wait_ready()
    return webhook


async def review(webhook, path, obj):
    request = {
        "uid": "u",
        "operation": "CREATE",
        "namespace": obj["metadata"].get("namespace", ""),
        "object": obj,
    }
    response = json.loads(await webhook.review(path, json.dumps({"request": request}).encode()))["response"]
    assert response["uid"] == "u"
    return response


async def mutated(webhook, obj):
    patch = (await review(webhook, "/mutate/pod", obj)).get("patch")
    return jsonpatch.apply_patch(obj, json.loads(base64.b64decode(patch))) if patch else obj


async def denial(write):
    with pytest.raises(ApiError) as refusal:
        await write
    assert refusal.value.code == 403
    return refusal.value.message


OWN_CHOICES = {
    "metadata": {"labels": {"app": "x", names.POOL_LABEL: "forged"}},
    "schedulerName": "mine",
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "topologySpreadConstraints": [
        {"maxSkew": 2, "topologyKey": "rack", "whenUnsatisfiable": "DoNotSchedule"}
    ],
    "affinity": {
        "nodeAffinity": {},
        "podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}]},
    },
}


@pytest.mark.parametrize("strategy", ["Spread", "BinPack"])
@pytest.mark.parametrize("own", [{}, OWN_CHOICES])
async def test_mutating_twice_adds_nothing_and_keeps_the_pods_own_choices(cluster, strategy, own):
    await cluster.add_pool(
        "p", scheduling={"strategy": strategy, "schedulerName": "volcano", "taints": [{"key": "k"}]}
    )
    await cluster.add_pool("other", scheduling={"taints": [{"key": "not-mine"}]})
    webhook = await webhook_of(cluster)
    once = await mutated(webhook, pod("job", "team-a", CLUSTER_P, **own))
    assert "patch" not in await review(webhook, "/mutate/pod", once)
    spec, labels = once["spec"], once["metadata"]["labels"]
    assert (labels[names.POOL_LABEL], labels[names.POOL_SCOPE_LABEL], "app" in labels) == (
        "p",
        "cluster",
        bool(own),
    )
    assert [t["key"] for t in spec["tolerations"]] == ["spot"] * bool(own) + ["nvidia.com/gpu", "k"]
    assert spec["schedulerName"] == own.get("schedulerName", "volcano")
    spreads = [c["whenUnsatisfiable"] for c in spec.get("topologySpreadConstraints", ())]
    assert spreads == ["DoNotSchedule"] * bool(own) + ["ScheduleAnyway"] * (strategy == "Spread")
    preferred = (
        spec.get("affinity", {})
        .get("podAffinity", {})
        .get("preferredDuringSchedulingIgnoredDuringExecution", ())
    )
    assert [term["weight"] for term in preferred] == [1] * bool(own) + [100] * (strategy == "BinPack")


async def test_a_pool_with_no_strategy_adds_no_hints(cluster):
    await cluster.add_pool("p")
    spec = (await mutated(await webhook_of(cluster), pod("job", "team-a", CLUSTER_P)))["spec"]
    assert sorted(spec) == ["containers", "tolerations"]


@pytest.mark.parametrize("quantity", ["500m", "-1", "0", "1e3", 1])
async def test_mutation_leaves_odd_quantities_to_the_api_server(cluster, quantity):
    obj = pod("job", "team-a", {"gpu.deckhouse.io/absent": quantity})
    assert (await review(await webhook_of(cluster), "/mutate/pod", obj))["allowed"]


@pytest.mark.parametrize(
    ("namespace", "limits", "remedy"),
    [
        ("team-a", {"gpu.deckhouse.io/own": "1", **CLUSTER_P}, "one pool only"),
        ("default", CLUSTER_P, "kubectl label namespace default gpu.deckhouse.io/enabled=true"),
        ("team-a", {"gpu.deckhouse.io/absent": "1"}, "create the pool"),
        ("team-b", {"gpu.deckhouse.io/own": "1"}, "serves another namespace"),
        ("team-a", {"gpu.deckhouse.io/p": "1"}, "request cluster.gpu.deckhouse.io/p"),
        ("team-a", {"cluster.gpu.deckhouse.io/own": "1"}, "request gpu.deckhouse.io/own"),
        ("team-a", {"cluster.gpu.deckhouse.io/p": "3"}, "request at most 2"),
    ],
)
async def test_a_denial_names_the_pod_the_rule_and_the_remedy(cluster, namespace, limits, remedy):
    await cluster.add_node()
    await cluster.add_pool("p")
    await cluster.add_pool("own", "team-a")
    await cluster.assign("p", 0, 1)
    response = await review(await webhook_of(cluster), "/validate/pod", pod("job", namespace, limits))
    assert not response["allowed"]
    assert f"Pod {namespace}/job" in response["status"]["message"] and remedy in response["status"]["message"]


async def test_two_pools_are_refused_across_containers_too(cluster):
    obj = pod("job", "team-a", CLUSTER_P, initContainers=[container({"gpu.deckhouse.io/q": "1"})])
    assert (
        "one pool only"
        in (await review(await webhook_of(cluster), "/validate/pod", obj))["status"]["message"]
    )


async def test_a_full_pool_admits_and_an_empty_one_warns(cluster):
    await cluster.add_node()
    await cluster.add_pool("p")
    webhook = await webhook_of(cluster)
    response = await review(webhook, "/validate/pod", pod("job", "team-a", CLUSTER_P))
    assert response["allowed"] and "has no GPUs yet" in response["warnings"][0]
    await cluster.assign("p", 0)
    await cluster.run_pod("p")
    assert await review(webhook, "/validate/pod", pod("job", "team-a", CLUSTER_P)) == {
        "uid": "u",
        "allowed": True,
    }


async def test_a_pod_that_was_admitted_is_denied_once_its_namespace_or_its_pool_is_withdrawn(cluster):
    await cluster.add_node()
    await cluster.add_pool("p")
    await cluster.assign("p", 0)
    webhook = await webhook_of(cluster)

    async def admitted():
        await cluster.settle()
        pods = [pod("job", namespace, CLUSTER_P) for namespace in ("team-a", "team-b")]
        return [(await review(webhook, "/validate/pod", obj))["allowed"] for obj in pods]

    assert await admitted() == [True, True]
    await cluster.client.patch(NAMESPACE, "team-b", {"metadata": {"labels": {names.ENABLED_LABEL: None}}})
    assert await admitted() == [True, False]
    await cluster.client.delete(CLUSTER_GPU_POOL, "p")
    assert await admitted() == [False, False]


async def test_a_pool_that_is_not_configured_admits_no_pod(cluster):
    await asyncio.gather(*(cluster.client.create(GPU_POOL, pool("twin", ns)) for ns in ("team-a", "team-b")))
    await cluster.settle()
    webhook = await webhook_of(cluster)
    responses = [
        await review(webhook, "/validate/pod", pod("job", ns, {"gpu.deckhouse.io/twin": "1"}))
        for ns in ("team-a", "team-b")
    ]
    [denied] = [response for response in responses if not response["allowed"]]
    assert "NameCollision" in denied["status"]["message"]


async def test_a_cache_miss_asks_the_api_server_but_only_so_often(cluster):
    await cluster.client.create(NAMESPACE, manifests.namespace("new"))
    await cluster.add_pool("p", scheduling={"schedulerName": "volcano"})
    webhook, obj = await webhook_of(cluster, following=False), pod("job", "new", CLUSTER_P)
    assert (await mutated(webhook, obj))["spec"]["schedulerName"] == "volcano"
    assert (await review(webhook, "/validate/pod", obj))["allowed"]
    flood = await asyncio.gather(*(review(webhook, "/mutate/pod", obj) for _ in range(3 * lookup.LIVE_BURST)))
    asked = sum(b"volcano" in base64.b64decode(response["patch"]) for response in flood)
    assert 0 < asked <= lookup.LIVE_BURST


async def test_a_name_is_unique_across_kinds_and_namespaces_until_it_is_free(cluster):
    await cluster.add_pool("p", "team-a")
    assert "choose another name" in await denial(cluster.client.create(GPU_POOL, pool("p", "team-b")))
    assert "choose another name" in await denial(cluster.client.create(CLUSTER_GPU_POOL, pool("p")))
    await cluster.client.delete(GPU_POOL, "p", "team-a")
    await cluster.client.create(CLUSTER_GPU_POOL, pool("p"))


@pytest.mark.parametrize(
    ("metadata", "remedy"),
    [
        ({"annotations": {names.ASSIGNMENT: "own", names.CLUSTER_ASSIGNMENT: "p"}}, "remove one of them"),
        ({"annotations": {names.ASSIGNMENT: "absent"}}, "create the pool first"),
        ({"annotations": {names.ASSIGNMENT: "a,b=c"}}, "create the pool first"),
        ({"annotations": {names.ASSIGNMENT: "p"}}, f"use the annotation {names.CLUSTER_ASSIGNMENT}"),
        ({"annotations": {names.ASSIGNMENT: "own"}}, "needs the MIG profile 1g.5gb"),
        (
            {"annotations": {names.CLUSTER_ASSIGNMENT: "p"}, "labels": {names.IGNORE_LABEL: "true"}},
            "remove the label",
        ),
    ],
)
async def test_a_bad_assignment_is_denied_with_its_remedy(cluster, metadata, remedy):
    await cluster.add_node()
    await cluster.add_pool("p")
    await cluster.add_pool("own", "team-a", profile="1g.5gb")
    message = await denial(cluster.client.patch(GPU_DEVICE, cluster.device_name(0), {"metadata": metadata}))
    assert cluster.device_name(0) in message and remedy in message


@pytest.mark.parametrize(
    "body", [b"", b"{}", b'{"request":{"uid":"u","object":{"spec":7}}}', b'{"x":' + b"[" * 100_000], ids=len
)
async def test_what_is_not_a_review_is_refused_as_such(cluster, body):
    with pytest.raises(BadReview, match="not a valid AdmissionReview"):
        await Webhook(client=cluster.client).review("/validate/pod", body)
