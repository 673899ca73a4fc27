"""How a Pod's extended resource becomes a claim: by the fakes, and by the real scheduler and controller."""

from contextlib import asynccontextmanager
from itertools import count

import pytest

from fakes.dra.claim_controller import ClaimController
from fakes.scheduler import Scheduler
from gpuplane.api.core import NODE, POD
from gpuplane.kube.client import Scope
from gpuplane.tasks import TaskScope
from testbed.scheduler_guard import keep_reserved_claims
from testbed.waiting import eventually
from tests.support import manifests
from tests.support.dra import CLAIM, CLASS, SLICE, device, device_class, resource_slice
from tests.support.opener import Opener

RAW_POD = POD.view(dict)


class Site:
    """One node without a kubelet, and a class that selects the test's own devices with `kind: good`."""

    def __init__(self, api):
        self.client, self.name = api.client, api.name
        self.driver, self.resource = f"{api.name}.example.com", f"example.com/{api.name}"
        self._numbers = count()

    async def set_up(self):
        room = {"cpu": "8", "pods": "110"}
        # The taint keeps other tests' Pods off.
        spec = {"taints": [{"key": self.name, "effect": "NoSchedule"}]}
        status = {"capacity": room, "allocatable": room}
        await self.client.create(NODE, NODE.manifest(self.name, spec=spec, status=status))
        expression = f'device.driver == "{self.driver}" && device.attributes["{self.driver}"].kind == "good"'
        await self.client.create(CLASS, device_class(self.name, self.resource, expression))

    async def publish(self, part, names, *, unselected=(), **shape):
        devices = [*(device(n, kind="bad") for n in unselected), *(device(n, kind="good") for n in names)]
        await self.client.create(
            SLICE, resource_slice(f"{self.name}-{part}", self.driver, self.name, devices, **shape)
        )

    async def show_on_node(self, amount):
        shown = {self.resource: amount}
        patch = {"status": {"capacity": shown, "allocatable": shown}}
        await self.client.patch(NODE, self.name, patch, subresource="status")

    async def submit(self, *apps, inits=(), **spec):
        def containers(role, amounts):
            return [
                manifests.container({self.resource: str(units), "cpu": "1m"}, f"{role}-{index}")
                for index, units in enumerate(amounts)
            ]

        name = f"job-{next(self._numbers)}"
        spec |= {"containers": containers("app", apps), "initContainers": containers("init", inits)}
        tolerations = [{"key": self.name, "operator": "Exists"}]
        await self.client.create(POD, manifests.pod(name, self.name, tolerations=tolerations, **spec))
        return name

    async def _once(self, name, test):
        async def holds():
            pod = await self.client.get(RAW_POD, name, self.name)
            return test(pod) and pod

        return await eventually(holds)

    async def waits(self, name):
        pod = await self._once(name, lambda pod: pod["status"].get("conditions"))
        return "nodeName" not in pod["spec"]

    async def bound(self, name):
        """The Pod, and its claim."""
        pod = await self._once(name, lambda pod: "nodeName" in pod["spec"])
        claim = pod["status"]["extendedResourceClaimStatus"]["resourceClaimName"]
        return pod, await self.client.get(CLAIM, claim, self.name)

    async def devices_of(self, name):
        _, claim = await self.bound(name)
        return [result["device"] for result in claim["status"]["allocation"]["devices"]["results"]]

    async def claims(self):
        return await self.client.list(CLAIM, Scope(self.name))


@pytest.fixture(scope="module")
def real_scheduler(plane):
    """For this module alone: others bind their Pods themselves."""
    keep_reserved_claims(plane)
    plane.start_scheduler(["batch"])
    yield
    plane.programs.pop("kube-scheduler").kill()


@pytest.fixture
def site(request, api):
    real = request.node.get_closest_marker("real")
    if real:
        request.getfixturevalue("real_scheduler")

    @asynccontextmanager
    async def open_site():
        async with api.open() as opened, TaskScope() as scope:
            if not real:
                scope.spawn(Scheduler(opened.client, has_profile="batch".__eq__).run())
                scope.spawn(ClaimController(opened.client).run())
            await (site := Site(opened)).set_up()
            yield site
            await opened.client.delete(NODE, site.name)

    return Opener(open_site)


async def test_each_container_gets_a_request_and_the_first_free_devices_which_outlast_the_pods_end(site):
    await site.publish("a", ["z", "y", "x", "w"], unselected=["a"])
    first = await site.submit(2, inits=[1], schedulerName="batch")
    pod, claim = await site.bound(first)

    metadata, uid = claim["metadata"], pod["metadata"]["uid"]
    assert metadata["name"].startswith(f"{first}-extended-resources-")
    assert metadata["annotations"] == {"resource.kubernetes.io/extended-resource-claim": "true"}
    assert metadata["finalizers"] == ["resource.kubernetes.io/delete-protection"]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": first, "uid": uid}
    assert metadata["ownerReferences"] == [{**owner, "controller": True, "blockOwnerDeletion": True}]
    # The second number is the resource's place among the container's, after cpu.
    init, app = "container-0-request-1", "container-1-request-1"
    assert claim["spec"]["devices"]["requests"] == [
        {"name": name, "exactly": {"deviceClassName": site.name, "allocationMode": "ExactCount", "count": n}}
        for name, n in ((init, 1), (app, 2))
    ]
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [site.name]}]}
    results = [
        {"request": request, "driver": site.driver, "pool": "p", "device": name}
        for request, name in ((init, "z"), (app, "y"), (app, "x"))
    ]
    assert claim["status"] == {
        "allocation": {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [here]}},
        "reservedFor": [{"resource": "pods", "name": first, "uid": uid}],
    }
    assert pod["status"]["extendedResourceClaimStatus"]["requestMappings"] == [
        {"containerName": container, "resourceName": site.resource, "requestName": request}
        for container, request in (("init-0", init), ("app-0", app))
    ]

    second = await site.submit(1, inits=[1])
    assert await site.waits(second) and len(await site.claims()) == 1
    ended = {"status": {"phase": "Succeeded"}}
    await site.client.patch(POD, first, ended, namespace=site.name, subresource="status")
    # A Pod that does get through shows that the end has been seen, and has freed nothing.
    third = await site.submit(1)
    assert await site.devices_of(third) == ["w"] and await site.waits(second)
    assert (await site.client.get(CLAIM, metadata["name"], site.name))["status"] == claim["status"]
    await site.client.delete(CLAIM, metadata["name"], site.name)
    assert await site.devices_of(second) == ["z", "y"]

    for name in (second, third):
        await site.client.delete(POD, name, site.name, now=True)

    async def no_claims():
        return not await site.claims()

    await eventually(no_claims)


async def test_a_pod_gets_32_devices_at_most(site):
    await site.publish("a", [f"d{number}" for number in range(70)])
    too_large, largest = await site.submit(32, inits=[1]), await site.submit(32)
    assert len(await site.devices_of(largest)) == 32 and await site.waits(too_large)


async def test_only_the_newest_generation_of_a_pool_counts_even_if_it_is_incomplete(site):
    await site.publish("new", ["b"], generation=2, of=2)
    await site.publish("old", ["a", "c"])
    assert await site.devices_of(await site.submit(1)) == ["b"]
    assert await site.waits(await site.submit(1))


async def test_a_node_that_shows_none_of_the_resource_is_not_served_by_dra(site):
    await site.show_on_node("0")
    await site.publish("a", ["a"])
    # The scheduler's view of the Node may lag. One that has this label has the 0 too.
    later = {"later": "true"}
    await site.client.patch(NODE, site.name, {"metadata": {"labels": later}})
    pod = await site.submit(1, nodeSelector=later)
    assert await site.waits(pod)
    await site.show_on_node(None)
    assert await site.devices_of(pod) == ["a"]
