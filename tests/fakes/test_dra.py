"""What the contract tests cannot show of the fakes' DRA: long waits, errors, and other clusters."""

import asyncio
from itertools import count

import msgspec
import pytest

from fakes.apiserver.dra import DraSupport
from fakes.apiserver.server import MemoryTransport
from fakes.dra.kinds import Device, DeviceClass
from fakes.dra.selectors import ClassSelector
from fakes.kubelet.claims import NOT_PREPARED, WIPE_SECONDS
from fakes.kubelet.runtime import RUN_SECONDS
from gpuplane.api import names
from gpuplane.kube.errors import NotFound, Unreachable
from tests.support.dra import CLAIM, CLASS, SLICE, device, device_class


async def test_a_cluster_without_the_gate_drops_the_field_and_an_older_one_has_no_api(cluster):
    manifest = device_class("c", "example.com/gpu", "true")
    cluster.world.server.support_dra(DraSupport.NO_GATE)
    assert "extendedResourceName" not in (await cluster.client.create(CLASS, manifest))["spec"]
    cluster.world.server.support_dra(DraSupport.NO_API)
    with pytest.raises(NotFound):
        await cluster.client.list(CLASS)


@pytest.mark.parametrize(
    ("expression", "selected"),
    [
        ('device.driver == "d.io" && device.attributes["d.io"].kind == "a"', True),
        ('device.driver == "other.io" && device.attributes["d.io"].kind == "a"', False),
        ('device.attributes["d.io"].kind == "b" || device.attributes["e.io"].rack == "7"', True),
        ('device.attributes["d.io"].kind == "a" && device.attributes["d.io"].absent == "x"', False),
        ('device.attributes["d.io"].kind.startsWith("b")', False),
    ],
)
def test_a_class_selects_by_its_own_expression(expression, selected):
    selector = ClassSelector(msgspec.convert(device_class("c", "example.com/gpu", expression), DeviceClass))
    candidate = msgspec.convert(device("gpu", kind="a", **{"e.io/rack": "7"}), Device)
    assert selector.selects("d.io", candidate) is selected
    assert not selected or selector.anchor in (None, ("d.io", "kind", "a"))


def break_write(monkeypatch, user, number, *, lands, times=1):
    """That user's write of this number, from 0, fails: before it lands, or with its answer lost."""
    send, writes = MemoryTransport.send, count()

    async def breaking(self, request):
        if self._user.name != user or request.verb in ("get", "list"):
            return await send(self, request)
        broken = number <= next(writes) < number + times
        answer = await send(self, request) if lands or not broken else b""
        if broken:
            raise Unreachable("the connection broke")
        return answer

    monkeypatch.setattr(MemoryTransport, "send", breaking)


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("write", range(5))
async def test_a_pod_gets_one_claim_whichever_of_the_schedulers_writes_fails(
    cluster, monkeypatch, write, lands
):
    await cluster.serve(0, backend="DRA")
    break_write(monkeypatch, "system:kube-scheduler", write, lands=lands)
    pod = await cluster.run_pod("p")
    assert pod.status.phase == "Running" and len(await cluster.client.list(CLAIM)) == 1
    await cluster.finish(pod)
    assert await cluster.client.list(CLAIM) == []


async def test_a_device_that_is_withdrawn_between_two_attempts_to_bind_is_given_up(cluster, monkeypatch):
    node = await cluster.serve(0, 1, backend="DRA")
    break_write(monkeypatch, "system:kube-scheduler", 4, lands=False, times=12)
    running = cluster.world.scope.spawn(cluster.run_pod("p"))
    await asyncio.sleep(1)
    await cluster.mark_device(0, annotations={names.CORDONED: "true"})
    await running
    await asyncio.sleep(200)
    assert [len(gpu.processes) for gpu in node.machine.gpus[:2]] == [0, 1]
    assert len(await cluster.client.list(CLAIM)) == 1


async def test_without_its_plugin_a_pod_neither_starts_nor_ends_and_the_slices_go(cluster):
    node = await cluster.serve(0, 1, backend="DRA")
    ending = await cluster.run_pod("p", metadata={"annotations": {RUN_SECONDS: "100"}})
    await cluster.stop(node.agent)
    starting = cluster.world.scope.spawn(cluster.run_pod("p"))
    await asyncio.sleep(WIPE_SECONDS - 1)
    assert len(await cluster.client.list(SLICE)) == 1
    await asyncio.sleep(2)
    assert await cluster.client.list(SLICE) == []
    pods = ending, await starting
    assert [(await cluster.refresh(pod)).status.phase for pod in pods] == ["Running", "Pending"]
    assert (pods[1].metadata.name, NOT_PREPARED, 1) in cluster.events()

    cluster.world.start_agent(node)
    await cluster.settle()
    assert [(await cluster.refresh(pod)).status.phase for pod in pods] == ["Succeeded", "Running"]
