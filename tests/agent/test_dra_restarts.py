"""What the DRA engine makes of the claims and slices of an earlier agent, or an earlier boot."""

import asyncio

import pytest

from agent.engines.dra import engine as engine_module
from agent.engines.dra.engine import GRACE_SECONDS, MAY_BE_STARTING
from agent.engines.dra.link import ClaimRefused
from agent.engines.dra.publisher import INHERITED_SECONDS
from agent.obstacle import Obstacle
from tests.agent.dra_rig import CORDONED, DRIVER, FAULTED, A, node, serving

__all__ = ["node"]


@pytest.mark.parametrize("now", [[CORDONED], []], ids=["cordoned", "moving"])
async def test_a_prepared_claim_is_answered_again_by_the_next_agent_without_the_api_server(node, now):
    await node.offer(serving())
    claim = await node.run()
    await node.restart(*now)
    node.wire.disconnect()
    assert await node.prepare(claim) == [DRIVER, f"gpu.deckhouse.io/gpu={A}"]
    assert await node.holders() == ["a/pod-0"]


@pytest.mark.parametrize("reboot", [False, True])
async def test_a_prepared_claim_is_not_answered_again_while_its_gpu_has_a_fault(node, reboot):
    """A kubelet asks only before it starts a Pod, and may never have got the first answer."""
    await node.offer(serving())
    claim = await node.run()
    await node.restart(FAULTED, reboot=reboot)
    with pytest.raises(ClaimRefused, match="out of order"):
        await node.prepare(claim)
    assert "a/pod-0" in await node.holders()
    await node.offer(serving())
    assert await node.prepare(claim) == [DRIVER, f"gpu.deckhouse.io/gpu={A}"]


@pytest.mark.parametrize("reboot", [False, True])
async def test_a_prepared_claim_waits_for_its_instance_and_its_spec(node, reboot):
    instances = serving(starts=[0])
    await node.offer(instances)
    claim = await node.run("gpu-aa-m0")
    shaken = instances._replace(healthy=False, shaken=True)
    await (node.restart(reboot=True) if reboot else node.offer(shaken))
    answer = asyncio.ensure_future(node.prepare(claim))
    await node.offer(shaken)
    assert not answer.done()
    await node.offer(instances._replace(healthy=False, cordoned=True))
    assert answer.result() == [DRIVER, f"gpu.deckhouse.io/gpu={A}_m0_1g.10gb"]
    assert await node.holders() == ["a/pod-0"]


async def test_a_reboot_frees_a_gpu_that_was_moving_and_its_claim_never_gets_it_back(node):
    await node.offer(serving())
    claim = await node.run()
    await node.restart(reboot=True)
    await asyncio.sleep(INHERITED_SECONDS + GRACE_SECONDS)
    assert await node.holders() == []
    await node.offer(serving(pool="q"))
    with pytest.raises(ClaimRefused, match="delete the Pod"):
        await node.prepare(claim)


async def test_what_an_earlier_agent_offered_holds_a_moved_gpu_until_it_is_gone_and_its_pod_starts(node):
    await node.offer(serving(starts=[4], pool_namespace="a"))
    await node.restart()
    assert await node.holders() == [MAY_BE_STARTING]
    with pytest.raises(ClaimRefused, match="another namespace's"):
        await node.run("gpu-aa-m4", namespace="b")
    node.link.running.clear()
    claim = await node.allocate("gpu-aa-m4")
    await asyncio.sleep(INHERITED_SECONDS + GRACE_SECONDS + 1)
    assert (await node.slices(), await node.holders()) == ([], ["a/pod-1"])
    assert await node.prepare(claim) == [DRIVER, f"gpu.deckhouse.io/gpu={A}_m4_1g.10gb"]


@pytest.mark.parametrize("was_claimed", [False, True])
async def test_a_slice_from_before_a_reboot_starts_no_pod_and_holds_its_gpu_only_while_it_is_there(
    node, was_claimed
):
    await node.offer(serving(starts=[4]))
    if was_claimed:
        await node.run("gpu-aa-m4")
    await node.restart(reboot=True)
    assert await node.holders() == [MAY_BE_STARTING]
    with pytest.raises(ClaimRefused, match="does not have gpu-aa-m4 ready"):
        await node.run("gpu-aa-m4")
    assert await node.holders() == []


async def test_no_gpu_counts_as_free_before_the_earlier_agents_slices_are_listed(node):
    await node.offer(serving())
    node.wire.disconnect()
    await node.restart()
    with pytest.raises(Obstacle, match="has not listed"):
        await node.holders()


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: None,
        lambda content: content[:-9],
        lambda content: content.replace(b'"version":1', b'"version":2'),
        lambda content: content.replace(b"gpu-aa", b"\xff"),
        lambda content: content.replace(b"gpu-aa", b"other"),
        lambda _: b'{"x":' + b"[" * 100_000,
    ],
    ids=["lost", "cut", "newer", "no text", "no device", "deep"],
)
async def test_a_record_is_made_anew_from_the_api_server_and_no_gpu_counts_as_free_before(node, damage):
    await node.offer(serving())
    claim = await node.run()
    node.link.saved, node.link.with_claims = damage(node.link.saved), True
    node.wire.disconnect()
    await node.restart()
    began = asyncio.get_running_loop().time()
    with pytest.raises(Obstacle, match="cannot read ResourceClaims"):
        await node.holders()
    assert asyncio.get_running_loop().time() - began == pytest.approx(engine_module.RECOVERY_SECONDS)
    node.wire.reconnect()
    await asyncio.sleep(30)
    await node.restart()
    assert await node.holders() == ["a/pod-0"]
    await node.engine.unprepare(claim)
    assert await node.holders() == []
