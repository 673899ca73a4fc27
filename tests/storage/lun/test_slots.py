"""The catalog's two copies, on a disk in memory that loses power, decays, and is read while it is written."""

import errno
import struct
import zlib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.storage.lun.errors import Damaged, NewerFormat, RecordFull
from agent.storage.lun.slots import BLOCK, FORMAT, SLOT, Slots
from agent.storage.lun.store import MAX_PAYLOAD, Record

SECTOR = 512

payloads = st.builds(
    lambda pattern, length: (pattern * length)[:length],
    st.binary(min_size=1, max_size=3),
    st.sampled_from([0, 1, SECTOR + 1, BLOCK - 1, BLOCK, 2 * BLOCK + 1]),
)
# Which of a write's sectors reach the disk, a bit each: any subset, in any order.
tears = st.sampled_from([0, -1, 1, -2]) | st.integers(0, 2**24)
starts = st.sampled_from([0, SLOT])


class PowerLost(Exception):
    pass


class Disk:
    def __init__(self):
        self.sectors = {}
        self.unreadable = {}
        self.writes_left, self.tear = None, 0

    def read(self, offset, length):
        assert offset % BLOCK == length % BLOCK == 0
        places = range(offset, offset + length, SECTOR)
        for place in self.unreadable.keys() & places:
            raise OSError(self.unreadable[place], "cannot read")
        return b"".join(self.sectors.get(place, bytes(SECTOR)) for place in places)

    def write(self, offset, data):
        assert offset % BLOCK == len(data) % BLOCK == 0
        last = self.writes_left == 0
        for index in range(len(data) // SECTOR):
            if not last or self.tear >> index & 1:
                self.sectors[offset + index * SECTOR] = data[index * SECTOR :][:SECTOR]
                self.unreadable.pop(offset + index * SECTOR, None)
        if last:
            raise PowerLost
        if self.writes_left:
            self.writes_left -= 1

    def flip(self, offset, bit=0):
        place = offset // SECTOR * SECTOR
        sector = bytearray(self.sectors.get(place, bytes(SECTOR)))
        sector[offset - place] ^= 1 << bit
        self.sectors[place] = bytes(sector)


def commit(disk, payload):
    slots = Slots(disk)
    record = Record(slots.recover().generation + 1, payload)
    slots.write(record)
    return record


def disk_with(payload):
    disk = Disk()
    Slots(disk).initialise()
    return disk, commit(disk, payload)


@given(st.lists(st.tuples(payloads, st.integers(0, 8), tears), max_size=8))
def test_whenever_power_fails_the_record_is_the_old_or_the_new_and_a_finished_commit_stays(history):
    disk, before = disk_with(b"first")
    watcher = Slots(disk)
    for payload, disk.writes_left, disk.tear in history:
        finished = None
        with suppress(PowerLost):
            finished = commit(disk, payload)
        now = Slots(disk).read()
        assert now == finished if finished else now in (before, Record(before.generation + 1, payload))
        assert (watcher.read(), watcher.generation()) == (now, now.generation)
        before = now


@given(payloads, starts, st.lists(st.integers(0, 4 * BLOCK), min_size=1), st.integers(0, 7))
def test_damage_to_one_copy_loses_nothing_and_the_next_transaction_repairs_it(payload, start, places, bit):
    disk, record = disk_with(payload)
    for place in places:
        disk.flip(start + place, bit)
    assert Slots(disk).read() == Slots(disk).recover() == record
    disk.flip(SLOT - start)
    assert Slots(disk).read() == record


@given(payloads, st.data())
def test_damage_to_both_copies_is_reported_and_never_written_over(payload, data):
    disk, _ = disk_with(payload)
    for start in (0, SLOT):
        disk.flip(start + data.draw(st.integers(0, BLOCK + len(payload) - 1)), data.draw(st.integers(0, 7)))
    damaged = dict(disk.sectors)
    for attempt in (Slots(disk).read, Slots(disk).recover):
        with pytest.raises(Damaged, match="both copies"):
            attempt()
    assert disk.sectors == damaged


def test_a_blank_disk_is_not_an_empty_catalog():
    with pytest.raises(Damaged):
        Slots(Disk()).generation()


def test_the_number_of_a_record_that_was_seen_and_then_decayed_is_not_used_again():
    disk, old = disk_with(b"old")
    disk.writes_left = 2
    with pytest.raises(PowerLost):
        commit(disk, b"new")
    disk.writes_left, seen = None, Slots(disk).read()
    disk.flip(BLOCK)
    recovered = Slots(disk).recover()
    assert (seen.payload, recovered.payload) == (b"new", old.payload)
    assert recovered.generation > seen.generation
    assert Slots(disk).read() == recovered


@pytest.mark.parametrize("place", [0, BLOCK, SLOT, SLOT + BLOCK])
def test_a_bad_sector_costs_one_copy_but_a_lost_path_is_an_error(place):
    disk, record = disk_with(b"kept")
    disk.unreadable[place] = errno.EIO
    with pytest.raises(OSError, match="cannot read"):
        Slots(disk).recover()
    disk.unreadable[place] = errno.ENODATA
    assert Slots(disk).read() == Slots(disk).recover() == record
    assert not disk.unreadable


@given(starts, st.integers(FORMAT + 1, 2**32 - 1), st.binary(max_size=64))
def test_a_newer_format_in_either_copy_is_refused_and_left_alone(start, version, rest):
    disk, _ = disk_with(b"ours")
    running = Slots(disk)
    running.read()
    body = (b"GPUPLANE" + struct.pack("<I", version) + rest).ljust(BLOCK - 4, b"\0")
    disk.write(start, body + struct.pack("<I", zlib.crc32(body)))
    theirs = dict(disk.sectors)
    for attempt in (running.generation, running.read, running.recover):
        with pytest.raises(NewerFormat, match=f"format {version}.*upgrade"):
            attempt()
    assert disk.sectors == theirs


def test_a_record_that_is_too_long_writes_nothing():
    disk, record = disk_with(b"kept")
    with pytest.raises(RecordFull):
        commit(disk, bytes(MAX_PAYLOAD + 1))
    assert Slots(disk).read() == record


@given(st.lists(payloads, min_size=1, max_size=4), st.lists(st.integers(0, 9), max_size=30))
def test_a_reader_beside_a_writer_gets_a_whole_record_no_older_than_the_last_commit(later, paces):
    disk, first = disk_with(b"first")
    records = [first, *(Record(first.generation + n, payload) for n, payload in enumerate(later, 1))]
    steps, finished = [], [first]

    class Recorder:
        def write(self, offset, data):
            # In halves, so that a reader can see one of them.
            for half in (range(0, len(data) // 2, SECTOR), range(len(data) // 2, len(data), SECTOR)):
                sectors = {offset + place: data[place:][:SECTOR] for place in half}
                steps.append(lambda sectors=sectors: disk.sectors.update(sectors))

    class Overtaken:
        def read(self, offset, length):
            for _ in range(min(paces.pop() if paces else 1, len(steps))):
                steps.pop(0)()
            return disk.read(offset, length)

    for record in records[1:]:
        Slots(Recorder()).write(record)
        steps.append(lambda record=record: finished.append(record))
    reader = Slots(Overtaken())
    while steps:
        allowed = records[records.index(finished[-1]) :]
        assert reader.read() in allowed
    assert reader.read() == records[-1]
