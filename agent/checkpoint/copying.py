"""Threads that copy and check files, a piece at a time. Reading, hashing and writing all release the GIL."""

import errno
import mmap
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import NamedTuple, Self

from agent.checkpoint.checksum import PIECE_BYTES, checksum, piece_hash
from agent.checkpoint.errors import CheckpointError, failing_as

# What a thread takes at a time: enough for the kernel to read ahead, and little enough to share a file.
_RUN_BYTES = 32 * PIECE_BYTES
# More than these only queue for the memory bus.
_MOST_THREADS = 8


class Transfer(NamedTuple):
    """`target` must read as zeros, since zeros are not written. Without one, the source is only checked."""

    # For messages, as in "could not fill device/0".
    task: str
    size: int
    source: Callable[[], int]
    target: Callable[[], int] | None
    # Gets the checksum, and may raise.
    finished: Callable[[str], None]


class _Open:
    """A transfer under way. Its crew's lock guards it."""

    def __init__(self, transfer: Transfer) -> None:
        self.transfer = transfer
        with ExitStack() as stack:
            self.source = transfer.source()
            stack.callback(os.close, self.source)
            # It doubles the read-ahead.
            os.posix_fadvise(self.source, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            self.target = None if transfer.target is None else transfer.target()
            if self.target is not None:
                stack.callback(os.close, self.target)
            self.close = stack.pop_all().close
        self.position = 0
        self.threads = 0
        self.hashes = 0

    @property
    def left(self) -> int:
        """Bytes that no thread has taken yet."""
        return max(0, self.transfer.size - self.position)

    def next_run(self) -> range:
        """The offsets of its pieces. Holes are passed over. Empty at the end."""
        size = self.transfer.size
        try:
            start = os.lseek(self.source, self.position, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            self.position = size
            return range(0)
        start -= start % PIECE_BYTES
        run = range(max(start, self.position), min(start + _RUN_BYTES, size), PIECE_BYTES)
        self.position = start + _RUN_BYTES
        return run

    def copy(self, run: range, space: memoryview) -> int:
        """Returns the sum of the hashes. Each piece is read once, so what is written is what was hashed."""
        hashes = 0
        for offset in run:
            piece = space[: min(PIECE_BYTES, run.stop - offset)]
            done = 0
            while done < len(piece):
                if not (count := os.preadv(self.source, [piece[done:]], offset + done)):
                    raise CheckpointError(f"could not {self.transfer.task}: it ends too soon")
                done += count
            digest = piece_hash(piece, offset // PIECE_BYTES)
            hashes += digest
            done = 0
            while digest and self.target is not None and done < len(piece):
                done += os.pwrite(self.target, piece[done:], offset + done)
        return hashes


class Crew:
    """Works through transfers, in memory that depends only on the number of its threads.

    On entry it starts a thread for each core but one, which is left to CRIU. In `finish` the caller takes it.
    """

    def __init__(self, transfers: Iterable[Transfer], on_failure: Callable[[], None] = lambda: None) -> None:
        self._waiting = iter(transfers)
        self._on_failure = on_failure
        self._cores = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        self._lock = threading.Lock()
        self._open: list[_Open] = []
        self._stopped = False
        self._threads: list[threading.Thread] = []
        self.failure: Exception | None = None

    def __enter__(self) -> Self:
        for _ in range(max(1, self._cores - 1)):
            thread = threading.Thread(target=self._work, name="copier")
            thread.start()
            self._threads.append(thread)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped = True
        self._join()
        for transfer in self._open:
            transfer.close()

    def finish(self) -> None:
        self._work()
        self._join()
        if self.failure:
            raise self.failure

    def _join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        space = memoryview(mmap.mmap(-1, PIECE_BYTES, flags=mmap.MAP_PRIVATE))
        try:
            while current := self._take():
                with failing_as(f"could not {current.transfer.task}"):
                    self._advance(current, space)
        except Exception as error:
            with self._lock:
                self.failure = self.failure or error
                self._stopped = True
            self._on_failure()

    def _take(self) -> _Open | None:
        """The kernel lets one thread at a time write to a file. So several files advance in turn, and a core
        that comes free near the end still finds one to itself."""
        with self._lock:
            if self._stopped:
                return None
            while len(self._open) < 2 * self._cores and (transfer := next(self._waiting, None)):
                with failing_as(f"could not {transfer.task}"):
                    self._open.append(_Open(transfer))
            # One that is all handed out is finished by the threads that are on it.
            choice = [each for each in self._open if each.left or not each.threads]
            if not choice:
                return None
            current = min(choice, key=lambda each: (each.threads, -each.left))
            current.threads += 1
            return current

    def _advance(self, current: _Open, space: memoryview) -> None:
        with self._lock:
            run = current.next_run()
        hashes = current.copy(run, space)
        with self._lock:
            current.hashes += hashes
            current.threads -= 1
            if current.threads or current.left:
                return
            self._open.remove(current)
        current.close()
        current.transfer.finished(checksum([current.hashes]))


def carry_out(transfers: Iterable[Transfer]) -> None:
    with Crew(transfers) as crew:
        crew.finish()
