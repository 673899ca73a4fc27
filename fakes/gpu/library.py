"""What a job links to use the fake GPU. Like a real driver's, it has a thread that serves checkpoints.

Parked, the process has no mapping, descriptor or connection of the GPU's, so CRIU sees an ordinary process.
"""

import mmap
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fakes.gpu.wire import DOORBELL, Connection, GpuError, call, socket_path


class Context:
    """One to a process, made in its main thread before any other."""

    def __init__(self) -> None:
        self._path = socket_path()
        self._maps: dict[int, mmap.mmap] = {}
        self._parked = False
        self._busy = threading.Lock()
        # Held by whoever is next for `_busy`, so that a job which launches without pause cannot keep it.
        self._queue = threading.Lock()
        signal.pthread_sigmask(signal.SIG_BLOCK, [DOORBELL])
        call(self._path, "open")
        threading.Thread(target=self._serve, name="fake-gpu", daemon=True).start()

    def allocate(self, gpu: int, size: int) -> int:
        """The handle of new memory, all zeros."""
        with self.launch(), Connection(self._path) as connection:
            handle: int = connection.call("allocate", gpu=gpu, size=size)["handle"]
            self._map(connection, handle)
        return handle

    @contextmanager
    def launch(self) -> Iterator[Mapping[int, mmap.mmap]]:
        """A kernel: the memory by handle, good for this block only. It waits while the GPU is quiesced."""
        self._acquire()
        try:
            yield self._maps
        finally:
            self._busy.release()

    def _acquire(self) -> None:
        with self._queue:
            self._busy.acquire()

    def _map(self, connection: Connection, handle: int) -> None:
        descriptor = connection.call("map", handle=handle)["fd"]
        try:
            self._maps[handle] = mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)

    def _serve(self) -> None:
        try:
            while True:
                signal.sigwait([DOORBELL])
                if not self._parked:
                    self._acquire()
                while not self._obey():
                    pass
                # Only now, so that the GPU hears of it before a job that was nearly done can end.
                if not self._parked:
                    self._busy.release()
        except GpuError as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            # The main thread may be waiting for memory that will never come back.
            os._exit(1)

    def _obey(self) -> bool:
        with Connection(self._path) as connection:
            orders = connection.call("orders")
            if orders["parked"] and not self._parked:
                for memory in self._maps.values():
                    memory.close()
            elif self._parked and not orders["parked"]:
                for handle in self._maps:
                    self._map(connection, handle)
            self._parked = orders["parked"]
            # A ring that was left pending would have us connect again in the middle of a dump.
            if signal.sigtimedwait([DOORBELL], 0):
                return False
            connection.call("obeyed", number=orders["number"])
        return True
