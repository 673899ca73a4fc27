"""Runs in a guest: a writer that knows what each of its blocks must hold. It uses the standard library alone.

python -m testbed.guests.scribe write|check DEVICE JOURNAL LANE

Write number N has a fixed place and fixed contents. Once it is flushed the journal gets its line, with the
time. So any process that can read the journal can check the device, or carry on.
"""

import hashlib
import mmap
import os
import sys
import time
from pathlib import Path

BLOCK = 4096
# Two writers take alternate blocks, so that they meet in every cluster and every table of the image.
LANES = 2
SPAN = 64 << 20
_SLOTS = SPAN // BLOCK // LANES
# Coprime with the slots, so each has its turn, and short, so new clusters are needed for a long while.
_STRIDE = 7
# Leaves the guest's one processor some time for the driver.
_REST_SECONDS = 0.1


class Lane:
    def __init__(self, device: str, journal: Path, number: int, *, writing: bool) -> None:
        self._device = os.open(device, os.O_DIRECT | (os.O_RDWR if writing else os.O_RDONLY))
        self._journal, self._number = journal, number
        self._buffer = mmap.mmap(-1, BLOCK)
        self._flushed = len(journal.read_bytes().splitlines())

    def write(self) -> None:
        """Until the journal's `.stop` file appears."""
        with self._journal.open("ab", buffering=0) as journal:
            while not self._journal.with_suffix(".stop").exists():
                self._buffer[:] = self._contents(self._flushed)
                if os.pwrite(self._device, self._buffer, self._offset(self._flushed)) != BLOCK:
                    sys.exit(f"write {self._flushed} was cut short")
                os.fdatasync(self._device)
                journal.write(b"%.4f\n" % time.monotonic())
                self._flushed += 1
                kept = self._kept()
                self._expect(kept[self._flushed * 7919 % len(kept)])
                time.sleep(_REST_SECONDS)

    def check(self) -> None:
        for write in self._kept():
            self._expect(write)

    def _kept(self) -> range:
        """The flushed writes that nothing has replaced, not even one that was under way at a crash."""
        return range(max(0, self._flushed + 1 - _SLOTS), self._flushed)

    def _expect(self, write: int) -> None:
        count = os.preadv(self._device, [self._buffer], self._offset(write))
        if self._buffer[:count] != self._contents(write):
            found = self._buffer[:16].hex()
            sys.exit(f"write {write} of {self._flushed} is lost: offset {self._offset(write)} has {found}")

    def _offset(self, write: int) -> int:
        return (write * _STRIDE % _SLOTS * LANES + self._number) * BLOCK

    def _contents(self, write: int) -> bytes:
        return hashlib.blake2b(f"{self._journal.name} {write}".encode()).digest() * (BLOCK // 64)


if __name__ == "__main__":
    action, device, journal, number = sys.argv[1:]
    lane = Lane(device, Path(journal), int(number), writing=action == "write")
    {"write": lane.write, "check": lane.check}[action]()
