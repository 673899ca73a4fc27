"""Keeps a large run's memory from slowing it. A fleet is millions of objects that live to the end."""

import ctypes
import gc
import sys
from contextlib import suppress
from pathlib import Path

# New objects between two looks at the memory.
BATCH = 100_000
# While a scan finds less garbage than this, only one batch in so many is scanned.
LITTLE_GARBAGE = 1000
SCAN_ONE_IN = 8

_HUGE_PAGE = 2 << 20
# From Linux 6.1 on. An older kernel refuses it, which does no harm.
_MADV_COLLAPSE = 25


class MemoryTender:
    """For a process that makes one run, with automatic garbage collection turned off."""

    def __init__(self) -> None:
        self._to_skip = 0

    def tend(self) -> None:
        """Call it often. A batch of objects is scanned at most once, while it is young."""
        if gc.get_count()[0] < BATCH:
            return
        if self._to_skip:
            self._to_skip -= 1
        elif gc.collect(0) < LITTLE_GARBAGE:
            self._to_skip = SCAN_ONE_IN - 1
        gc.freeze()
        _use_huge_pages()


def _use_huge_pages() -> None:
    """Each event touches objects all over the heap, and with small pages most touches miss the TLB."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, rights, _, _, _, *name = line.split()
            if rights == b"rw-p" and name in ([], [b"[heap]"]):
                start, end = (int(address, 16) for address in span.split(b"-"))
                start, end = start + -start % _HUGE_PAGE, end - end % _HUGE_PAGE
                if start < end:
                    madvise(start, end - start, _MADV_COLLAPSE)
