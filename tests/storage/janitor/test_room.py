"""A merge into a head takes its room once, whoever is restarted meanwhile, and never the writers'."""

import asyncio

import pytest

from agent.storage.catalog import owning
from agent.storage.lun.errors import NoSpace
from tests.storage.csi.rig import GROWTH, MIB, NODE
from tests.storage.janitor.stepped import SteppedJanitor

pytestmark = pytest.mark.storage

DATA = 20 * MIB


def restart(rig):
    rig.janitor = SteppedJanitor(rig.host, rig.group, rig.keeper, rig.jobs, GROWTH)


async def entry(rig, volume):
    return (await rig.keeper.read()).volume(volume)


async def over_hidden_data(rig):
    volume = await rig.volume("disk", 100 * MIB)
    await rig.group.extend((await entry(rig, volume)).head, DATA + 4 * MIB)
    await rig.write(volume, f"write -P 1 0 {DATA}")
    await rig.call("delete_snapshot", snapshot_id=await rig.snapshot("old", volume))
    return volume, *(await rig.keeper.read()).chain_of(volume)


async def fill(rig):
    await rig.group.create("written", (await rig.group.capacity()).free)


async def stop_after_the_copy(rig, held_copy):
    draining = asyncio.create_task(rig.janitor.drain())
    await held_copy.wait()
    draining.cancel()
    await asyncio.wait([draining])


@pytest.mark.parametrize("restarted", [False, True], ids=["same controller", "next controller"])
@pytest.mark.parametrize("has_its_room", [False, True])
async def test_an_owners_stream_is_called_off_only_while_it_still_needs_room(rig, has_its_room, restarted):
    volume, hidden, head = await over_hidden_data(rig)
    await rig.own(volume)

    async def order():
        await rig.janitor.drain()
        return (await entry(rig, volume)).absorb

    assert await order() == (hidden,)
    if has_its_room:
        await rig.far.extend(head, DATA + GROWTH.chunk)
    if restarted:
        restart(rig)
    await fill(rig)
    # Calling it off would give nothing back, and finishing it frees a layer.
    assert await order() == ((hidden,) if has_its_room else ())

    await rig.group.remove("written", "test")
    assert await order() == (hidden,)


@pytest.mark.parametrize("full", [False, True], ids=["with room to spare", "in a full group"])
async def test_the_next_controller_finishes_a_copy_in_the_room_that_it_was_given(rig, held_copy, full):
    volume, _, head = await over_hidden_data(rig)
    await stop_after_the_copy(rig, held_copy)
    given = (await rig.group.volumes())[head]
    if full:
        await fill(rig)

    restart(rig)
    await rig.janitor.drain()

    assert (await rig.depth(volume), (await rig.group.volumes())[head]) == (1, given)
    assert await rig.read(volume) == (b"\1" * DATA).ljust(100 * MIB, b"\0")


async def test_a_copy_gets_room_for_all_that_the_head_lacks_whatever_else_it_holds(rig):
    volume, _, head = await over_hidden_data(rig)
    await rig.group.extend(head, 16 * MIB)
    # Elsewhere, over the data, and over a part of each of its other clusters.
    slivers = [f"write -z {offset} 4k" for offset in range(4 * MIB, DATA, 128 * 1024)]
    await rig.write(volume, "write -P 2 50M 10M", "write -P 3 0 4M", *slivers)
    before = await rig.read(volume)

    await rig.janitor.drain()

    assert (await rig.depth(volume), (await rig.group.volumes())[head]) == (1, 32 * MIB)
    assert await rig.read(volume) == before


async def test_an_owner_inherits_a_stream_with_its_room_from_the_controller_and_from_another(rig, held_copy):
    volume, hidden, _ = await over_hidden_data(rig)
    await stop_after_the_copy(rig, held_copy)
    await fill(rig)

    for _ in range(2):
        await rig.own(volume)
        await rig.janitor.drain()
        assert (await entry(rig, volume)).absorb == (hidden,)
        await rig.lose_leases(volume)
        await rig.keeper.change(lambda catalog: owning.release(catalog, volume, NODE))
        await rig.janitor.drain()


async def test_a_merge_that_lvm_refuses_despite_free_room_does_not_keep_rewriting_the_catalog(
    rig, monkeypatch
):
    volume, *_ = await over_hidden_data(rig)
    await rig.write(volume, "write -P 2 0 1M")
    await rig.snapshot("new", volume)

    async def refuse(*_):
        raise NoSpace("the group has no room for the metadata of another logical volume")

    with monkeypatch.context() as patch:
        patch.setattr(rig.group, "create", refuse)
        await rig.janitor.drain()
        generation = await rig.lun.store.generation()
        # A running janitor looks again at once, as the catalog has changed.
        await rig.janitor.drain()
    assert (await rig.depth(volume), await rig.lun.store.generation()) == (3, generation)
    await rig.assert_tidy()
