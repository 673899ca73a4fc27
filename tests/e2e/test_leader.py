"""Two controller processes, and each way in which the one that leads can go."""

import asyncio
import signal

import pytest
from aiohttp import web

from gpuplane.api import names
from gpuplane.api.core import LEASE
from gpuplane.api.device import GPU_DEVICE
from gpuplane.kube.client import Scope
from gpuplane.tasks import forever
from testbed.waiting import eventually
from tests.e2e.observing import (
    exit_status,
    logged,
    metric,
    reaches,
    ready,
    records,
    samples,
    stop,
    tracebacks,
)

pytestmark = pytest.mark.real

# Long enough to be renewed on busy cores: it outlasts a stall of nearly 5 s.
SHORT_LEASE = "--lease-seconds", "9"
# A release is given up after 2/15 of the term.
LONG_LEASE = "--lease-seconds", "45"


def identity(pod):
    return logged(pod, "stands by")[-1]["identity"]


async def holders_since(visit, version):
    """Who has held the Lease since, up to the shared controller. An empty name is a release."""
    holders = []
    stream = visit.client.watch(LEASE, Scope(visit.installation.namespace), after=version, seconds=60)
    async for events in stream:
        for _, raw in (event for event in events if event[0] == "MODIFIED"):
            holder = LEASE.decode(raw).spec.holder_identity
            holders += [holder] if holders[-1:] != [holder] else []
        if identity(visit.controller) in holders:
            break
    await stream.aclose()
    return holders


async def lease_version(visit):
    lease = await visit.client.get(LEASE, names.LEASE_NAME, visit.installation.namespace)
    return lease.metadata.resource_version


async def test_a_standby_is_ready_and_holds_no_cache_and_a_stopped_leader_releases_the_lease(visit):
    proxy = await visit.proxy()
    replica = await ready(visit.start_controller(*LONG_LEASE, server=proxy.url))
    ours = {sample.name for sample in await samples(replica) if sample.name.startswith("gpuplane_")}
    assert ours == {"gpuplane_leader", "gpuplane_api_requests_total"}
    assert await metric(replica, "gpuplane_leader") == 0
    assert {call.path.rpartition("/")[2] for call in proxy.calls} == {names.LEASE_NAME}

    await visit.hand_over_to(replica)
    await ready(visit.controller)
    assert await metric(replica, "gpuplane_leader") == 1
    version = await lease_version(visit)
    assert await stop(replica) == 0
    assert (await holders_since(visit, version))[-2:] == ["", identity(visit.controller)]
    assert [record["message"] for record in records(replica)][-2:] == ["stopping", "stopped"]


async def test_a_stop_while_the_claim_is_on_its_way_leaves_the_lease_free(visit):
    proxy = await visit.proxy()

    async def lose_the_answer(call):
        if call.method == "PATCH":
            call.silent, proxy.intercept = True, None

    proxy.intercept = lose_the_answer
    replica = await ready(visit.start_controller(*LONG_LEASE, server=proxy.url))
    assert await stop(visit.controller) == 0
    await eventually(lambda: any(call.silent and call.status == 200 for call in proxy.calls))
    assert (await visit.lease()).holder_identity == identity(replica)
    assert await stop(replica) == 0
    assert (await visit.lease()).holder_identity == ""


async def test_work_that_raises_ends_the_process_and_releases_the_lease(visit):
    proxy = await visit.proxy()

    async def garble(call):
        if call.lists("nodes"):
            return web.json_response({"metadata": {"resourceVersion": "no number"}, "items": []})
        return None

    proxy.intercept = garble
    replica = await ready(visit.start_controller(*LONG_LEASE, server=proxy.url))
    assert await stop(visit.controller) == 0
    assert await exit_status(replica) == 1
    assert "no number" in tracebacks(replica)[0]
    assert (await visit.lease()).holder_identity == ""


@pytest.mark.parametrize("fate", ["killed", "cut off"])
async def test_the_standby_takes_over_and_no_gpu_changes(visit, fate):
    proxy = await visit.proxy()
    leader = visit.start_controller(*SHORT_LEASE, server=proxy.url)
    await visit.add_node()
    limited = await visit.add_pool(visit.name, visit.name, limit=1)
    shared = await visit.add_pool(f"{visit.name}-shared")
    # The member stays, though a leader that started from nothing would prefer the lower address.
    await visit.assign(limited, 1)
    await visit.annotate(0, limited)
    await visit.shows(GPU_DEVICE, visit.device(0), lambda d: "MaxDevicesPerNode" in str(d.status.conditions))
    await visit.assign(shared, 2)

    def devices():
        return asyncio.gather(*(visit.client.get(GPU_DEVICE, visit.device(slot)) for slot in range(3)))

    before = await devices()
    await visit.hand_over_to(leader)
    await reaches(leader, "gpuplane_cache_synced")
    version = await lease_version(visit)

    if fate == "killed":
        leader.program.kill()
    else:
        proxy.intercept = lambda _: forever()
        assert await exit_status(leader) == 1
        assert logged(leader, "no longer the leader: the Lease could not be renewed for 6 s")
        assert tracebacks(leader) == []
    await ready(visit.controller)
    assert "" not in await holders_since(visit, version)
    # Once it has placed one GPU of the node, it has looked at them all.
    await visit.assign(shared, 3)
    assert await devices() == before


async def test_the_late_write_of_a_frozen_leader_undoes_nothing(visit):
    proxy, thaw, held = await visit.proxy(), asyncio.Event(), []
    leader = visit.start_controller(*SHORT_LEASE, server=proxy.url)
    visit.stack.callback(leader.program.kill)
    await visit.add_node()
    first, second = await visit.add_pool(visit.name), await visit.add_pool(f"{visit.name}-second")
    await visit.hand_over_to(leader)

    async def freeze_at_the_write(call):
        if call.path.endswith(f"{visit.device(0)}/status"):
            leader.program.process.send_signal(signal.SIGSTOP)
            held.append(call)
            await thaw.wait()

    proxy.intercept = freeze_at_the_write
    await visit.annotate(0, first)
    (late,) = await eventually(lambda: held)
    (settled,) = await visit.assign(second, 0)

    proxy.intercept = None
    thaw.set()
    leader.program.process.send_signal(signal.SIGCONT)
    assert await exit_status(leader) == 1
    assert logged(leader, "no longer the leader")
    assert await eventually(lambda: late.status) == 409
    assert await visit.client.get(GPU_DEVICE, visit.device(0)) == settled
    assert (await visit.lease()).holder_identity == identity(visit.controller)
