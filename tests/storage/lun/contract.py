"""What both kinds of LUN promise. test_file.py runs it on a file, and tests/guests/test_lun.py on sanlock.

The fixture `site` is two hosts on one LUN. Extents are 4 MiB in both.
"""

import asyncio
import errno
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from agent.storage.lun.errors import HeldElsewhere, LunError, NoSpace, NoSuchVolume, StillOpen
from agent.storage.lun.group import Lease
from tests.storage.lun.peer import Peer

EXTENT = 4 * 2**20
BLOCK = 4096
SHARED, EXCLUSIVE = Lease.SHARED, Lease.EXCLUSIVE


@dataclass
class Site:
    a: Peer
    b: Peer
    file: Path
    """The whole LUN."""
    another_process: Callable
    """Enters as a second driver on host a, and leaves by killing it."""


def secret():
    return os.urandom(32) * (BLOCK // 32)


def anywhere_in(file, block):
    with file.open("rb", buffering=0) as lun:
        position = 0
        while True:
            try:
                position = lun.seek(position, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return False
            if block[:32] in lun.read(2**20):
                return True
            position += 2**20


async def active(peer, name, lease=EXCLUSIVE, *, extents=1):
    await peer.group.create(name, extents * EXTENT)
    return await peer.group.activate(name, lease, "first")


class Volumes:
    async def test_a_volume_takes_whole_extents_until_it_is_removed_and_each_call_can_be_repeated(self, site):
        a, b = site.a.group, site.b.group
        others, before = await b.volumes(), await b.capacity()
        assert await a.create("one", EXTENT + 1) == 2 * EXTENT
        assert await b.create("one", 5 * EXTENT) == 2 * EXTENT
        assert await b.volumes() == {**others, "one": 2 * EXTENT}
        assert (await b.capacity()).free == before.free - 2 * EXTENT
        await b.remove("one", "first")
        await a.remove("one", "first")
        assert (await a.volumes(), await a.capacity()) == (others, before)
        assert await a.holders() == await b.holders() == set()

    async def test_hosts_that_create_at_once_get_one_volume_for_each_name(self, site):
        peers = site.a, site.b
        sizes = await asyncio.gather(
            *(peer.group.create("same", n * EXTENT) for n, peer in enumerate(peers, 1)),
            *(peer.group.create(f"own-{n}", EXTENT) for n, peer in enumerate(peers)),
        )
        listed = await site.a.group.volumes()
        assert sizes == [listed["same"], listed["same"], listed["own-0"], listed["own-1"]]

    async def test_a_full_group_refuses_and_changes_nothing(self, site):
        group = site.a.group
        await group.create("one", EXTENT)
        before = await group.capacity()
        with pytest.raises(NoSpace):
            await group.create("two", before.free + 1)
        with pytest.raises(NoSpace):
            await group.extend("one", EXTENT + before.free + 1)
        assert await group.capacity() == before

    async def test_a_volume_that_another_host_removed_is_missing(self, site):
        await site.a.group.create("one", EXTENT)
        await site.b.group.remove("one", "first")
        with pytest.raises(NoSuchVolume):
            await site.a.group.activate("one", SHARED, "first")
        with pytest.raises(NoSuchVolume):
            await site.a.group.extend("one", EXTENT)
        assert await site.a.group.held("first") == {}

    async def test_an_open_device_grows_in_place_and_keeps_its_bytes(self, site):
        a, block = site.a, secret()
        device = await active(a, "one")
        await a.group.create("neighbour", EXTENT)
        await a.write(device, EXTENT - BLOCK, block)
        descriptor = await a.open(device)
        try:
            assert await a.group.extend("one", 3 * EXTENT) == await a.size(device) == 3 * EXTENT
            assert await a.group.extend("one", EXTENT) == 3 * EXTENT
        finally:
            await a.close(descriptor)
        await a.write(device, EXTENT, secret())
        assert await a.read(device, EXTENT - BLOCK, BLOCK) == block
        assert await a.is_blank(await a.group.activate("neighbour", SHARED, "first"))

    async def test_a_new_volume_never_shows_a_deleted_ones_bytes(self, site):
        a, b, block = site.a, site.b, secret()
        device = await active(a, "old")
        await a.group.create("between", EXTENT)
        await a.group.extend("old", 2 * EXTENT)
        for offset in (0, EXTENT - BLOCK, EXTENT, 2 * EXTENT - BLOCK):
            await a.write(device, offset, block)
        assert not await a.is_blank(device)
        await a.group.deactivate("old", "first")
        assert anywhere_in(site.file, block)
        await b.group.remove("old", "first")
        assert not anywhere_in(site.file, block)
        assert await a.is_blank(await active(a, "new", extents=2))

    async def test_shrinking_keeps_the_start_and_frees_only_zeroes(self, site):
        a, kept, cut = site.a, secret(), secret()
        device = await active(a, "one", extents=3)
        await a.write(device, EXTENT - BLOCK, kept + cut)
        await a.write(device, 3 * EXTENT - BLOCK, cut)
        assert await a.group.shrink("one", EXTENT, "first") == await a.size(device) == EXTENT
        assert await a.read(device, EXTENT - BLOCK, BLOCK) == kept
        assert not anywhere_in(site.file, cut)


class Leases:
    async def test_an_exclusive_lease_keeps_the_other_host_out_until_it_is_given_up(self, site):
        a, b, block = site.a, site.b, secret()
        await a.write(await active(a, "one"), 0, block)
        for attempt in (
            lambda: b.group.activate("one", SHARED, "first"),
            lambda: b.group.activate("one", EXCLUSIVE, "first"),
            lambda: b.group.extend("one", 2 * EXTENT),
            lambda: b.group.remove("one", "first"),
        ):
            with pytest.raises(HeldElsewhere):
                await attempt()
        assert await b.group.holders() == set()
        await a.group.deactivate("one", "first")
        assert await b.read(await b.group.activate("one", EXCLUSIVE, "first"), 0, BLOCK) == block

    async def test_a_shared_volume_is_read_by_both_hosts_and_changed_by_neither(self, site):
        a, b, block = site.a, site.b, secret()
        device = await active(a, "one")
        await a.write(device, 0, block)
        assert await a.group.activate("one", SHARED, "first") == device
        assert await b.read(await b.group.activate("one", SHARED, "first"), 0, BLOCK) == block
        for attempt in (
            lambda: a.group.extend("one", 2 * EXTENT),
            lambda: a.group.remove("one", "first"),
        ):
            with pytest.raises(HeldElsewhere):
                await attempt()
        assert await a.read(device, 0, BLOCK) == block

    async def test_a_refused_conversion_leaves_the_shared_lease(self, site):
        a, b = site.a.group, site.b.group
        await active(site.a, "one", SHARED)
        await b.activate("one", SHARED, "first")
        with pytest.raises(HeldElsewhere):
            await a.activate("one", EXCLUSIVE, "first")
        assert await a.held("first") == {"one": SHARED}
        await b.deactivate("one", "first")
        with pytest.raises(HeldElsewhere):
            await b.activate("one", EXCLUSIVE, "first")
        await a.activate("one", EXCLUSIVE, "first")
        with pytest.raises(HeldElsewhere):
            await b.activate("one", SHARED, "first")

    async def test_a_host_keeps_a_lease_until_its_last_holder_leaves(self, site):
        a, b = site.a.group, site.b.group
        device = await active(site.a, "one", SHARED)
        assert await a.activate("one", SHARED, "second") == device
        with pytest.raises(HeldElsewhere, match="second"):
            await a.activate("one", EXCLUSIVE, "first")
        for holder in ("first", "first", "stranger"):
            await a.deactivate("one", holder)
        assert await a.holders() == {"second"}
        with pytest.raises(HeldElsewhere):
            await b.activate("one", EXCLUSIVE, "first")
        await a.deactivate("one", "second")
        await b.activate("one", EXCLUSIVE, "first")

    async def test_a_lease_is_not_given_up_under_an_open_device(self, site):
        a = site.a
        descriptor = await a.open(await active(a, "one"))
        try:
            with pytest.raises(StillOpen):
                await a.group.deactivate("one", "first")
        finally:
            await a.close(descriptor)
        assert await a.group.held("first") == {"one": EXCLUSIVE}
        with pytest.raises(HeldElsewhere):
            await site.b.group.activate("one", SHARED, "first")

    async def test_a_killed_driver_keeps_its_volumes_and_its_commits_and_loses_the_mutex(self, site):
        async with site.another_process() as doomed:
            device = await active(doomed, "one")
            key, _ = await doomed.begin()
            committed = await doomed.commit(key, b"last words")
        async with site.b.store.transaction() as transaction:
            assert transaction.record == committed
        with pytest.raises(HeldElsewhere):
            await site.b.group.activate("one", SHARED, "first")
        assert await site.a.group.held("first") == {"one": EXCLUSIVE}
        assert await site.a.group.activate("one", EXCLUSIVE, "first") == device


class Records:
    async def test_a_commit_is_seen_at_once_by_the_other_host(self, site):
        before, long = await site.b.store.read(), os.urandom(3 * BLOCK + 1)
        async with site.a.store.transaction() as transaction:
            assert transaction.record == before
            first = await transaction.commit(long)
            assert await site.b.store.read() == first
            second = await transaction.commit(b"short")
            assert await transaction.commit(b"short") == second
        assert (first.payload, second.payload) == (long, b"short")
        assert before.generation < first.generation < second.generation == await site.b.store.generation()
        assert await site.b.store.read() == second

    async def test_no_update_is_lost_between_hosts_or_tasks(self, site):
        start = (await site.a.store.read()).payload

        async def append(peer, letter):
            async with peer.store.transaction() as transaction:
                await peer.group.capacity()  # Time for a rival to get in, if it could.
                await transaction.commit(transaction.record.payload + letter)

        await asyncio.gather(*map(append, (site.a, site.b) * 2, (b"w", b"x", b"y", b"z")))
        assert bytes(sorted((await site.b.store.read()).payload.removeprefix(start))) == b"wxyz"

    async def test_a_transaction_that_has_ended_holds_nothing_and_writes_nothing(self, site):
        before = await site.a.store.read()
        with suppress(KeyError):
            async with site.a.store.transaction() as ended:
                raise KeyError
        with pytest.raises(LunError, match="has ended"):
            await ended.commit(b"late")
        async with site.b.store.transaction() as transaction:
            assert transaction.record == before
