"""What the API server accepts of resource.k8s.io."""

import pytest

from gpuplane.kube.client import Scope
from gpuplane.kube.errors import ApiError, Invalid
from tests.support.dra import CLAIM, CLASS, SLICE, device, device_class, resource_slice

DRIVER = "contract.example.com"


async def test_a_slice_is_held_to_kubernetes_limits(api):
    async def accepted(devices, **shape):
        try:
            await api.client.create(
                SLICE, resource_slice(api.name, DRIVER, "n", devices, **shape), dry_run=True
            )
        except Invalid:
            return False
        return True

    def with_attributes(count):
        return [device("d", **{f"a{number}": "x" for number in range(count)})]

    def numbered(count):
        return [device(f"d{number}") for number in range(count)]

    for good, bad in [
        (numbered(128), numbered(129)),
        (with_attributes(32), with_attributes(33)),
        ([], numbered(1) * 2),
        ([device("d" * 63)], [device("d" * 64)]),
        ([device("gpu-0")], [device("GPU-0")]),
        ([device("d", **{"example.com/a_b": "x"})], [device("d", **{"a-b": "x"})]),
        ([device("d", **{"a" * 32: "x"})], [device("d", **{"a" * 33: "x"})]),
        ([device("d", a="x" * 64)], [device("d", a="x" * 65)]),
        ([device("d", a="")], [{"name": "d", "attributes": {"a": {"int": 1, "string": "1"}}}]),
    ]:
        assert await accepted(good) and not await accepted(bad), bad[0]
    assert await accepted([], pool="node.a/pool/0a") and not await accepted([], pool="node/Pool")
    assert not await accepted([], of=0)


async def test_slices_are_found_by_node_and_driver_and_keep_both(api):
    for name, driver in (("a", DRIVER), ("b", "other.example.com")):
        made = await api.client.create(SLICE, resource_slice(f"{api.name}-{name}", driver, api.name, []))
    assert made["spec"]["devices"] is None
    [found] = await api.client.list(SLICE, Scope(fields=f"spec.nodeName={api.name},spec.driver={DRIVER}"))
    name = found["metadata"]["name"]
    assert name == f"{api.name}-a"
    for change in ({"nodeName": "other"}, {"driver": "other.example.com"}, {"pool": {"name": "other"}}):
        with pytest.raises(Invalid, match="immutable"):
            await api.client.patch(SLICE, name, {"spec": change})
    changed = await api.client.patch(SLICE, name, {"spec": {"devices": [device("d")]}})
    assert changed["metadata"]["generation"] == 2


async def test_a_dry_run_shows_the_extended_resource_of_a_class_and_stores_nothing(api):
    made = await api.client.create(CLASS, device_class(api.name, "example.com/gpu", "true"), dry_run=True)
    assert made["spec"]["extendedResourceName"] == "example.com/gpu"
    assert await api.client.find(CLASS, api.name) is None
    with pytest.raises(Invalid, match="extendedResourceName"):
        await api.client.create(CLASS, device_class(api.name, "cpu", "true"))


async def test_a_claim_may_request_nothing_and_then_shows_null(api):
    made = await api.client.create(CLAIM, CLAIM.manifest("c", namespace=api.name, spec={}))
    assert made["spec"] == {"devices": {"requests": None}}


async def test_a_claim_keeps_its_spec_and_its_allocation_and_waits_for_its_finalizer(api):
    async def patch(subresource="", **change):
        return await api.client.patch(CLAIM, "c", change, namespace=api.name, subresource=subresource)

    def allocation(*devices, request="r"):
        results = [{"request": request, "driver": DRIVER, "pool": "p", "device": name} for name in devices]
        return {"allocation": {"devices": {"results": results}}}

    spec = {"devices": {"requests": [{"name": "r", "exactly": {"deviceClassName": "any"}}]}}
    metadata = {"finalizers": ["example.com/hold"]}
    manifest = CLAIM.manifest("c", namespace=api.name, metadata=metadata, spec=spec, status=allocation("d"))
    made = await api.client.create(CLAIM, manifest)
    assert made["status"] == {} and made["spec"]["devices"]["requests"][0]["exactly"]["count"] == 1

    for subresource, change in [
        ("", {"spec": {"devices": {"requests": []}}}),
        ("status", {"status": {"reservedFor": [{"resource": "pods", "name": "job", "uid": "1"}]}}),
        ("status", {"status": allocation("d", request="other")}),
    ]:
        with pytest.raises(Invalid):
            await patch(subresource, **change)
    await patch("status", status=allocation("d"))
    with pytest.raises(Invalid, match="immutable"):
        await patch("status", status=allocation("e"))

    await api.client.delete(CLAIM, "c", api.name)
    assert (await api.client.get(CLAIM, "c", api.name))["status"] == allocation("d")
    await patch(metadata={"finalizers": None})
    with pytest.raises(ApiError, match="not found"):
        await api.client.get(CLAIM, "c", api.name)
