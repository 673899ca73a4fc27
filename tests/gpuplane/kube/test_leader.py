import asyncio

import pytest

from gpuplane.api.core import LEASE
from gpuplane.kube.leader import LeaderElector, LeadershipLost
from gpuplane.tasks import forever
from testbed.waiting import eventually


class Replica:
    def __init__(self, connect, identity, work=forever):
        self.client, self.link = connect()
        self.started = self.stopped = None
        self._work = work
        elector = LeaderElector(self.client, namespace="default", name="lease", identity=identity)
        self.task = asyncio.create_task(elector.run(self._lead))

    async def _lead(self):
        self.started = now()
        try:
            await self._work()
        finally:
            self.stopped = now()

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])


def now():
    return asyncio.get_running_loop().time()


async def leader_and_standby(connect, work=forever):
    leader = Replica(connect, "a", work)
    await eventually(lambda: leader.started)
    standby = Replica(connect, "b")
    await asyncio.sleep(100)
    assert standby.started is None
    return leader, standby


async def test_a_clean_stop_hands_over_at_once(connect):
    leader, standby = await leader_and_standby(connect)
    await leader.stop()
    await eventually(lambda: standby.started)
    assert 0 < standby.started - leader.stopped < 3
    lease = await standby.client.get(LEASE, "lease", "default")
    assert (lease.spec.holder_identity, lease.spec.lease_transitions) == ("b", 1)
    await standby.stop()


async def test_a_leader_that_is_cut_off_stops_before_another_starts(connect):
    leader, standby = await leader_and_standby(connect)
    cut_at = now()
    leader.link.disconnect()
    with pytest.raises(LeadershipLost):
        await leader.task
    await eventually(lambda: standby.started)
    assert leader.stopped < standby.started < cut_at + 20
    await standby.stop()


async def test_a_short_outage_costs_no_leadership(connect):
    leader, standby = await leader_and_standby(connect)
    leader.link.disconnect()
    await asyncio.sleep(5)
    leader.link.reconnect()
    await asyncio.sleep(100)
    assert leader.stopped is None and standby.started is None
    await standby.stop()
    await leader.stop()


async def test_work_that_raises_ends_the_renewals_and_frees_the_lease(connect):
    async def work():
        await asyncio.sleep(200)
        raise KeyError("bug")

    leader, standby = await leader_and_standby(connect, work)
    with pytest.raises(KeyError):
        await leader.task
    await eventually(lambda: standby.started, within=3)
    await standby.stop()


async def test_deleting_the_lease_never_gives_two_leaders(connect):
    leader, standby = await leader_and_standby(connect)
    await standby.client.delete(LEASE, "lease", "default")
    with pytest.raises(LeadershipLost):
        await leader.task
    await eventually(lambda: standby.started)
    assert leader.stopped < standby.started
    await standby.stop()


async def test_of_replicas_that_start_together_one_leads(connect):
    replicas = [Replica(connect, name) for name in "abc"]
    await asyncio.sleep(100)
    assert sum(replica.started is not None for replica in replicas) == 1
    for replica in replicas:
        await replica.stop()
