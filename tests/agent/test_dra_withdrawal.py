"""When a GPU that the DRA engine no longer offers counts as free."""

import asyncio

import pytest

from agent.engines.dra.engine import GRACE_SECONDS, MAY_BE_STARTING
from agent.engines.dra.link import ClaimRefused
from gpuplane.api.device import Fault
from gpuplane.kube.errors import Unreachable, api_error
from testbed.waiting import eventually
from tests.agent.dra_rig import CORDONED, DRIVER, FAULTED, A, B, node, serving
from tests.support.claims import CLAIM

__all__ = ["node"]


@pytest.mark.parametrize("now", [[CORDONED], []], ids=["cordoned", "moving"])
class TestAWithdrawal:
    async def test_is_in_flight_until_its_write_has_landed_and_a_little_longer(self, node, now):
        await node.offer(serving())
        node.wire.disconnect()
        node.engine.narrow(now)
        await asyncio.sleep(300)
        assert await node.holders() == [MAY_BE_STARTING]
        node.wire.reconnect()

        async def landed():
            return not await node.devices()

        await eventually(landed)
        assert (await node.holders(), node.releases) == ([MAY_BE_STARTING], 0)
        await asyncio.sleep(GRACE_SECONDS + 1)
        assert (await node.holders(), node.releases) == ([], 1)
        with pytest.raises(ClaimRefused, match="delete the Pod"):
            await node.run()

    async def test_ends_beside_a_claim_that_requests_nothing(self, node, now):
        await node.offer(serving())
        await node.admin.create(CLAIM, CLAIM.manifest("empty", namespace="a", spec={}))
        node.link.running.append("a/bystander")
        await node.offer(*now)
        await asyncio.sleep(GRACE_SECONDS + 1)
        assert await node.holders() == []

    @pytest.mark.parametrize("delay", [0, 600], ids=["at once", "after its volume"])
    async def test_lets_a_pod_start_that_was_scheduled_just_before(self, node, now, delay):
        await node.offer(serving())
        claim = await node.allocate()
        await node.offer(*now)
        await asyncio.sleep(delay)
        assert await node.holders()
        assert await node.prepare(claim) == [DRIVER, f"gpu.deckhouse.io/gpu={A}"]
        await node.engine.unprepare(claim)
        await asyncio.sleep(GRACE_SECONDS + 1)
        assert await node.holders() == []


async def test_a_gpu_whose_first_slice_is_on_its_way_is_not_free(node, monkeypatch):
    arrive, send = asyncio.Event(), node.wire.send

    async def slow(request):
        if request.verb == "create":
            await arrive.wait()
        return await send(request)

    monkeypatch.setattr(node.wire, "send", slow)
    await node.offer(serving())
    await node.offer()
    await asyncio.sleep(2 * GRACE_SECONDS)
    assert await node.holders() == [MAY_BE_STARTING]
    arrive.set()
    await asyncio.sleep(GRACE_SECONDS + 1)
    assert (await node.slices(), await node.holders()) == ([], [])


async def test_a_slice_is_taken_back_though_neither_an_answer_nor_the_watch_told_of_it(node, monkeypatch):
    send = node.wire.send

    async def deaf(request):
        await asyncio.Event().wait()
        yield []

    async def unanswered(request):
        answer = await send(request)
        if request.verb == "create":
            raise Unreachable("the connection broke before the answer came")
        return answer

    monkeypatch.setattr(node.wire, "watch", deaf)
    monkeypatch.setattr(node.wire, "send", unanswered)
    await node.offer(serving())
    assert await node.devices() == ["gpu-aa"]
    await node.offer()
    assert await node.holders() == [MAY_BE_STARTING]
    await asyncio.sleep(3 * GRACE_SECONDS)
    assert (await node.slices(), await node.holders()) == ([], [])


async def test_a_creation_that_stored_nothing_holds_no_gpu_while_later_ones_are_refused(node, monkeypatch):
    send, errors = node.wire.send, [Unreachable("the connection was refused")]

    async def refusing(request):
        if request.verb == "create":
            raise errors.pop() if errors else api_error(403, "Forbidden", "a policy says no")
        return await send(request)

    monkeypatch.setattr(node.wire, "send", refusing)
    await node.offer(serving(), serving(B))
    await node.offer(serving(B))
    await asyncio.sleep(4 * GRACE_SECONDS)
    assert await node.holders() == []


async def test_a_fault_stops_the_next_claim_at_once(node):
    await node.offer(serving())
    claim = await node.allocate()
    node.engine.narrow([FAULTED])
    with pytest.raises(ClaimRefused, match="out of order"):
        await node.prepare(claim)
    assert await node.holders() == []


async def test_a_gpu_that_was_found_free_is_not_given_out_again_when_its_fault_clears(node):
    await node.offer(serving())
    claim = await node.allocate()
    node.engine.narrow([])
    node.monitor.ledger.enter(A, Fault("XID", "it fell off", "then"), "")
    assert await node.holders() == []
    node.monitor.ledger.recheck(A, "again", passed=True)
    with pytest.raises(ClaimRefused):
        await node.prepare(claim)
