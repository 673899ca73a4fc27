"""What killed controllers and dead nodes leave behind."""

import pytest

from agent.storage.catalog import layers
from agent.storage.csi.controller import running
from agent.storage.janitor.drafting import drafts
from agent.storage.janitor.jobs import Jobs
from agent.storage.lun.group import Lease
from tests.storage.csi.rig import GROWTH, MIB, NODE

pytestmark = pytest.mark.storage


async def draft_by(rig, maker):
    [name] = layers.drafts_of(await rig.keeper.change(lambda catalog: layers.draft(catalog, maker, 1)), maker)
    return name


async def test_a_killed_jobs_draft_and_lease_go_and_a_running_ones_stay(rig):
    async with rig.jobs.start() as killed:
        abandoned = await draft_by(rig, killed.name)
    killed.folder.mkdir()
    await rig.group.create(abandoned, MIB)
    await killed.take(abandoned, Lease.EXCLUSIVE)

    async with rig.jobs.start() as job, drafts(rig.keeper, job, 1) as names:
        await rig.janitor.drain()
        assert list((await rig.keeper.read()).drafts) == names
        assert await rig.group.volumes() == {}

    await rig.janitor.drain()
    await rig.assert_tidy()


async def test_another_hosts_draft_goes_once_it_is_free_and_again_if_it_is_made_late(rig):
    await rig.group.create("layer-0-1", MIB)
    async with Jobs(rig.far, rig.state.with_name(NODE)).start() as job:
        name = await draft_by(rig, job.name)
        await rig.far.create(name, MIB)
        await job.take(name, Lease.EXCLUSIVE)
        await rig.janitor.drain()
        assert list((await rig.keeper.read()).drafts) == [name]

    await rig.janitor.drain()
    assert (await rig.keeper.read()).drafts == {}
    await rig.far.create(name, MIB)
    await rig.janitor.drain()

    assert list(await rig.group.volumes()) == ["layer-0-1"], "what another catalog named is never touched"


async def test_a_running_controller_strikes_out_a_dead_owner_and_frees_what_is_deleted(rig):
    volume = await rig.volume("disk")
    await rig.own(volume)
    await rig.call("controller_unpublish_volume", volume_id=volume)
    await rig.janitor.drain()
    assert (await rig.keeper.read()).volume(volume).owner, "it still has its lease"

    await rig.lose_leases(volume)
    async with running(rig.host, rig.lun, state=rig.state, growth=GROWTH):
        await rig.keeper.until(lambda catalog: catalog.volume(volume).owner is None)
        await rig.call("delete_volume", volume_id=volume)
        await rig.keeper.until(lambda catalog: not catalog.retired)

    assert await rig.group.volumes() == {}
