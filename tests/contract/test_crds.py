"""Both servers take the generated CRDs, fill in the same defaults, and refuse the same pools."""

import pytest

from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL
from gpuplane.kube.errors import Invalid
from tests.support.manifests import pool

CARD = {"resource": {"unit": "Card"}}


async def create(api, spec, *, namespaced=True, name=None):
    kind = GPU_POOL if namespaced else CLUSTER_GPU_POOL
    manifest = kind.manifest(name or api.name, namespace=api.name if namespaced else "", spec=spec)
    return await api.client.create(kind.view(dict), manifest)


async def test_only_the_unit_is_required(api):
    assert (await create(api, CARD))["spec"] == {
        "provider": "Nvidia",
        "backend": "DevicePlugin",
        "resource": {"unit": "Card", "slicesPerUnit": 1},
        "scheduling": {"taintsEnabled": True},
    }


async def test_every_field_is_kept(api):
    rules = {
        "inventoryIDs": ["n1-0000:1a:00.0"],
        "products": ["NVIDIA H200"],
        "pciVendors": ["10de"],
        "pciDevices": ["20B0"],
        "migCapable": True,
        "migProfiles": ["1g.10gb+me", "1g.24gb-me", "2g.48gb+me.all"],
    }
    selector = {
        "matchLabels": {"a": "b"},
        "matchExpressions": [{"key": "c", "operator": "In", "values": ["d"]}],
    }
    spec = {
        "provider": "Nvidia",
        "backend": "HAMi",
        "resource": {"unit": "MIG", "migProfile": "1g.10gb+me", "slicesPerUnit": 64, "maxDevicesPerNode": 4},
        "nodeSelector": selector,
        "deviceSelector": {"include": rules, "exclude": {}},
        "deviceAssignment": {"requireAnnotation": False, "autoApproveSelector": {}},
        "scheduling": {
            "strategy": "Spread",
            "topologyKey": "topology.kubernetes.io/zone",
            "taintsEnabled": False,
            "taints": [{"key": "example.com/k", "value": "v", "effect": "PreferNoSchedule"}],
            "schedulerName": "",
        },
    }
    assert (await create(api, spec, namespaced=False, name=api.name.ljust(63, "x")))["spec"] == spec


BAD_SPECS = [
    (None, "spec: Required value"),
    ({}, "spec.resource: Required value"),
    ({"resource": {}}, "spec.resource.unit: Required value"),
    ({"resource": {"unit": "card"}}, "spec.resource.unit: Unsupported value"),
    ({"resource": {"unit": "MIG"}}, "unit MIG needs a migProfile"),
    ({"resource": {"unit": "Card", "migProfile": "1g.10gb"}}, "migProfile goes with unit MIG only"),
    ({"resource": {"unit": "MIG", "migProfile": "big"}}, "spec.resource.migProfile: Invalid value"),
    ({"resource": {"unit": "MIG", "migProfile": "1g.10gb\n"}}, "spec.resource.migProfile: Invalid value"),
    ({"resource": {"unit": "Card", "slicesPerUnit": 0}}, "greater than or equal to 1"),
    ({"resource": {"unit": "Card", "slicesPerUnit": 65}}, "less than or equal to 64"),
    ({"resource": {"unit": "Card", "slicesPerUnit": "2"}}, "must be of type integer"),
    ({"resource": {"unit": "Card", "slicesPerUnit": True}}, "must be of type integer"),
    (
        {"resource": {"unit": "Card", "maxDevicesPerNode": 0}},
        "spec.resource.maxDevicesPerNode: Invalid value",
    ),
    ({**CARD, "provider": "AMD"}, "spec.provider: Unsupported value"),
    ({**CARD, "backend": "MPS"}, "spec.backend: Unsupported value"),
    ({**CARD, "nodeSelector": {"matchLabels": {"a": 1}}}, "must be of type string"),
    ({**CARD, "deviceSelector": {"include": {"pciVendors": ["nvidia"]}}}, "pciVendors[0]: Invalid value"),
    ({**CARD, "scheduling": {"strategy": "Random"}}, "spec.scheduling.strategy: Unsupported value"),
    ({**CARD, "scheduling": {"topologyKey": "not a key"}}, "spec.scheduling.topologyKey: Invalid value"),
    ({**CARD, "scheduling": {"schedulerName": "Volcano!"}}, "spec.scheduling.schedulerName: Invalid value"),
    ({**CARD, "scheduling": {"taints": [{"key": "k", "effect": "NoExecute"}]}}, "NoExecute is refused"),
    ({**CARD, "scheduling": {"taints": [{"key": "a,b"}]}}, "taints[0].key: Invalid value"),
    ({**CARD, "scheduling": {"taints": [{"key": f"k{n}"} for n in range(17)]}}, "must have at most 16 items"),
]


@pytest.mark.parametrize("namespaced", [True, False])
@pytest.mark.parametrize(("spec", "cause"), BAD_SPECS, ids=[cause for _, cause in BAD_SPECS])
async def test_a_bad_pool_is_refused(api, spec, cause, namespaced):
    with pytest.raises(Invalid) as refusal:
        await create(api, spec, namespaced=namespaced)
    assert cause in refusal.value.message


async def test_a_name_has_at_most_63_characters(api):
    with pytest.raises(Invalid, match="at most 63 characters"):
        await create(api, CARD, name="x" * 64)


async def test_only_a_cluster_pool_may_add_taints(api):
    await create(api, {**CARD, "scheduling": {"taints": []}}, name="none")
    with pytest.raises(Invalid, match="for a ClusterGPUPool only"):
        await create(api, {**CARD, "scheduling": {"taints": [{"key": "k"}]}})


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"backend": "DevicePlugin"}, "backend is immutable"),
        ({"backend": None}, "backend is immutable"),
        ({"resource": {"slicesPerUnit": 3}}, "resource is immutable"),
        ({"resource": {"slicesPerUnit": None}}, "resource is immutable"),
        ({"resource": {"maxDevicesPerNode": 1}}, "resource is immutable"),
        ({"resource": None}, "spec.resource: Required value"),
        (None, "spec: Required value"),
    ],
)
async def test_what_the_nodes_depend_on_cannot_be_changed_or_removed(api, spec, cause):
    await api.client.create(GPU_POOL, pool("p", api.name, slices=2, backend="DRA"))
    with pytest.raises(Invalid, match=cause):
        await api.client.patch(GPU_POOL, "p", {"spec": spec}, namespace=api.name)


async def test_a_condition_type_stands_once(api):
    await api.client.create(GPU_NODE_STATE, GPU_NODE_STATE.manifest(api.name, spec={"nodeName": api.name}))
    condition = {"type": "A", "status": "True", "reason": "R", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    with pytest.raises(Invalid, match="Duplicate value"):
        await api.client.patch(
            GPU_NODE_STATE, api.name, {"status": {"conditions": [condition] * 2}}, subresource="status"
        )
