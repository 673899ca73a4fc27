"""Which claims the DRA engine prepares, and when it lets go of them."""

import asyncio

import pytest

from agent.engines.dra.claims import STALE_SECONDS, WAIT_SECONDS
from agent.engines.dra.link import ClaimRefused
from agent.engines.interface import pool_tag
from gpuplane.api import dra
from tests.agent.dra_rig import DRIVER, A, node, serving

__all__ = ["node"]


async def test_a_claim_gets_each_name_once_and_both_calls_can_be_repeated(node):
    await node.offer(serving(slices=2, starts=[0, 4]))
    claim = await node.allocate("gpu-aa-m0-s0", "gpu-aa-m0-s1", "gpu-aa-m4-s1")
    names = [DRIVER, *(f"gpu.deckhouse.io/gpu={A}_m{start}_1g.10gb" for start in (0, 4))]
    assert await asyncio.gather(node.prepare(claim), node.prepare(claim)) == [names, names]
    held = [(h.uuid, h.pool_tag, h.name, h.start, h.backend) for h in await node.engine.holders()]
    assert held == [(A, pool_tag("uid-p"), "a/pod-0", start, "DRA") for start in (0, 4)]
    for _ in range(2):
        await node.engine.unprepare(claim)
    assert await node.holders() == []


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"device_class": "everything"}, "without naming the DeviceClass p.gpu.deckhouse.io"),
        ({"device_class": dra.class_name("q")}, "without naming the DeviceClass p.gpu.deckhouse.io"),
        ({"namespace": "b"}, "another namespace's"),
        ({"adminAccess": True}, "adminAccess"),
        ({"device": "nonsense"}, "no device of this node"),
        ({"device": "gpu-bb"}, "does not have gpu-bb ready"),
        ({"pool": "q"}, "does not have gpu-aa ready"),
    ],
)
async def test_a_claim_that_went_round_the_pool_is_refused_and_holds_nothing(node, how, words):
    await node.offer(serving(pool_namespace="a"))
    with pytest.raises(ClaimRefused, match=words):
        await node.run(**how)
    assert await node.holders() == []


async def test_a_claim_with_another_uid_is_refused_and_another_drivers_is_not_ours(node):
    await node.offer(serving())
    with pytest.raises(ClaimRefused, match="is gone"):
        await node.prepare((await node.allocate())._replace(uid="earlier"))
    assert await node.prepare(await node.allocate(driver="example.com")) == []
    assert await node.holders() == []


async def test_a_claim_that_cannot_be_recorded_is_refused_but_a_full_disk_keeps_no_pod_from_ending(node):
    await node.offer(serving())
    claim, node.link.disk_error = await node.allocate(), OSError("no space")
    for _ in range(2):
        with pytest.raises(ClaimRefused, match="no space"):
            await node.prepare(claim)
    await node.engine.unprepare(claim)
    assert await node.holders() == []


async def test_a_unit_goes_to_the_next_claim_only_once_the_first_is_unprepared(node):
    await node.offer(serving())
    first = await node.run()
    await node.vanish(first)
    second = asyncio.ensure_future(node.run())
    await asyncio.sleep(WAIT_SECONDS - 1)
    assert not second.done()
    await node.engine.unprepare(first)
    await second
    assert await node.holders() == ["a/pod-1"]


async def test_a_claim_that_no_kubelet_unprepares_yields_even_to_a_pod_of_the_same_name(node):
    await node.offer(serving())
    await node.vanish(await node.run(pod="web-0"))
    second = await node.allocate(pod="web-0")
    with pytest.raises(ClaimRefused, match="still held"):
        await node.prepare(second)
    await asyncio.sleep(STALE_SECONDS)
    assert await node.prepare(second)


@pytest.mark.parametrize("doubt", [None, "Pod listed", "claim exists", "kubelet away", "API server away"])
async def test_a_claim_is_stale_only_once_both_the_kubelet_and_the_api_server_say_so(node, doubt):
    await node.offer(serving())
    claim = await node.run()
    if doubt != "claim exists":
        await node.vanish(claim)
    node.link.running = ["a/pod-0"] if doubt == "Pod listed" else []
    node.link.answers = doubt != "kubelet away"
    if doubt == "API server away":
        node.wire.disconnect()
    assert await node.holders() == ["a/pod-0"]
    await asyncio.sleep(STALE_SECONDS + 1)
    assert await node.holders() == (["a/pod-0"] if doubt else [])
