"""Watches and requests, when the way to the real API server misbehaves."""

import asyncio
import json

import pytest
from aiohttp import web

from gpuplane.api import names
from gpuplane.api.core import LEASE
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.pool import GPU_POOL
from gpuplane.clock import Clock
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.errors import ApiError
from gpuplane.kube.http import HttpTransport
from gpuplane.kube.informer import Informer
from gpuplane.tasks import TaskScope
from simulator.live.control_plane import write_private
from testbed.waiting import eventually
from tests.e2e.observing import metric, reaches, ready
from tests.e2e.visit import SECRET

pytestmark = pytest.mark.real


async def test_a_silent_watch_is_opened_again_and_misses_nothing(visit):
    # Here and not in a process, whose deadline is minutes.
    proxy, headers = (
        await visit.proxy(),
        {"Authorization": f"Bearer {await visit.token('gpuplane-controller')}"},
    )
    transport = HttpTransport(proxy.url, headers=headers.copy, tls=visit.plane.tls, watch_idle_seconds=1)
    visit.stack.push_async_callback(transport.close)

    async def silence(call):
        call.silent = call.watches("gpupools")

    proxy.intercept = silence
    pools = Informer(Client(transport, clock=Clock()), GPU_POOL, Scope(visit.name))
    # A scope of its own, which ends before the transport closes.
    scope = await visit.stack.enter_async_context(TaskScope())
    scope.spawn(pools.run())
    await pools.wait_synced()
    await visit.add_pool(visit.name, visit.name)
    await eventually(lambda: any(b"ADDED" in call.answer for call in proxy.watches("gpupools")))
    assert not pools.values()
    proxy.intercept = None
    await eventually(lambda: pools.get(visit.name, visit.name))
    assert len(proxy.lists("gpupools")) == 1


async def test_a_watch_from_a_compacted_version_lists_again_and_delivers_the_missed_deletion(visit):
    proxy, resume = await visit.proxy(), asyncio.Event()
    leader = visit.start_controller(server=proxy.url)
    await visit.add_node()
    ref = await visit.add_pool(visit.name, visit.name)
    await visit.assign(ref, 0)

    async def fall_behind(call):
        if call.watches("gpupools"):
            await resume.wait()
            # The server's history starts later than this, as it does after a compaction.
            call.query["resourceVersion"], proxy.intercept = "1", None

    proxy.intercept = fall_behind
    await visit.hand_over_to(leader)
    await reaches(leader, "gpuplane_pool_capacity_units", pool=ref.name)
    await visit.client.delete(GPU_POOL, ref.name, ref.namespace)
    resume.set()

    await visit.shows(GPU_DEVICE, visit.device(0), lambda device: device.status.pool_ref is None)
    expired = proxy.watches("gpupools")[0]
    event = json.loads(expired.answer)
    assert (expired.status, event["type"], event["object"]["code"]) == (200, "ERROR", 410)
    assert len(proxy.lists("gpupools")) == 2


async def test_a_rotated_token_is_used_before_the_old_one_is_revoked(visit):
    system = visit.installation.namespace
    await visit.client.create(SECRET, SECRET.manifest(visit.name, namespace=system))
    old = await visit.token("gpuplane-controller", kind="Secret", name=visit.name)
    replica = visit.start_controller()
    token_file = visit.installation.token_file(replica.name)
    replica.program.kill()
    write_private(token_file, old.encode())
    replica.start()
    await ready(replica)

    write_private(token_file, (await visit.token("gpuplane-controller")).encode())
    await visit.client.delete(SECRET, visit.name, system)
    holder_of_the_old = visit.connect(old)

    async def revoked():
        try:
            await holder_of_the_old.get(LEASE, names.LEASE_NAME, system)
        except ApiError as error:
            return error.code == 401

    # The server remembers a good token for ten seconds.
    await eventually(revoked)
    reads = await metric(replica, "gpuplane_api_requests_total", code="200")
    await reaches(replica, "gpuplane_api_requests_total", reads + 2, code="200")


async def test_a_throttled_request_waits_as_long_as_it_is_told(visit):
    proxy, wait = await visit.proxy(), 2
    kinds = {
        "paged list": lambda call: call.lists("nodes"),
        "streamed list": lambda call: call.lists("gpudevices"),
        "watch": lambda call: call.watches("pods"),
        "write": lambda call: call.path.endswith(f"/{visit.name}-new/status"),
    }

    async def throttle_each_once(call):
        if any(list(filter(is_one, proxy.calls)) == [call] for is_one in kinds.values()):
            return web.Response(status=429, headers={"Retry-After": str(wait)})
        return None

    proxy.intercept = throttle_each_once
    leader = visit.start_controller(server=proxy.url)
    await visit.hand_over_to(leader)
    await visit.add_pool(f"{visit.name}-new")
    for kind, is_one in kinds.items():
        first, second, *_ = await eventually(
            lambda is_one=is_one: (
                (calls := list(filter(is_one, proxy.calls)))[1:] and calls[1].status and calls
            )
        )
        # A loop's timers count in whole milliseconds.
        assert (first.status, second.status) == (429, 200) and second.at - first.at > wait - 0.05, kind
    assert await metric(leader, "gpuplane_api_requests_total", code="429") == len(kinds)
