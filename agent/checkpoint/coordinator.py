"""Fills device memory while CRIU restores host memory, and holds the job back until both are whole."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from agent.checkpoint.copying import Crew, Transfer, carry_out
from agent.checkpoint.directory import Checkpoint
from agent.checkpoint.engines.interface import Restoration
from agent.checkpoint.errors import CheckpointError
from agent.checkpoint.manifest import HOST, File

# Restores host memory, and calls its argument when that is done and nothing has run yet.
HostRestore = Callable[[Callable[[], None]], None]


class Coordinator:
    def __init__(self, checkpoint: Checkpoint, restoration: Restoration) -> None:
        self._checkpoint = checkpoint
        self._restoration = restoration
        images = checkpoint.manifest.files_in(HOST)
        # CRIU parses the others, as root, so they are checked before it sees them. These it only copies.
        self._pages = [file for file in images if "pages-" in file.name]
        self._parsed = [file for file in images if "pages-" not in file.name]
        self._started = self._filled = time.monotonic()
        self._host_ready = self._started

    def run(self, restore_host: HostRestore, abandon_host: Callable[[], None], *, sequential: bool) -> None:
        """The modes differ only in when the device half is waited for."""
        with Crew(self._fills(), on_failure=abandon_host) as fillers:
            if sequential:
                fillers.finish()
            # Threads of their own, which from a disk also read ahead of CRIU.
            with Crew(_checks(self._checkpoint, self._pages), on_failure=abandon_host) as checkers:

                def barrier() -> None:
                    checkers.finish()
                    if not sequential:
                        self._host_ready = time.monotonic()
                    fillers.finish()

                carry_out(_checks(self._checkpoint, self._parsed))
                try:
                    restore_host(barrier)
                except CheckpointError:
                    if fillers.failure:
                        raise fillers.failure from None
                    # Damaged pages may be why CRIU failed, and are then the reason to give.
                    checkers.finish()
                    raise

    @property
    def device_seconds(self) -> float:
        return self._filled - self._started

    @property
    def delay_seconds(self) -> float:
        """How long the host half waited for the device half."""
        return max(0.0, self._filled - self._host_ready)

    def _fills(self) -> Iterator[Transfer]:
        manifest = self._checkpoint.manifest
        files = {file.name: file for file in manifest.files}
        # The largest first, so that the threads end together.
        for buffer in sorted(manifest.buffers, key=lambda buffer: -buffer.size):
            file = files[buffer.file]
            yield _check(self._checkpoint, file)._replace(
                task=f"copy {self._checkpoint.path / file.name} to the GPU",
                target=partial(self._restoration.open_buffer, buffer),
                finished=partial(self._note_filled, file),
            )

    def _note_filled(self, file: File, found: str) -> None:
        self._checkpoint.require_checksum(file, found)
        self._filled = time.monotonic()


def _checks(checkpoint: Checkpoint, files: Iterable[File]) -> Iterator[Transfer]:
    return (_check(checkpoint, file) for file in files)


def _check(checkpoint: Checkpoint, file: File) -> Transfer:
    path = checkpoint.path / file.name
    source = partial(os.open, path, os.O_RDONLY | os.O_NOFOLLOW)
    return Transfer(f"read {path}", file.size, source, None, partial(checkpoint.require_checksum, file))


def verify(checkpoint: Checkpoint) -> None:
    """Reads all of it, and raises `Damaged` at the first wrong checksum."""
    carry_out(_checks(checkpoint, checkpoint.manifest.files))
