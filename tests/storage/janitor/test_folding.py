"""Merges by the real storage daemon, compared byte for byte with what was written."""

import asyncio
import logging
import random

import pytest

from agent.storage.catalog import owning
from agent.storage.janitor import folding
from agent.storage.lun.group import Lease
from tests.storage.csi.rig import MIB, NODE, SIZE

pytestmark = pytest.mark.storage


async def scribble(rig, volume, before, seed, count=12):
    """Data, zeros and discards, many of them across the edges of clusters. Returns the volume's bytes."""
    chance, after, commands = random.Random(seed), bytearray(before), []
    for _ in range(count):
        kind = chance.choice(["data", "data", "data", "zeros", "discard"])
        # Anything less than a whole cluster may be left as it is by a discard.
        unit = 128 * 1024 if kind == "discard" else 512
        length = unit * chance.randint(1, 300 * 1024 // unit)
        start = unit * chance.randrange((len(after) - length) // unit + 1)
        value = chance.randint(1, 255) if kind == "data" else 0
        verb = {"data": f"write -P {value}", "zeros": "write -z", "discard": "discard"}[kind]
        commands.append(f"{verb} {start} {length}")
        after[start : start + length] = bytes([value]) * length
    await rig.write(volume, *commands)
    return bytes(after)


async def assert_reads(rig, expected):
    wrong = [name for name, content in expected.items() if await rig.read(name) != content]
    assert wrong == []


async def over_a_deleted_snapshot(rig):
    volume = await rig.volume("disk")
    content = await scribble(rig, volume, bytes(SIZE), seed=1)
    snapshot = await rig.snapshot("old", volume)
    content = await scribble(rig, volume, content, seed=2)
    await rig.call("delete_snapshot", snapshot_id=snapshot)
    return volume, content


async def test_deleting_snapshots_that_clones_depend_on_changes_nobodys_bytes(rig):
    volume = await rig.volume("disk")
    first = await scribble(rig, volume, bytes(SIZE), seed=1)
    one = await rig.snapshot("one", volume)
    second = await scribble(rig, volume, first, seed=2)
    two = await rig.snapshot("two", volume)
    third = await scribble(rig, volume, second, seed=3)
    three = await rig.snapshot("three", volume)
    larger = await rig.volume("larger", SIZE + MIB, snapshot=two)
    expected = {volume: third, three: third, one: first}
    expected[larger] = await scribble(rig, larger, second + bytes(MIB), seed=4)

    await rig.call("delete_snapshot", snapshot_id=two)
    await rig.janitor.drain()
    assert await rig.depth(volume) == 4, "a layer that two build on stays"

    await rig.call("delete_snapshot", snapshot_id=one)
    del expected[one]
    await rig.janitor.drain()
    assert (await rig.depth(volume), await rig.depth(larger)) == (3, 2)
    await assert_reads(rig, expected)

    await rig.call("delete_volume", volume_id=volume)
    await rig.call("delete_snapshot", snapshot_id=three)
    await rig.janitor.drain()
    assert await rig.depth(larger) == 1
    await assert_reads(rig, {larger: expected[larger]})
    await rig.assert_tidy()


async def test_a_merge_above_a_kept_snapshot_keeps_its_zeros_and_an_expansion(rig):
    volume = await rig.volume("disk")
    await rig.write(volume, f"write -P 7 0 {SIZE}")
    base = await rig.snapshot("base", volume)
    content = await scribble(rig, volume, b"\7" * SIZE, seed=5)
    await rig.call(
        "controller_expand_volume", volume_id=volume, capacity_range={"required_bytes": SIZE + MIB}
    )
    middle = await rig.snapshot("middle", volume)
    await rig.write(volume, f"write -P 9 {SIZE} {MIB}")
    content = await scribble(rig, volume, content + b"\x09" * MIB, seed=6)
    top = await rig.snapshot("top", volume)

    await rig.call("delete_snapshot", snapshot_id=middle)
    await rig.janitor.drain()

    assert await rig.depth(volume) == 3
    await assert_reads(rig, {base: b"\7" * SIZE, top: content})
    await rig.assert_tidy()


async def test_a_copy_gives_way_to_a_node_that_wants_the_volume(rig, held_copy):
    volume, content = await over_a_deleted_snapshot(rig)
    draining = asyncio.create_task(rig.janitor.drain())
    await held_copy.wait()

    await rig.attaching(volume)
    await draining
    assert await rig.depth(volume) == 2
    content = await scribble(rig, volume, content, seed=3)

    await rig.janitor.drain()
    assert await rig.depth(volume) == 1
    await assert_reads(rig, {volume: content})
    await rig.assert_tidy()


async def test_a_merge_whose_layers_are_deleted_under_it_leaves_nothing(rig, held_copy):
    volume, _ = await over_a_deleted_snapshot(rig)
    snapshot = await rig.snapshot("new", volume)
    draining = asyncio.create_task(rig.janitor.drain())
    await held_copy.wait()

    await rig.call("delete_volume", volume_id=volume)
    await rig.call("delete_snapshot", snapshot_id=snapshot)
    await draining

    assert await rig.group.volumes() == {}
    await rig.assert_tidy()


async def test_an_owner_is_told_to_stream_and_its_layers_stay_until_it_lets_go(rig):
    volume, _ = await over_a_deleted_snapshot(rig)
    await rig.own(volume)
    hidden, head = (await rig.keeper.read()).chain_of(volume)

    await rig.janitor.drain()
    assert (await rig.keeper.read()).volume(volume).absorb == (hidden,)

    await rig.keeper.change(lambda catalog: owning.streamed(catalog, volume, head, (hidden,)))
    await rig.keeper.change(lambda catalog: owning.applied(catalog, volume, NODE, (head,), SIZE))
    await rig.janitor.drain()
    assert hidden in await rig.group.volumes()

    await rig.far.deactivate(hidden, volume)
    await rig.janitor.drain()
    await rig.assert_tidy()


async def test_in_a_full_group_a_merge_waits_quietly_and_runs_once_there_is_room(
    open_rig, caplog, monkeypatch
):
    async with open_rig(capacity=32 * MIB) as rig:
        volume, content = await over_a_deleted_snapshot(rig)
        snapshot = await rig.snapshot("new", volume)
        await rig.group.create("ballast", (await rig.group.capacity()).free)

        await rig.janitor.drain()
        with monkeypatch.context() as patch:
            # It knows by now what it needs, so it leases nothing to find out.
            patch.setattr(rig.group, "activate", None)
            await rig.janitor.drain()
        assert await rig.depth(volume) == 3
        assert caplog.text.count("waits for more free room") == 1

        await rig.group.remove("ballast", "test")
        await rig.janitor.drain()
        assert await rig.depth(volume) == 2
        await assert_reads(rig, {snapshot: content})
        await rig.assert_tidy()


async def test_a_merge_leaves_a_writer_its_room_and_gives_way_when_that_is_used(
    open_rig, held_copy, monkeypatch
):
    monkeypatch.setattr(folding, "ROOM_CHECK_SECONDS", 0.05)
    async with open_rig(capacity=64 * MIB) as rig:
        volume, _ = await over_a_deleted_snapshot(rig)
        await rig.snapshot("new", volume)
        writer = await rig.volume("writer", 100 * MIB)
        await rig.attaching(writer)
        await rig.group.create("ballast", (await rig.group.capacity()).free - 16 * MIB)

        await rig.janitor.drain()
        assert await rig.depth(volume) == 3

        await rig.group.shrink("ballast", MIB, "test")
        await rig.group.deactivate("ballast", "test")
        draining = asyncio.create_task(rig.janitor.drain())
        await held_copy.wait()
        await rig.group.create("written", (await rig.group.capacity()).free)
        await draining

        assert await rig.depth(volume) == 3
        assert (await rig.group.capacity()).free > 0


async def test_a_damaged_layer_is_reported_once_and_nothing_is_removed(rig, caplog):
    volume, _ = await over_a_deleted_snapshot(rig)
    chain = (await rig.keeper.read()).chain_of(volume)
    device = await rig.far.activate(chain[0], Lease.EXCLUSIVE, "accident")
    await rig.host.run("fallocate", "--punch-hole", "--length=1MiB", device)
    await rig.far.deactivate(chain[0], "accident")

    await rig.janitor.drain()
    await rig.janitor.drain()

    [error] = [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]
    assert f"cannot fold {chain[0]}" in error
    assert (await rig.keeper.read()).chain_of(volume) == chain
    await rig.assert_tidy()
